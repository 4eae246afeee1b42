"""Seeded simulators, stepped one after another in this process."""

import contextlib
import random
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from ecjax.errors import InputError

Build = Callable[[int], Any]
"""Makes an environment, given the seed that its first reset will get."""

_using_global_generators = threading.RLock()


class Step(NamedTuple):
    final_obs: Any
    start: Any
    """The next episode's first observation, or None if this one goes on."""
    reward: float
    terminated: bool
    tracked: list[float]


class Simulator:
    """One environment. If `private`, the global generators are its own while it runs."""

    def __init__(self, build: Build, seed: int, private: bool) -> None:
        self._seed: int | None = seed
        self._generators: tuple[Any, Any] | None = None
        if private:
            # Not the stream that the task would make from its seed.
            self._generators = (
                np.random.MT19937([seed, 1]),
                random.Random(f"ecjax {seed}").getstate(),
            )
            self._at_first = self._positions()
        self.env = self._call(build, seed)
        # For a task whose `reset` does not pass its seed on.
        self.env.unwrapped.np_random = np.random.default_rng(seed)
        self._space = self.env.observation_space
        self.info: Any = {}
        """Of the last step."""

    @property
    def has_drawn(self) -> bool:
        return self._positions() != self._at_first

    def reset(self) -> Any:
        seed, self._seed = self._seed, None
        obs, _ = self._call(lambda: self.env.reset(seed=seed))
        return _copied(self._space, obs)

    def step(self, action: Any, tracked: Sequence[str]) -> Step:
        obs, *numbers, info = self._call(self.env.step, action)
        # The task may reuse its arrays and its info in `reset`, and give one number in an array.
        obs, self.info = _copied(self._space, obs), dict(info) if tracked else {}
        reward, terminated, truncated = (np.asarray(each).item() for each in numbers)
        counts = [_number(key, info.get(key)) for key in tracked]
        start = self.reset() if terminated or truncated else None
        return Step(obs, start, reward, terminated, counts)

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


class Batch:
    def __init__(
        self, build: Build, seeds: Sequence[int], private: bool, tracked: Sequence[str]
    ) -> None:
        self.simulators = [Simulator(build, seed % 2**32, private) for seed in seeds]
        self._tracked = tracked

    def reset(self) -> list[Any]:
        return [simulator.reset() for simulator in self.simulators]

    def send(self, rows: Sequence[int], actions: np.ndarray) -> None:
        self._sent = rows, actions

    def receive(self) -> list[Step]:
        rows, actions = self._sent
        # A Box of shape () takes arrays, where a Discrete takes numbers.
        is_discrete = isinstance(self.simulators[0].env.action_space, spaces.Discrete)
        pairs = zip(rows, actions if is_discrete else map(np.asarray, actions), strict=True)
        return [self.simulators[row].step(action, self._tracked) for row, action in pairs]

    def close(self) -> None:
        for simulator in self.simulators:
            simulator.env.close()


def stacked(space: Any, seen: Sequence[Any]) -> Any:
    """Observations as one of the same structure, whose arrays have a row for each."""
    if isinstance(space, spaces.Dict):
        return {key: stacked(part, [obs[key] for obs in seen]) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(stacked, space, zip(*seen, strict=True)))
    return np.array(seen)


def _copied(space: Any, obs: Any) -> Any:
    if type(obs) is np.ndarray and space.shape is not None:
        return obs.copy()
    if isinstance(space, spaces.Dict):
        return {key: _copied(part, obs[key]) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_copied(part, item) for part, item in zip(space, obs, strict=True))
    return np.array(obs)


def _number(key: str, value: Any) -> float:
    if value is None:
        return 0.0
    with contextlib.suppress(TypeError, ValueError):
        if isinstance(number := np.asarray(value).item(), int | float):
            return float(number)
    raise InputError(
        f"the task's info[{key!r}] holds a {type(value).__name__} that is not one number or flag; "
        "track another key"
    )


def _swap(generators: Any) -> tuple[Any, Any]:
    before = np.random.mtrand.get_bit_generator(), random.getstate()
    np.random.mtrand.set_bit_generator(generators[0])
    random.setstate(generators[1])
    return before
