"""The Python calls."""

import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from ecjax.analysis import measures, study, summary
from ecjax.config import parse
from ecjax.config.parse import Config
from ecjax.errors import InputError
from ecjax.planning import provenance
from ecjax.policies import policy
from ecjax.policies.policy import Policy
from ecjax.runtime import launch
from ecjax.runtime.live import Callback
from ecjax.store import metrics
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
        **settings: Any setting, overriding the file. A list is a sweep axis. Two are about
            the task. `track=["crash"]` counts those keys of its `info`, as the columns
            `train_crash`, `test_crash`, `noisy_crash` and `total_crash`.
            `env_params={"length": [4, 10]}` sets its own parameters, and sweeps the lists.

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
    env: Any = None,
    env_params: Mapping[str, Any] | None = None,
    time_limit: int | Sequence[int] | None = None,
    track: Sequence[str] | None = None,
    episodes: int | None = None,
    video: int | None = None,
    accept_changed_code: bool = False,
    **objects: Any,
) -> pd.DataFrame:
    """Test every saved policy at other noise levels, with other parameters or on another task.

    The results are also written to a numbered folder in the sweep's eval/.

    Args:
        folder: The sweep's folder.
        alpha: Test noise for discrete tasks. By default, zero and the levels trained with.
        sigma: Likewise for continuous tasks.
        env: Another task with the same spaces, or a list of them. The Python object that the
            sweep was trained on is passed again here too.
        env_params: The task's parameters to test with, such as `{"length": [0.5, 1.0]}`. A list
            is an axis. The others are as in training, or on another task its defaults.
        time_limit: By default the one that the sweep was given, or else the tested task's own.
        track: The keys of the task's `info` to count. By default, those tracked in training.
        episodes: Episodes per run, task and level. By default, as in the sweep's own tests.
        video: A run, one of whose episodes is recorded without noise.
        accept_changed_code: Test although the task or a network has changed since training.
        **objects: Agents, networks and noise functions that were given as Python objects.

    Returns:
        One row per run, task and level, with `test_noise`, `test_return`, `test_length`, `test_KEY`
        for each tracked key, and the return's `gain` over the baseline of the same seed. `env` and
        `env_params.KEY` are what a run was trained with; `tested_env` and `tested_env_params.KEY`
        what it was tested with. `attrs["table"]` is the printed table, and `attrs["folder"]` is
        where the `attrs["files"]` are.
    """
    from ecjax.analysis import evaluation_files
    from ecjax.analysis.evaluation import Evaluation
    from ecjax.policies import conditions, evaluation
    from ecjax.policies import video as films

    given = parse.from_table({"test_alpha": alpha, "test_sigma": sigma}).axes
    count = None if episodes is None else parse.checked("test_episodes", episodes)
    if count == 0:
        raise InputError("a test needs episodes; ask for at least 1")
    task = {"env": env, "env_params": env_params, "time_limit": time_limit, "track": track}
    asked = parse.from_table(task | objects)
    files = Folder(folder)
    manifest = files.read_manifest()
    levels = {name.removeprefix("test_"): values for name, values in given.items()}
    noise = evaluation.noise_levels(manifest, levels)
    tasks = conditions.Tasks(files, asked, accept_changed_code)
    is_own_task, film = tasks.conditions == [{}], [] if video is None else [f"run-{video}.gif"]
    evaluation_files.check(files, is_own_task, film)
    pictures = {}
    if video is not None:
        if len(tasks.conditions) > 1:
            raise InputError(
                "a video shows one task; give one value for each, or leave --video out"
            )
        actor = policy.load(files, video, tasks.objects, accept_changed_code)
        variant, (condition,) = manifest.seeds.variant_of(video), tasks.conditions
        name, filmed = (tasks.settings(variant) | condition)["env"], tasks.env(variant, condition)
        pictures[film[0]] = films.record(name, filmed, actor, manifest.seeds.seed_of(video))

    rows = evaluation.evaluate(files, tasks, noise, count)
    found = Evaluation(manifest, rows, tasks.conditions, tasks.notes)
    contents, returns = found.files() | pictures, found.returns()
    place = f"{files.name.rstrip('/')}/{evaluation_files.write(files, is_own_task, contents)}"
    returns.attrs |= {"notes": tasks.notes, "table": found.text()}
    returns.attrs |= {"folder": place, "files": list(contents)}
    return returns


def _passed_again(manifest: Manifest, given: dict[str, Any]) -> dict[str, Any]:
    found = parse.from_table(given)
    provenance.refuse_unused(manifest, found.axes)
    return found.objects


def _leave_report(folder: Folder) -> None:
    from ecjax.analysis import report

    report.refresh(folder)
