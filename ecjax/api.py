"""The Python calls."""

import functools
import os
from pathlib import Path
from typing import Any

import pandas as pd

from ecjax.analysis import summary
from ecjax.config import parse
from ecjax.config.parse import Config
from ecjax.store import metrics
from ecjax.store.folder import Folder, write_whole
from ecjax.sweep import launch, policy
from ecjax.sweep.policy import Policy

PathLike = str | os.PathLike[str]


class Results:
    """A sweep's results, read from its folder. Printing it gives the table."""

    def __init__(self, folder: PathLike, objects: dict[str, Any] | None = None) -> None:
        self.folder = os.fspath(folder)
        self._files, self._objects = Folder(folder), objects or {}
        self._manifest = self._files.read_manifest()

    @functools.cached_property
    def metrics(self) -> pd.DataFrame:
        """metrics.csv: one row per run and logging point."""
        return metrics.read(self._files)

    def summary(self) -> pd.DataFrame:
        """Final scores per variant: means, 95% half-widths (`_ci`) and counts (`_n`)."""
        return summary.summarize(self._manifest, self.metrics)

    def policy(self, run: int) -> Policy:
        """As `load_policy` gives it."""
        return policy.load(self._files, run, self._objects)

    def __repr__(self) -> str:
        if self.metrics.empty:
            return f"{self.folder} has no results yet."
        return summary.render(self._manifest, self.metrics)


def train(
    file: PathLike | None = None,
    /,
    *,
    out: PathLike | None = None,
    progress: bool = True,
    **settings: Any,
) -> Results:
    """Run a sweep, or go on with it if its folder holds it already.

    Args:
        file: A TOML file of settings.
        out: The sweep's folder. By default one under `runs/`, named after the settings.
        progress: Whether to report progress on standard error.
        **settings: Any setting, overriding the file. A list is a sweep axis.

    Raises:
        InputError: A setting, the file or the folder cannot be used. Nothing was written.
    """
    return train_from(parse.combine(Path(file) if file else None, settings), out, progress)


def train_from(config: Config, out: PathLike | None, progress: bool) -> Results:
    folder = launch.train(config, os.fspath(out) if out else None, progress, _draw_curves)
    return Results(folder.name, config.objects)


def resume(folder: PathLike, *, progress: bool = True, **settings: Any) -> Results:
    """Go on with a sweep from its checkpoints.

    `settings` may hold a larger `steps`, settings of the machine such as `checkpoint_seconds`,
    and any environment or network that was first given as a Python object.
    """
    changes = parse.from_table(settings)
    launch.resume(Folder(folder), changes, progress, _draw_curves)
    return Results(folder, changes.objects)


def load_policy(folder: PathLike, run: int, **networks: Any) -> Policy:
    """A run's noise-free policy, as a pure function from raw observations to the task's actions.

    It takes one observation or any leading batch axes. Replay is not read. A network that was
    given as a Python object is passed again, as in `network=...`.
    """
    return policy.load(Folder(folder), run, parse.from_table(networks).objects)


def _draw_curves(folder: Folder) -> None:
    from ecjax.analysis import curves

    write_whole(folder.curves, curves.draw(folder.read_manifest(), metrics.read(folder)))
