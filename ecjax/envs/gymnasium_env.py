"""Any Gymnasium task: a registered id, a class, a function that makes one, or an instance."""

import contextlib
import functools
import itertools
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import gymnasium
import jax.numpy as jnp
import numpy as np

from ecjax.envs import keys
from ecjax.envs.base import TRIAL_STEPS, HostEnv, Pool, TimeStep, rendering
from ecjax.envs.gymnasium_params import keywords_for
from ecjax.envs.spaces import make_spec
from ecjax.errors import InputError, trying
from ecjax.simulators import sources
from ecjax.simulators.batch import Batch, stacked
from ecjax.simulators.dispatch import Dispatcher
from ecjax.simulators.shipment import Task
from ecjax.simulators.workers import RemoteBatch

TRIAL_SECONDS = 2.0
FEWEST_TRIAL_STEPS = 20
# The search for a tracked key plays some whole episodes, and on until the steps or seconds are up.
SEARCH_EPISODES = 3
SEARCH_STEPS = 10_000
SEARCH_SECONDS = 15.0
LONGEST_SEARCH_SECONDS = 120.0


def make(
    name: str,
    time_limit: int | None = None,
    channels: str | None = None,
    track: Sequence[str] = (),
    params: Mapping[str, Any] | None = None,
    **_: Any,
) -> HostEnv:
    with trying(f"gymnasium/{name}"):
        return GymnasiumEnv(sources.Registered(name), time_limit, channels, track, params or {})


def from_object(
    name: str,
    source: Any,
    time_limit: int | None = None,
    channels: str | None = None,
    track: Sequence[str] = (),
    params: Mapping[str, Any] | None = None,
) -> HostEnv:
    """`source` is a class, a function that makes an environment, or an instance."""
    is_factory = callable(source) and not isinstance(source, gymnasium.Env)
    with trying(name):
        found = sources.Factory(name, source) if is_factory else sources.Instance(name, source)
        return GymnasiumEnv(found, time_limit, channels, track, params or {})


