"""Where environments come from: a registered id, a class or function, or an instance."""

import abc
import contextlib
import copy
import dataclasses
import importlib.util
import inspect
from collections.abc import Mapping
from typing import Any

import gymnasium
from gymnasium.envs import registration
from gymnasium.wrappers import TimeLimit

from ecjax.errors import InputError, describe
from ecjax.simulators.batch import Simulator
from ecjax.simulators.copies import Snapshot


class Source(abc.ABC):
    name: str
    entry: Any = None
    """What is called with the task's parameters, if it can take any."""
    preset: Mapping[str, Any] = {}
    """The keywords that `entry` gets anyway."""

    @abc.abstractmethod
    def build(
        self, keywords: Mapping[str, Any], time_limit: int | None, render: bool, seed: int
    ) -> Any:
        """A new environment. It has a TimeLimit wrapper if a limit is known."""

    @abc.abstractmethod
    def users_code(self) -> list[Any]:
        """What defines the task, whatever its parameters and time limit."""

    def plain(self, seed: int = 0) -> Any:
        return self.build({}, None, False, seed)

    def _kinds(self) -> list[type]:
        """The classes of its layers, other than Gymnasium's."""
        # It may need parameters.
        with contextlib.suppress(Exception), contextlib.closing(self.plain()) as env:
            return [type(layer) for layer in layers(env) if not is_gymnasiums(type(layer))]
        return []


class Registered(Source):
    def __init__(self, env_id: str) -> None:
        self.name, self._id = f"gymnasium/{env_id}", env_id
        try:
            # Unlike `gymnasium.spec`, this reads ids as `gymnasium.make` does.
            self._spec = resolved(registration._find_spec(env_id))
        except (gymnasium.error.Error, ImportError) as error:
            raise self._refusal(error) from None
        self.entry, self.preset = self._spec.entry_point, self._spec.kwargs

    def build(
        self, keywords: Mapping[str, Any], time_limit: int | None, render: bool, seed: int
    ) -> Any:
        keywords = {**self.preset, **keywords} | ({"render_mode": "rgb_array"} if render else {})
        try:
            return gymnasium.make(dataclasses.replace(self._spec, kwargs=keywords), time_limit)
        except (gymnasium.error.Error, ImportError) as error:
            raise self._refusal(error) from None

    def users_code(self) -> list[Any]:
        """Nothing for one of Gymnasium's own tasks, as it comes."""
        added = self._spec.additional_wrappers
        with contextlib.suppress(Exception), contextlib.closing(self.plain()) as env:
            added = env.spec.additional_wrappers
        kinds, wrappers = self._kinds(), [(each.entry_point, each.kwargs) for each in added]
        if is_gymnasiums(self.entry) and not (kinds or wrappers or self.preset):
            return []
        return [self.entry, *kinds, wrappers, self.preset]

    def _refusal(self, error: Exception) -> InputError:
        if self._id.startswith("ALE/") and importlib.util.find_spec("ale_py"):
            return InputError(
                f"{self._id} is unknown until ale_py is imported; write "
                f"gymnasium/ale_py:{self._id}, or envpool/{self._id.removeprefix('ALE/')} for the "
                "paper's protocol"
            )
        return InputError(f"Gymnasium cannot make {self._id}: {error}")


class Factory(Source):
    """A class, or a function that makes an environment."""

    def __init__(self, name: str, entry: Any) -> None:
        self.name, self.entry, self.preset = name, entry, getattr(entry, "keywords", {})
        self._last: Any = None

    def build(
        self, keywords: Mapping[str, Any], time_limit: int | None, render: bool, seed: int
    ) -> Any:
        keywords = copy.deepcopy(dict(keywords))
        if render and "render_mode" in inspect.signature(self.entry).parameters:
            keywords["render_mode"] = "rgb_array"
        env = self.entry(**keywords)
        refuse_other_kinds(self.name, env)
        if env.unwrapped is self._last:
            raise InputError(
                f"{self.name} gives the same environment each time; make a new one in each call, "
                "or pass the environment itself"
            )
        self._last = env.unwrapped
        return _prepared(env, time_limit, render)

    def users_code(self) -> list[Any]:
        return [self.entry, *self._kinds()]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_last": None}


class Instance(Source):
    def __init__(self, name: str, env: Any) -> None:
        self.name = name
        refuse_other_kinds(name, env)
        try:
            self._snapshot = Snapshot(env)
            self._snapshot.copy(0)
        except Exception as error:
            raise InputError(
                f"{name} cannot be copied ({describe(error)}); pass a function that makes it"
            ) from error

    def build(
        self, keywords: Mapping[str, Any], time_limit: int | None, render: bool, seed: int
    ) -> Any:
        return _prepared(self._snapshot.copy(seed), time_limit, render)

    def users_code(self) -> list[Any]:
        """Its attributes count as they are at a seeded start, not where play has left them."""
        simulator = Simulator(self.plain, 0, private=True)
        with contextlib.closing(simulator.env):
            simulator.reset()
        return [simulator.env, *self._kinds()]


def resolved(spec: registration.EnvSpec) -> registration.EnvSpec:
    """With its entry point loaded, if that is given by name."""
    entry: Any = spec.entry_point
    entry = registration.load_env_creator(entry) if isinstance(entry, str) else entry
    return dataclasses.replace(spec, entry_point=entry)


def layers(env: Any) -> list[Any]:
    """The wrappers, from the outside in, and then the environment."""
    return [env, *layers(env.env)] if isinstance(env, gymnasium.Wrapper) else [env]


def time_limit_of(env: Any) -> int | None:
    return min((each._max_episode_steps for each in _time_limits(env)), default=None)


def refuse_other_kinds(name: str, env: Any) -> None:
    if isinstance(env, gymnasium.vector.VectorEnv):
        raise InputError(
            f"{name} is a vector environment; pass a single one, and ecjax makes the others"
        )
    if any(kind.__module__.partition(".")[0] == "gym" for kind in type(env).__mro__):
        raise InputError(
            f"{name} is written for the old gym package; port it to gymnasium.Env, or wrap it with "
            "shimmy"
        )
    if not isinstance(env, gymnasium.Env):
        raise InputError(
            f"{name} gives a {type(env).__name__}, not an environment; derive it from gymnasium.Env"
        )


def _time_limits(env: Any) -> list[TimeLimit]:
    return [layer for layer in layers(env) if isinstance(layer, TimeLimit)]


def _prepared(env: Any, time_limit: int | None, render: bool) -> Any:
    if render or env.unwrapped.render_mode == "human":
        env.unwrapped.render_mode = "rgb_array" if render else None
    if not (wrappers := _time_limits(env)):
        limit = time_limit or getattr(env.spec, "max_episode_steps", None)
        return TimeLimit(env, limit) if limit else env
    # Changed in place, so that the wrappers around it still see each episode end.
    for wrapper in wrappers if time_limit else ():
        wrapper._max_episode_steps = time_limit or 0
    return env


def is_gymnasiums(thing: Any) -> bool:
    return getattr(thing, "__module__", "").startswith("gymnasium.")
