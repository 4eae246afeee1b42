"""A saved sweep's settings and learners, read without its replay."""

import dataclasses
from typing import Any

import numpy as np

from ecjax.config import parse
from ecjax.config.parse import Config
from ecjax.errors import InputError
from ecjax.store.checkpoints import PartCheckpoints
from ecjax.store.folder import Folder, Manifest
from ecjax.store.metrics import ROW
from ecjax.sweep import snapshot
from ecjax.sweep.loop import Learner
from ecjax.sweep.program import Program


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

    def __init__(self, folder: Folder, number: int) -> None:
        checkpoint = PartCheckpoints(folder, number).newest_complete()
        if checkpoint is not None and not checkpoint.is_sound(only=["state/", "history"]):
            raise InputError(
                f"{checkpoint.path} is damaged; `ecjax resume` trains that stretch again"
            )
        self._arrays: dict[str, Any] = checkpoint.read("state") if checkpoint else {}
        self._history = checkpoint.history() if checkpoint else np.empty(0, ROW)

    def cycle(self, block: int) -> int:
        """How far a block had come; 0 if it has not been saved."""
        return int(self._arrays["cycles"][block]) if self._arrays else 0

    def learners(self, block: int, program: Program) -> Learner:
        place = int(np.count_nonzero(self._arrays["cycles"][:block]))
        return snapshot.fill(program.abstract_state.learner, self._arrays, place, prefix="learner.")

    def failed_runs(self) -> set[int]:
        return set(
            self._history["run"][~np.isnan(self._history["failed_step"])].astype(int).tolist()
        )
