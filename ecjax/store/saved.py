"""A saved sweep's settings and learners, read without its replay."""

import dataclasses
from typing import Any

import numpy as np

from ecjax.config import parse
from ecjax.config.parse import Config
from ecjax.errors import InputError
from ecjax.store import snapshot
from ecjax.store.checkpoints import PartCheckpoints
from ecjax.store.folder import Folder, Manifest
from ecjax.store.rows import joined
from ecjax.training.loop import Learner
from ecjax.training.program import Program


def config_of(manifest: Manifest) -> Config:
    """The sweep's settings, with its maps as they were."""
    maps = {
        variant["env"]: task["details"]["map"]
        for variant, task in zip(manifest.variants, manifest.environments, strict=True)
        if "map" in task["details"]
    }
    return dataclasses.replace(parse.from_table(manifest.config), objects=maps)


class SavedPart:
    """The newest checkpoint that was completed. An older one never stands in for a damaged one."""

    def __init__(self, folder: Folder, manifest: Manifest, number: int) -> None:
        self._name, part = folder.name, PartCheckpoints(folder, number)
        checkpoint = part.newest_complete()
        if checkpoint is None and (part.was_saved() or manifest.finished):
            raise InputError(
                f"{folder.name} has lost its checkpoints, which held the policies; restore them "
                "from a copy, or use `ecjax resume --set retrain_lost=true`"
            )
        if checkpoint is not None and not checkpoint.is_sound(with_replay=False):
            raise InputError(
                f"{checkpoint.path} is damaged; restore it from a copy, or use "
                "`ecjax resume --set retrain_lost=true`, which trains that stretch again"
            )
        self._arrays: dict[str, Any] = checkpoint.state() if checkpoint else {}
        history = checkpoint.history() if checkpoint else None
        self._history = joined() if history is None else history

    def cycle(self, block: int) -> int:
        """How far a block had come; 0 if it has not been saved."""
        return int(self._arrays["cycles"][block]) if self._arrays else 0

    def learners(self, block: int, program: Program) -> Learner:
        state = program.abstract_state
        others: dict[str, Any] = dict.fromkeys(set(state._fields) - {"learner"})
        return snapshot.fill(state._replace(**others), self.arrays(block)).learner

    def arrays(self, block: int) -> snapshot.Arrays:
        return snapshot.of_block(self._arrays, block)

    def check_has_policy(self, run: int, block: int) -> None:
        if not self.cycle(block):
            raise InputError(f"run {run} of {self._name} has no checkpoint yet; let it train first")
        if run in self.failed_runs():
            raise InputError(f"run {run} of {self._name} diverged and has no policy; take another")

    def failed_runs(self) -> set[int]:
        return set(
            self._history["run"][~np.isnan(self._history["failed_step"])].astype(int).tolist()
        )
