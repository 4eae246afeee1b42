"""What a sweep promises its users, checked for one agent."""

import functools
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ecjax import api
from ecjax.agents import CRITERIA, Definition
from ecjax.analysis import report
from ecjax.config import parse
from ecjax.contract import rooms
from ecjax.errors import InputError, suggest
from ecjax.planning import layout, loading
from ecjax.planning.plan import make_plan
from ecjax.planning.trial import UnusedSettingsError
from ecjax.runtime import launch
from ecjax.store.folder import Folder

SEEDS, LONG, SHORT, TOLERANCE = 2, 8000, 400, 0.08
# Each is used if the agent has such a setting.
FOR_ALL = {"explore_steps": 0, "explore_final": 0.5, "warmup_steps": 0, "learning_rate": 0.01}
FOR_ALL |= {"actor_learning_rate": 0.001, "tau": 0.05, "target_every": 40, "weight_penalty": 0.0}
FOR_NETWORKS = {"hidden": [16, 16], "learning_rate": 0.002}
FOR_REPLAY = {"num_envs": 4, "rollout": 1, "update_every": 4, "learning_starts": 0}
FOR_REPLAY |= {"batch_size": 128, "replay_size": LONG}
FOR_ROLLOUTS = {"num_envs": 4, "rollout": 8, "batch_size": 16}

QUIET = launch.Watch(progress=False, callback=None, finish=lambda folder: None)

_rooms = functools.cache(rooms.Rooms)


