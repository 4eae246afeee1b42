"""Any Gymnasium id, stepped one environment after another."""

import contextlib
import importlib.util
import random
import threading
import time
from collections.abc import Iterator
from typing import Any

import gymnasium
import jax.numpy as jnp
import numpy as np

from ecjax.envs.base import TRIAL_STEPS, HostEnv, Pool, TimeStep, rendering
from ecjax.envs.spaces import Spec, make_spec
from ecjax.errors import InputError, trying

TRIAL_SECONDS = 2.0
FEWEST_TRIAL_STEPS = 20
_using_global_generators = threading.RLock()


def make(
    name: str, time_limit: int | None = None, channels: str | None = None, **_: Any
) -> HostEnv:
    return GymnasiumEnv(name, time_limit, channels)


class GymnasiumEnv(HostEnv):
    def __init__(self, name: str, time_limit: int | None, channels: str | None) -> None:
        self._id, self._name = name, f"gymnasium/{name}"
        with trying(self._name):
            env = _made(name, time_limit)
            env.close()
        assert env.spec is not None
        # Spaces are checked first, since no time limit would mend them.
        limit, spaces = env.spec.max_episode_steps or 0, (env.observation_space, env.action_space)
        self.spec = make_spec(self._name, *spaces, limit, channels=channels)
        if not limit:
            raise InputError(f"{self._name} has no time limit; add --set time_limit=1000")
        layers: list[Any] = [env]
        while isinstance(layers[-1], gymnasium.Wrapper):
            layers.append(layers[-1].env)
        if any(isinstance(layer, gymnasium.wrappers.Autoreset) for layer in layers):
            raise InputError(
                f"{self._name} resets by itself, which hides where episodes end; "
                "remove its Autoreset wrapper"
            )
        self.details = {"library": "gymnasium", "version": gymnasium.__version__}
        self.can_render = "rgb_array" in env.metadata.get("render_modes", ())
        self.users_code = _users_code(env.spec, layers)
        self._uses_global = False

    def try_out(self) -> None:
        with trying(self._name):
            first, self._uses_global = self._play(TRIAL_STEPS, time.monotonic() + TRIAL_SECONDS)
            second, _ = self._play(len(first), np.inf)
        if not all(
            np.array_equal(a, b, equal_nan=True) for a, b in zip(first, second, strict=True)
        ):
            self.details["repeatable"] = False
            return
        # This shows an edited model file too. Few digits, since machines round differently.
        sums = np.sum(first[:FEWEST_TRIAL_STEPS], axis=0)
        self.first_steps = " ".join(f"{each:.4g}" for each in sums)

    def open(self, seeds: list[int], threads: int, render: bool = False) -> Pool:
        return self._pool(seeds, self._uses_global, {"render_mode": "rgb_array"} if render else {})

    def _pool(self, seeds: list[int], private: bool, options: dict[str, Any]) -> "GymnasiumPool":
        def build() -> Any:
            return gymnasium.make(self._id, self.spec.time_limit, **options)

        simulators = [_Simulator(build, seed % 2**32, private) for seed in seeds]
        return GymnasiumPool(self._name, simulators, self.spec)

    def _play(self, steps: int, deadline: float) -> tuple[list[Any], bool]:
        """A few numbers for each step of random play, and whether it used a global generator."""
        rng, spec = np.random.default_rng(0), self.spec
        size = (steps, 1, spec.action_size)
        chosen = (
            rng.integers(spec.num_actions, size=size[:2])
            if spec.num_actions
            else rng.uniform(-1, 1, size)
        )
        with contextlib.closing(self._pool([0], True, {})) as pool:
            pool.is_checked = True
            pool.reset()
            shown = []
            for action in np.asarray(spec.env_action(jnp.asarray(chosen))):
                pool.send(action)
                obs, _, reward, _, ended, *_ = pool.receive()
                shown.append([np.abs(obs.astype(float)).sum(), reward[0], ended[0]])
                if len(shown) >= FEWEST_TRIAL_STEPS and time.monotonic() > deadline:
                    break
            return shown, pool.simulators[0].has_drawn


def _made(name: str, time_limit: int | None) -> Any:
    try:
        return gymnasium.make(name, max_episode_steps=time_limit)
    except (gymnasium.error.Error, ImportError) as error:
        if name.startswith("ALE/") and importlib.util.find_spec("ale_py"):
            raise InputError(
                f"{name} is unknown until ale_py is imported; write gymnasium/ale_py:{name}, "
                f"or envpool/{name.removeprefix('ALE/')} for the paper's protocol"
            ) from None
        raise InputError(f"Gymnasium cannot make {name}: {error}") from None