class GymnasiumEnv(HostEnv):
    def __init__(
        self,
        source: sources.Source,
        time_limit: int | None,
        channels: str | None,
        track: Sequence[str],
        params: Mapping[str, Any],
    ) -> None:
        self.name, self.tracked = source.name, tuple(track)
        self._source, self._time_limit, self._channels = source, time_limit, channels
        self._keywords = keywords_for(source, params)
        self._task = self._as_task(render=False)
        self._dispatcher = Dispatcher(self._task)
        env = self._task.build(0)
        env.close()
        self.spaces = env.observation_space, env.action_space
        # Spaces are checked first, since no time limit would mend them.
        limit = time_limit or sources.time_limit_of(env) or 0
        self.spec = make_spec(self.name, *self.spaces, limit, channels=channels)
        if not limit:
            raise InputError(f"{self.name} has no time limit; add --set time_limit=1000")
        if any(isinstance(layer, gymnasium.wrappers.Autoreset) for layer in sources.layers(env)):
            raise InputError(
                f"{self.name} resets by itself, which hides where episodes end; "
                "remove its Autoreset wrapper"
            )
        self.details = {"library": "gymnasium", "version": gymnasium.__version__}
        self.can_render = "rgb_array" in env.metadata.get("render_modes", ())
        self._uses_global = False

    @property
    def users_code(self) -> Sequence[Any]:  # type: ignore[override]
        with trying(self.name):
            return self._source.users_code()

    def try_out(self) -> None:
        with trying(self.name):
            batch = self._task.batch([0])
            first = self._play(batch, TRIAL_STEPS, time.monotonic() + TRIAL_SECONDS)
            self._uses_global = batch.simulators[0].has_drawn
            second = self._play(self._task.batch([0]), len(first))
            self._find_tracked()
            is_repeatable = np.array_equal(first, second, equal_nan=True)
            actions = itertools.islice(self._random_actions(), len(first))
            self._dispatcher.prepare([self.cast(action) for action in actions], is_repeatable)
        if is_repeatable:
            self.first_steps = self._without_params() if self._keywords else _summary(first)
        else:
            self.details["repeatable"] = False

    def open(self, seeds: list[int], threads: int, render: bool = False) -> Pool:
        batch = (
            self._as_task(render).batch(seeds, self._uses_global)
            if render
            else self._dispatcher.open(seeds, threads, self._uses_global)
        )
        return GymnasiumPool(self, batch, len(seeds))

    def cast(self, actions: np.ndarray) -> np.ndarray:
        """To the type that the task declares, which JAX may have narrowed."""
        space = self.spaces[1]
        actions = actions.astype(space.dtype)
        # Two bounds may have no float32 between them.
        return actions.clip(space.low, space.high) if actions.dtype == np.float64 else actions

    def _as_task(self, render: bool) -> Task:
        build = functools.partial(self._source.build, self._keywords, self._time_limit, render)
        return Task(self._source, build, self.tracked)

    def _random_actions(self) -> Iterator[np.ndarray]:
        rng, spec = np.random.default_rng(0), self.spec
        size = (TRIAL_STEPS, 1, spec.action_size)
        while True:
            chosen = (
                rng.integers(spec.num_actions, size=size[:2])
                if spec.num_actions
                else rng.uniform(-1, 1, size)
            )
            yield from np.asarray(spec.env_action(jnp.asarray(chosen)))

    def _random_steps(self, batch: Batch) -> Iterator[TimeStep]:
        with contextlib.closing(GymnasiumPool(self, batch, 1, is_checked=True)) as pool:
            pool.reset()
            for action in self._random_actions():
                pool.send(action)
                yield pool.receive()

    def _play(self, batch: Batch, steps: int, deadline: float = np.inf) -> list[Any]:
        """A few numbers for each step of random play."""
        shown = []
        for step in itertools.islice(self._random_steps(batch), steps):
            shown.append([np.abs(step.obs.astype(float)).sum(), step.reward[0], step.ended[0]])
            if len(shown) >= FEWEST_TRIAL_STEPS and time.monotonic() > deadline:
                break
        return shown

    def _without_params(self) -> str | None:
        """Its first steps as it comes, since other parameters are no change of code."""
        with contextlib.suppress(Exception):
            plain = GymnasiumEnv(self._source, self._time_limit, self._channels, (), {})
            return _summary(plain._play(plain._task.batch([0]), FEWEST_TRIAL_STEPS))
        return None

    def _find_tracked(self) -> None:
        if not self.tracked:
            return
        batch, began, episodes = self._task.batch([0]), time.monotonic(), 0
        given: set[str] = set()
        for count, step in enumerate(self._random_steps(batch), 1):
            given.update(keys.trackable(batch.simulators[0].info))
            if given.issuperset(self.tracked):
                return
            episodes, seconds = episodes + step.ended[0], time.monotonic() - began
            is_long = count >= SEARCH_STEPS or seconds > SEARCH_SECONDS
            if (is_long and episodes >= SEARCH_EPISODES) or seconds > LONGEST_SEARCH_SECONDS:
                break
        try:
            keys.refuse_unknown_tracked(self.name, self.tracked, given)
        except InputError as error:
            hint = f"if {count:,} random steps can miss it, make the task give it at every step"
            raise InputError(f"{error} ({hint})") from None


def _summary(shown: list[Any]) -> str:
    """This shows an edited model file too. Few digits, since machines round differently."""
    return " ".join(f"{each:.4g}" for each in np.sum(shown[:FEWEST_TRIAL_STEPS], axis=0))


class GymnasiumPool(Pool):
    def __init__(
        self, env: GymnasiumEnv, batch: Batch | RemoteBatch, size: int, is_checked: bool = False
    ) -> None:
        """If `is_checked`, observations are held against the declared space."""
        self._env, self._batch, self._size, self._is_checked = env, batch, size, is_checked

    def reset(self) -> np.ndarray:
        return self._observed(self._batch.reset())

    def send(self, actions: np.ndarray, only: np.ndarray | None = None) -> None:
        rows = range(self._size) if only is None else only.tolist()
        self._batch.send(rows, self._env.cast(actions))

    def receive(self) -> TimeStep:
        seen, starts, reward, terminated, counts = zip(*self._batch.receive(), strict=True)
        obs = final_obs = self._observed(seen)
        rewards, is_terminal = np.array(reward, np.float32), np.array(terminated, bool)
        ended = np.array([start is not None for start in starts])
        if ended.any():
            obs = final_obs.copy()
            obs[ended] = self._observed([start for start in starts if start is not None])
        info = None
        if tracked := self._env.tracked:
            info = dict(zip(tracked, np.array(counts, np.float32).T, strict=True))
        return TimeStep(obs, final_obs, rewards, is_terminal, ended, rewards, info=info)

    def picture(self) -> np.ndarray:
        assert isinstance(self._batch, Batch)
        with rendering():
            return self._batch.simulators[0].env.render()

    def close(self) -> None:
        self._batch.close()

    def _observed(self, seen: Sequence[Any]) -> np.ndarray:
        env = self._env
        obs = stacked(env.spaces[0], seen)
        if self._is_checked:
            env.spec.check_obs(env.name, obs)
        return env.spec.agent_obs(obs)