class _Subject:
    """An agent, with the settings at which it is checked."""

    def __init__(self, agent: Definition | str, settings: dict[str, Any], scratch: Path) -> None:
        given = parse.from_table({"agent": agent})
        self.definition = own = loading.definition(given.axes["agent"][0], given.objects)
        self.is_discrete, self.scratch = own.actions == "discrete", scratch
        self.task = _rooms(self.is_discrete, own.is_tabular)
        self.noise = "alpha" if self.is_discrete else "sigma"
        self.level = rooms.ALPHA if self.is_discrete else rooms.SIGMA
        quick: dict[str, Any] = {n: v for n, v in FOR_ALL.items() if n in own.all_settings}
        if not own.is_tabular:
            quick |= FOR_NETWORKS | (FOR_REPLAY if own.learns_from == "replay" else FOR_ROLLOUTS)
        quick |= {"steps": LONG, "test_episodes": 4, "block_size": SEEDS}
        fixed = {"agent": agent, "env": self.task, "gamma": rooms.GAMMA, "seeds": SEEDS}
        fixed |= {self.noise: self.level}
        self.unused = _unused(quick | settings | fixed)
        self._settings = {n: v for n, v in quick.items() if n not in self.unused} | settings | fixed
        self.code = {n: value for n, value in self._settings.items() if n in parse.TAKES_OBJECTS}

    def train(self, name: str, **changes: Any) -> api.Results:
        config = parse.from_table(self._settings | changes)
        folder = launch.train(config, str(self.scratch / name), QUIET)
        results = api.Results(folder.name, config.objects)
        _require(results.metrics["failed_step"].isna().all(), "a run diverged")
        return results

    def train_briefly(self, name: str, **changes: Any) -> api.Results:
        schedule = {"steps": SHORT, "log_every": SHORT // 4, "test_every": SHORT}
        return self.train(name, **schedule | changes)

    @functools.cached_property
    def trained(self) -> api.Results:
        return self.train("long", log_every=10**9)

    @functools.cached_property
    def brief(self) -> api.Results:
        """With noise, and then without."""
        return self.train_briefly("brief", **{self.noise: [self.level, 0.0]})

    @functools.cached_property
    def policies(self) -> dict[str, list[api.Policy]]:
        found = self.trained.metrics.groupby("criterion")["run"].unique()
        return {name: list(map(self.trained.policy, found[name])) for name in CRITERIA}

    def values(self, policy: api.Policy) -> np.ndarray:
        """`[rooms, actions]`: of both actions, or of the action 0 if they are continuous."""
        if policy.agent.q is None:
            raise AssertionError("its Agent has no `q`; give it one, or skip this check")
        obs = self.task.observations
        if self.is_discrete:
            return np.asarray(policy.q(obs))
        return np.asarray(policy.q(obs, np.zeros((len(obs), 1))))[:, None]

    def expect_values(self, room: int, wanted: Callable[[str], Any], meaning: str) -> None:
        for name, policies in self.policies.items():
            found = np.mean([self.values(policy)[room] for policy in policies], axis=0)
            _require(
                np.all(np.abs(found - wanted(name)) <= TOLERANCE),
                f"{meaning} {wanted(name)}, but {name} learned {np.round(found.tolist(), 2)}",
            )


def time_limits_bootstrap(subject: _Subject) -> None:
    value = 1 / (1 - rooms.GAMMA)
    subject.expect_values(rooms.ENDLESS, lambda _: value, "1 per step without end is worth")


def terminations_do_not_bootstrap(subject: _Subject) -> None:
    subject.expect_values(rooms.FINAL, lambda _: 1.0, "a last reward of 1 is worth")


def each_criterion_learns_its_own_values(subject: _Subject) -> None:
    wanted = rooms.DISCRETE_VALUES if subject.is_discrete else rooms.CONTINUOUS_VALUES
    subject.expect_values(rooms.NOISY, wanted.get, "under the noise the exact values are")


def policies_improve(subject: _Subject) -> None:
    for name, policies in subject.policies.items():
        for policy in policies:
            noisy, aim = np.ravel(policy(subject.task.observations))[[rooms.NOISY, rooms.AIM]]
            is_right = (noisy, aim) == (1, 0) if subject.is_discrete else aim > noisy + 0.2
            _require(is_right, f"a policy of {name} has not found the actions that pay most")


def criteria_coincide_without_noise(subject: _Subject) -> None:
    rows, measures = subject.brief.metrics, ["train_return", *subject.definition.metrics]
    first_seed = rows[(rows[subject.noise] == 0) & (rows["seed"] == 0)].groupby("criterion")
    baseline, *others = (first_seed.get_group(name)[measures] for name in CRITERIA)
    for other in others:
        # A mean over draws of no noise is still rounded.
        same = np.allclose(baseline, other, rtol=0.01, atol=1e-3, equal_nan=True)
        _require(same, "with no noise, runs of one seed differ between criteria")


def runs_are_independent(subject: _Subject) -> None:
    alone = subject.train_briefly("alone", criterion="surrogate", seed_start=1)
    rows = subject.brief.metrics
    is_twin = (rows["criterion"] == "surrogate") & (rows[subject.noise] > 0) & (rows["seed"] == 1)
    among = rows["run"][is_twin].iloc[0]
    _require(_same_run(alone, 0, subject.brief, among), "a run depends on its neighbours")


def resuming_is_exact(subject: _Subject) -> None:
    # The file holds what follows from the run's length, such as a schedule's.
    file, folder = Path(subject.brief, "config.toml"), Folder(subject.scratch / "resumed")
    launch.train(parse.combine(file, subject.code | {"steps": SHORT // 2}), folder.name, QUIET)
    whole = parse.from_table(subject.code | {"steps": SHORT})
    launch.resume(folder, whole, QUIET)
    resumed = api.Results(folder.name, whole.objects)
    for run in resumed.metrics["run"].unique()[:: SEEDS * 2]:
        _require(_same_run(resumed, run, subject.brief, run), "a resumed run takes another course")


def policies_are_tested_and_exported(subject: _Subject) -> None:
    final = subject.brief.metrics.groupby("run")["test_return"].last()
    options: dict[str, Any] = subject.code | {subject.noise: 0.0}
    again = api.evaluate(subject.brief, **options)["test_return"]
    _require(np.allclose(final, again, atol=1e-4), "a saved policy tests otherwise than it did")
    policy, obs = subject.brief.policy(0), subject.task.observations
    exported = jax.export.deserialize(bytearray(policy.serialize())).call(obs)
    _require(np.allclose(exported, policy(obs), atol=1e-5), "an exported policy acts otherwise")


def metrics_are_reported(subject: _Subject) -> None:
    final = subject.brief.metrics.groupby("run").tail(1)
    for name in subject.definition.metrics:
        _require(np.isfinite(final[name]).all(), f"its metric {name} is not finite")
    report.refresh(Folder(subject.brief))
    _require(Path(subject.brief, "report.html").exists(), "no report was written")


def weights_can_start_a_sweep(subject: _Subject) -> None:
    _require(subject.definition.weights, "it names no `weights`; name them, or skip this check")
    rates = (name for name in subject.definition.all_settings if name.endswith("learning_rate"))
    frozen = {name: 1e-20 for name in rates if name not in subject.unused}
    started = subject.train_briefly("started", init_from=subject.trained, **frozen)
    obs = subject.task.observations
    before, after = (results.policy(0)(obs) for results in (subject.trained, started))
    _require(np.allclose(before, after, atol=0.05), "its `weights` do not hold the whole policy")


CHECKS: dict[str, Callable[[_Subject], None]] = {
    each.__name__: each
    for each in (
        time_limits_bootstrap,
        terminations_do_not_bootstrap,
        each_criterion_learns_its_own_values,
        policies_improve,
        criteria_coincide_without_noise,
        runs_are_independent,
        resuming_is_exact,
        policies_are_tested_and_exported,
        metrics_are_reported,
        weights_can_start_a_sweep,
    )
}


def check(agent: Definition | str, *, skip: Collection[str] = (), **settings: Any) -> None:
    """Run an agent through small sweeps on a task whose values are known.

    Args:
        agent: As `ecjax.train` takes it.
        skip: Names from `CHECKS` that do not apply to it.
        **settings: One value for any setting, in place of the checks' own. Turn off what is meant
            to change the agent's values, such as a bonus, or give it more `steps`.

    Raises:
        AssertionError: With a line for each check that failed.
    """
    for name in (name for name in skip if name not in CHECKS):
        fix = suggest(name, CHECKS, "ecjax.contract.CHECKS lists them")
        raise InputError(f"no check is called {name!r}; {fix}")
    failures = []
    with tempfile.TemporaryDirectory() as scratch:
        subject = _Subject(agent, settings, Path(scratch))
        for name in (name for name in CHECKS if name not in skip):
            try:
                CHECKS[name](subject)
            except AssertionError as error:
                failures.append(f"{name}: {error}")
    _require(not failures, "\n".join(failures))


def _unused(settings: dict[str, Any]) -> list[str]:
    """An agent with a fixed network, say, has no use for `hidden`."""
    try:
        layout.find_groups(make_plan(parse.from_table(settings)))
    except UnusedSettingsError as error:
        return error.names
    return []


def _same_run(first: api.Results, run: int, second: api.Results, other: int) -> bool:
    states = (jax.tree.leaves(each.policy(n).state) for each, n in ((first, run), (second, other)))
    return all(np.all(a == b) for a, b in zip(*states, strict=True))


def _require(holds: Any, otherwise: str) -> None:
    if not holds:
        raise AssertionError(otherwise)