def _users_code(spec: Any, layers: list[Any]) -> list[Any]:
    """Nothing for one of Gymnasium's own tasks, as it comes."""
    entry = spec.entry_point
    if isinstance(entry, str):
        entry = gymnasium.envs.registration.load_env_creator(entry)
    kinds = [type(layer) for layer in layers if not type(layer).__module__.startswith("gymnasium.")]
    wrappers = [(each.entry_point, each.kwargs) for each in spec.additional_wrappers]
    is_own = getattr(entry, "__module__", "").startswith("gymnasium.")
    if is_own and not (kinds or wrappers or spec.kwargs):
        return []
    return [entry, *kinds, wrappers, spec.kwargs]


class _Simulator:
    """One environment. If `private`, the global generators are its own while it runs."""

    def __init__(self, build: Any, seed: int, private: bool) -> None:
        self._seed: int | None = seed
        self._generators: tuple[Any, Any] | None = None
        if private:
            # Not the stream that the task would make from its seed.
            self._generators = (
                np.random.MT19937([seed, 1]),
                random.Random(f"ecjax {seed}").getstate(),
            )
            self._at_first = self._positions()
        self.env = self._call(build)
        # For a task whose `reset` does not pass its seed on.
        self.env.unwrapped.np_random = np.random.default_rng(seed)

    @property
    def has_drawn(self) -> bool:
        return self._positions() != self._at_first

    def reset(self) -> Any:
        seed, self._seed = self._seed, None
        obs, _ = self._call(lambda: self.env.reset(seed=seed))
        return np.array(obs)

    def step(self, action: Any) -> tuple[Any, ...]:
        obs, reward, terminated, truncated, _ = self._call(self.env.step, action)
        # The task may reuse its arrays, and give one number in an array.
        return np.array(obs), *(np.asarray(each).item() for each in (reward, terminated, truncated))

    def _call(self, function: Any, *inputs: Any) -> Any:
        if self._generators is None:
            return function(*inputs)
        with self._swapping():
            return function(*inputs)

    @contextlib.contextmanager
    def _swapping(self) -> Iterator[None]:
        with _using_global_generators:
            outer = _swap(self._generators)
            try:
                yield
            finally:
                self._generators = _swap(outer)

    def _positions(self) -> Any:
        assert self._generators is not None
        state = self._generators[0].state["state"]
        return state["key"].tobytes(), state["pos"], self._generators[1]


def _swap(generators: Any) -> tuple[Any, Any]:
    before = np.random.mtrand.get_bit_generator(), random.getstate()
    np.random.mtrand.set_bit_generator(generators[0])
    random.setstate(generators[1])
    return before


class GymnasiumPool(Pool):
    def __init__(self, name: str, simulators: list[_Simulator], spec: Spec) -> None:
        self.simulators, self._name, self._spec = simulators, name, spec
        self._space = simulators[0].env.action_space
        self.is_checked = False
        """Whether observations are held against the declared space."""

    def reset(self) -> np.ndarray:
        return self._observed([simulator.reset() for simulator in self.simulators])

    def send(self, actions: np.ndarray, only: np.ndarray | None = None) -> None:
        self._sent = self.simulators if only is None else [self.simulators[i] for i in only]
        self._actions = actions.astype(self._space.dtype)
        if self._actions.dtype == np.float64:
            # Two bounds may have no float32 between them.
            self._actions = self._actions.clip(self._space.low, self._space.high)

    def receive(self) -> TimeStep:
        # A Box of shape () takes arrays, where a Discrete takes numbers.
        actions = self._actions if self._spec.num_actions else map(np.asarray, self._actions)
        steps = [each.step(action) for each, action in zip(self._sent, actions, strict=True)]
        seen, reward, terminated, truncated = zip(*steps, strict=True)
        obs = final_obs = self._observed(seen)
        rewards, is_terminal = np.array(reward, np.float32), np.array(terminated, bool)
        ended = is_terminal | np.array(truncated, bool)
        if ended.any():
            obs = final_obs.copy()
            obs[ended] = self._observed([self._sent[i].reset() for i in np.flatnonzero(ended)])
        return TimeStep(obs, final_obs, rewards, is_terminal, ended, rewards)

    def picture(self) -> np.ndarray:
        with rendering():
            return self.simulators[0].env.render()

    def close(self) -> None:
        for simulator in self.simulators:
            simulator.env.close()

    def _observed(self, seen: Any) -> np.ndarray:
        obs = np.array(seen)
        if self.is_checked:
            self._spec.check_obs(self._name, obs)
        return self._spec.agent_obs(obs)
