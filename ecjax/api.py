"""The Python calls."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from ecjax.analysis import measures, study, summary
from ecjax.config import parse
from ecjax.config.parse import Config
from ecjax.errors import InputError
from ecjax.planning import provenance, repeating
from ecjax.policies import policy
from ecjax.policies.policy import Policy
from ecjax.runtime import launch
from ecjax.runtime.live import Callback
from ecjax.store import metrics, saved
from ecjax.store.folder import Folder, Manifest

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
        return metrics.read(self._files, self._manifest)

    @functools.cached_property
    def _study(self) -> study.Study:
        return study.merge([study.Source(self.folder, self._manifest, self.metrics)])

    def summary(self, measure: str | Sequence[str] | None = None) -> pd.DataFrame:
        """Final scores per variant: means, 95% half-widths (`_ci`) and counts (`_n`).

        It holds the returns with their paired gains (`_gain`), and each tracked key's total with
        its paired difference from the baseline (`_diff`). `measure` adds other columns of
        metrics.csv in the same way.
        """
        return summary.summarize(self._study, measures.chosen(self._study, measure))

    def report(self, measure: str | Sequence[str] | None = None) -> str:
        """As `ecjax report DIR --measure ...`: write the report's files, and give the table."""
        from ecjax.analysis import report

        chosen = measures.chosen(self._study, measure)
        report.write(self._study, self._files, chosen)
        return summary.render(self._study, chosen)

    def policy(self, run: int) -> Policy:
        """As `load_policy` gives it."""
        return policy.load(self._files, run, self._objects)

    def __fspath__(self) -> str:
        return self.folder

    def __repr__(self) -> str:
        if self.metrics.empty:
            return f"{self.folder} has no results yet."
        return summary.render(self._study)


def train(
    file: PathLike | None = None,
    /,
    *,
    out: PathLike | None = None,
    progress: bool = True,
    callback: Callback | None = None,
    **settings: Any,
) -> Results:
    """Run a sweep, or go on with it if its folder holds it already.

    Args:
        file: A TOML file of settings.
        out: The sweep's folder. By default one under `runs/`, named after the settings.
        progress: Whether to report progress on standard error.
        callback: Called with each new row of metrics.csv as a dict, less its empty cells. If it
            raises, the sweep is saved and stops.
        **settings: Any setting, overriding the file. A list is a sweep axis.

    Raises:
        InputError: A setting, the file or the folder cannot be used. Nothing was written.
    """
    return train_from(
        parse.combine(Path(file) if file else None, settings), out, progress, callback
    )


def train_from(
    config: Config, out: PathLike | None, progress: bool, callback: Callback | None = None
) -> Results:
    watch = launch.Watch(progress, callback, _leave_report)
    return Results(
        launch.train(config, os.fspath(out) if out else None, watch).name, config.objects
    )


def resume(
    folder: PathLike, *, progress: bool = True, callback: Callback | None = None, **settings: Any
) -> Results:
    """Go on with a sweep from its checkpoints.

    `settings` may hold another `steps`, settings of the machine such as `checkpoint_seconds`,
    and any environment, network or noise function that was first given as a Python object.
    """
    changes = parse.from_table(settings)
    launch.resume(Folder(folder), changes, launch.Watch(progress, callback, _leave_report))
    return Results(folder, changes.objects)


def load_policy(
    folder: PathLike, run: int, *, accept_changed_code: bool = False, **networks: Any
) -> Policy:
    """A run's noise-free policy, as a pure function from raw observations to the task's actions.

    It takes one observation or any leading batch axes. Replay is not read. A network that was
    given as a Python object is passed again, as in `network=...`. One whose code has changed is
    refused, unless `accept_changed_code`.
    """
    files = Folder(folder)
    return policy.load(
        files, run, _passed_again(files.read_manifest(), networks), accept_changed_code
    )


def evaluate(
    folder: PathLike,
    *,
    alpha: float | Sequence[float] | None = None,
    sigma: float | Sequence[float] | None = None,
    episodes: int | None = None,
    video: int | None = None,
    accept_changed_code: bool = False,
    **objects: Any,
) -> pd.DataFrame:
    """Test every saved policy at other noise levels, and write the folder's eval/.

    Args:
        folder: The sweep's folder.
        alpha: Test noise for discrete tasks. By default, zero and the levels trained with.
        sigma: Likewise for continuous tasks.
        episodes: Episodes per run and level. By default, as in the sweep's own tests.
        video: A run, one of whose episodes is recorded without noise.
        accept_changed_code: Test although the task or a network has changed since training.
        **objects: Environments, networks and noise functions that were given as Python objects.

    Returns:
        One row per run and level, with `test_noise` and `test_return`.
    """
    from ecjax.analysis import evaluation as evaluation_report
    from ecjax.policies import evaluation
    from ecjax.policies import video as films

    given = parse.from_table({"test_alpha": alpha, "test_sigma": sigma}).axes
    count = None if episodes is None else parse.checked("test_episodes", episodes)
    if count == 0:
        raise InputError("a test needs episodes; ask for at least 1")
    files = Folder(folder)
    manifest, outputs = files.read_manifest(), files.outputs("test")
    passed = _passed_again(manifest, objects)
    film = [] if video is None else [f"eval/run-{video}.gif"]
    outputs.check([*film, *evaluation_report.NAMES])
    config = saved.config_of(manifest).overridden_by(Config(objects=passed))
    plan = repeating.plan_of(manifest, config)
    levels = evaluation.noise_levels(plan, {k.removeprefix("test_"): v for k, v in given.items()})
    provenance.refuse_other_x64(files, manifest)
    groups, code = provenance.tried(plan)
    provenance.refuse_changes(files, manifest, code, accept_changed_code)
    pictures = {}
    if video is not None:
        actor, variant = policy.load(files, video, passed, accept_changed_code), plan.variant(video)
        pictures[film[0]] = films.record(
            variant.settings["env"], variant.env, actor, plan.seed(video)
        )
    returns = metrics.with_settings(
        manifest, evaluation.evaluate(files, plan, groups, levels, count)
    )
    changes = provenance.changes(manifest, provenance.describe(plan, [], code=code), step=1)
    returns.attrs["notes"] = [
        f"Since training, {c['name']} has changed: {c['how']}." for c in changes
    ]
    outputs.write(pictures | evaluation_report.files(manifest, returns))
    return returns


def _passed_again(manifest: Manifest, given: dict[str, Any]) -> dict[str, Any]:
    found = parse.from_table(given)
    provenance.refuse_unused(manifest, found.axes)
    return found.objects


def _leave_report(folder: Folder) -> None:
    from ecjax.analysis import report

    report.refresh(folder)
