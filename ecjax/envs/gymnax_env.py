"""gymnax tasks, and any object with their interface."""

import dataclasses
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ecjax.envs.base import JaxEnv, TimeStep, make_spec, rendering
from ecjax.errors import InputError


def names() -> list[str]:
    import gymnax

    return sorted(gymnax.registered_envs)


def make(name: str, time_limit: int | None = None, **_: Any) -> "GymnaxEnv":
    import gymnax

    task, params = gymnax.make(name)
    env = GymnaxEnv(f"gymnax/{name}", task, params, time_limit)
    env.details = {"library": "gymnax", "version": version("gymnax")}
    env.takes_any_key = True
    if name.endswith("-MinAtar"):
        # The cells are 0 or 1, so replay needs only a quarter of the memory.
        env.spec = dataclasses.replace(env.spec, obs_dtype="bool")
    return env


class GymnaxEnv(JaxEnv):
    def __init__(self, name: str, env: Any, params: Any, time_limit: int | None) -> None:
        if time_limit is not None:
            # Some tasks count their time in floats, so the limit keeps its type.
            params = params.replace(
                max_steps_in_episode=0 * params.max_steps_in_episode + time_limit
            )
        self._env, self._params = env, params
        spaces = env.observation_space(params), env.action_space(params)
        self.spec = make_spec(name, *spaces, params.max_steps_in_episode)
        self.details = {"library": "gymnax-style"}
        self.can_render = self.spec.family == "image" or hasattr(env, "render")
        self.is_users_code = not type(env).__module__.startswith("gymnax.")

        def first_step(key: Array) -> Any:
            obs, state = env.reset(key, params)
            return obs, env.step(key, state, spaces[1].sample(key), params)

        obs, result = jax.eval_shape(lambda: first_step(jax.random.key(0)))
        if len(result) != 6 or "final_observation" not in result[-1]:
            raise InputError(
                f"{name} hides its true final observation; make step return (obs, state, reward, "
                'terminated, truncated, info) with info["final_observation"], as gymnax 1.x does'
            )
        if obs.shape != self.spec.obs_shape:
            raise InputError(
                f"{name} gives observations of shape {obs.shape} but declares "
                f"{self.spec.obs_shape}; correct its observation_space"
            )

    def reset(self, keys: Array) -> tuple[Any, Array]:
        obs, state = jax.vmap(lambda key: self._env.reset(key, self._params))(keys)
        return state, obs.astype(self.spec.obs_dtype)

    def step(
        self, state: Any, actions: Array, keys: Array, restart: bool = True, ahead: Any = None
    ) -> tuple[Any, TimeStep]:
        obs, state, reward, terminated, truncated, info = jax.vmap(
            lambda *inputs: self._env.step(*inputs, self._params)
        )(keys, state, actions)
        reward = reward.reshape(len(keys)).astype(jnp.float32)
        terminated = terminated.astype(bool)
        return state, TimeStep(
            obs=obs.astype(self.spec.obs_dtype),
            final_obs=info["final_observation"].astype(self.spec.obs_dtype),
            reward=reward,
            terminated=terminated,
            ended=terminated | truncated.astype(bool),
            score=reward,
        )

    def pictures(self, episode: Sequence[tuple[Any, Any]]) -> Iterator[np.ndarray]:
        from matplotlib import colormaps, pyplot

        for state, obs in episode:
            if self.spec.family != "image":
                with rendering():
                    figure, _ = self._env.render(jax.tree.map(jnp.asarray, state), self._params)
                figure.canvas.draw()
                yield np.array(figure.canvas.buffer_rgba())[..., :3]
                pyplot.close(figure)
            elif obs.dtype == np.uint8 and obs.shape[-1] == 3:
                yield obs
            else:
                # Each channel is one kind of object, as in MinAtar.
                colours = colormaps["tab10"](obs.argmax(axis=-1) % 10, bytes=True)[..., :3]
                yield colours * obs.any(axis=-1, keepdims=True)
