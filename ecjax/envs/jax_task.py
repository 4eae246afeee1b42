"""ecjax's own contract for tasks in JAX, and the adapter that runs them."""

import abc
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ecjax import platforms
from ecjax.envs import keys as user_keys
from ecjax.envs.base import TimeStep, rendering
from ecjax.envs.spaces import Spec, make_spec
from ecjax.envs.vmapped import VmappedEnv
from ecjax.errors import InputError


@dataclass(frozen=True)
class Box:
    """Arrays within bounds. Only those of actions have to be finite."""

    low: Any
    high: Any
    shape: tuple[int, ...]
    dtype: Any = np.float32


@dataclass(frozen=True)
class Discrete:
    """The whole numbers from 0 to n − 1."""

    n: int


class JaxTask(abc.ABC):
    """One environment, as pure functions. ecjax batches it, restarts it and keeps its time.

    The fields of a subclass that is a dataclass are its `env_params`. Spaces are `Box`, `Discrete`,
    dicts of them, or those of Gymnasium or gymnax. An optional `render(state)` gives RGB bytes.
    """

    observation_space: Any
    action_space: Any
    time_limit: int

    @abc.abstractmethod
    def reset(self, key: Array) -> tuple[Any, Any]:
        """The first state, a pytree of arrays, and its observation."""

    @abc.abstractmethod
    def step(
        self, state: Any, action: Array, key: Array
    ) -> tuple[Any, Any, Any, Any, Mapping[str, Any]]:
        """The next state, its observation, the reward, whether it is terminal, and `info`."""


class TaskEnv(VmappedEnv):
    def __init__(
        self,
        name: str,
        task: JaxTask,
        time_limit: int | None = None,
        channels: str | None = None,
        track: tuple[str, ...] = (),
    ) -> None:
        self._time_limit, self._channels = time_limit, channels
        super().__init__(name, task, track)
        self.details = {"library": "ecjax task"}
        self.can_render = hasattr(task, "render")

    def reset(self, keys: Array) -> tuple[Any, Array]:
        state, obs = self._over_envs(_start, keys)
        return (state, jnp.zeros(len(keys), jnp.int32)), self.spec.agent_obs(obs)

    def step(
        self, state: Any, actions: Array, keys: Array, restart: bool = True, ahead: Any = None
    ) -> tuple[Any, TimeStep]:
        def one(task: JaxTask, before: Any, action: Array, key: Array) -> Any:
            after, obs, reward, terminated, info = task.step(before, action, key)
            after = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), after, before)
            numbers = jnp.asarray(reward, jnp.float32), jnp.asarray(terminated, bool)
            return (
                after,
                obs,
                *(x.reshape(()) for x in numbers),
                user_keys.picked(info, self.tracked),
            )

        for_steps, for_starts = jax.vmap(jax.random.split, out_axes=1)(keys)
        reached, seen, reward, terminated, info = self._over_envs(one, state[0], actions, for_steps)
        final_obs, time = self.spec.agent_obs(seen), state[1] + 1
        ended = terminated | (time >= self.spec.time_limit)
        after = (reached, time), final_obs

        def restarted(after: Any) -> Any:
            def where_ended(new: Array, old: Array) -> Array:
                return jnp.where(ended.reshape(-1, *[1] * (old.ndim - 1)), new, old)

            return jax.tree.map(where_ended, self.reset(for_starts), after)

        if restart and platforms.accelerated.value:
            after = restarted(after)
        elif restart:
            # A start may cost far more than a step, and a CPU can branch for free.
            after = jax.lax.cond(ended.any(), restarted, lambda same: same, after)
        return after[0], TimeStep(
            after[1], final_obs, reward, terminated, ended, reward, None, info
        )

    def pictures(self, episode: Sequence[tuple[Any, Any]]) -> Iterator[np.ndarray]:
        for (state, _), _ in episode:
            with rendering():
                picture = np.asarray(self._params.render(state), np.uint8)
            yield picture

    def _declared_spec(self) -> Spec:
        task = self._params
        limit = self._time_limit or getattr(task, "time_limit", None)
        if not limit:
            raise InputError(f"{self._name} has no time_limit; give it one, or set time_limit")
        spaces = task.observation_space, task.action_space
        return make_spec(self._name, *spaces, limit, channels=self._channels)

    def _first_step(self, params: Any, key: Array, action: Array) -> tuple[list[Any], Any]:
        state, obs = _start(params, key)
        result = params.step(state, action, key)
        if len(result) != 5 or not isinstance(result[4], Mapping):
            raise InputError(
                f"the step of {self._name} must give (state, obs, reward, terminated, info), "
                "with a dict as info"
            )
        for (path, old), new in zip(
            jax.tree.leaves_with_path(state), jax.tree.leaves(result[0]), strict=True
        ):
            if _is_float(new) and not _is_float(old):
                raise InputError(
                    f"{self._name} starts state{jax.tree_util.keystr(path)} as {old.dtype}, but "
                    "its step makes it a float; start it as a float, such as 0.0"
                )
        return [obs, jax.tree.map(jnp.asarray, result[1])], result[4]


def _is_float(value: Any) -> bool:
    return jnp.issubdtype(jnp.asarray(value).dtype, jnp.floating)


def _start(task: JaxTask, key: Array) -> tuple[Any, Any]:
    return jax.tree.map(jnp.asarray, tuple(task.reset(key)))
