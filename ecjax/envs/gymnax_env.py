"""gymnax tasks, and any object with their interface."""

import copy
import dataclasses
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ecjax.envs.base import TRIAL_STEPS, JaxEnv, TimeStep, rendering
from ecjax.envs.spaces import make_spec, narrowed
from ecjax.errors import InputError, trying


def names() -> list[str]:
    import gymnax

    return sorted(gymnax.registered_envs)


def make(name: str, time_limit: int | None = None, **_: Any) -> "GymnaxEnv":
    import gymnax

    task, params = gymnax.make(name)
    env = GymnaxEnv(f"gymnax/{name}", task, params, time_limit, "last")
    env.details = {"library": "gymnax", "version": version("gymnax")}
    env.takes_any_key = True
    if name.endswith("-MinAtar"):
        # The cells are 0 or 1, so replay needs only a quarter of the memory.
        env.spec = dataclasses.replace(env.spec, obs_dtype="bool")
    return env


class GymnaxEnv(JaxEnv):
    def __init__(
        self, name: str, env: Any, params: Any, time_limit: int | None, channels: str | None = None
    ) -> None:
        if not hasattr(params, "max_steps_in_episode"):
            raise InputError(
                f"the parameters of {name} have no max_steps_in_episode; derive them from "
                "gymnax's EnvParams"
            )
        if time_limit is not None:
            # Some tasks count their time in floats, so the limit keeps its type.
            params = params.replace(
                max_steps_in_episode=0 * params.max_steps_in_episode + time_limit
            )
        self._name, self._env, self._params = name, env, params
        spaces = env.observation_space(params), env.action_space(params)
        self.spec = make_spec(name, *spaces, params.max_steps_in_episode, channels=channels)
        self.details = {"library": "gymnax-style"}
        self.can_render = self.spec.family == "image" or hasattr(env, "render")

        def first_step(key: Array) -> Any:
            obs, state = env.reset(key, params)
            return obs, env.step(key, state, spaces[1].sample(key), params)

        obs, result = jax.eval_shape(lambda: first_step(jax.random.key(0)))
        if len(result) != 6 or "final_observation" not in result[-1]:
            raise InputError(
                f"{name} hides its true final observation; make step return (obs, state, reward, "
                'terminated, truncated, info) with info["final_observation"], as gymnax 1.x does'
            )
        for shape in (each.shape for each in (obs, result[0], result[-1]["final_observation"])):
            self.spec.check_obs(name, np.empty((0, *shape)))
        self.spec = dataclasses.replace(self.spec, task_obs_dtype=narrowed(obs.dtype))

    def try_out(self) -> None:
        if not self.users_code:
            return
        from gymnax.environments.environment import Environment

        # The same task, with its observations left as they come.
        raw = copy.copy(self)
        raw.spec = dataclasses.replace(self.spec, obs_dtype="float32", first_state=0)
        with trying(self._name):
            trial = jax.jit(lambda: raw.play_randomly(TRIAL_STEPS)).trace()
            # gymnax's own `step` gets the final observation right, and tracing has found the rest.
            is_plain = getattr(type(self._env), "step", None) is Environment.step
            if is_plain and raw.spec == self.spec:
                return
            first, steps = jax.device_get(trial.lower().compile()())
        self.spec.check_obs(self._name, np.concatenate([first, *steps.obs, *steps.final_obs]))
        going_on = ~steps.ended
        if not np.allclose(steps.obs[going_on], steps.final_obs[going_on], equal_nan=True):
            raise InputError(
                f'{self._name} gives an info["final_observation"] that differs from its '
                "observation within an episode; make its wrapper change both alike"
            )

    def reset(self, keys: Array) -> tuple[Any, Array]:
        obs, state = jax.vmap(lambda key: self._env.reset(key, self._params))(keys)
        return state, self.spec.agent_obs(obs)

    def step(
        self, state: Any, actions: Array, keys: Array, restart: bool = True, ahead: Any = None
    ) -> tuple[Any, TimeStep]:
        obs, state, reward, terminated, truncated, info = jax.vmap(
            lambda *inputs: self._env.step(*inputs, self._params)
        )(keys, state, actions)
        reward = reward.reshape(len(keys)).astype(jnp.float32)
        terminated, truncated = (x.reshape(len(keys)).astype(bool) for x in (terminated, truncated))
        return state, TimeStep(
            obs=self.spec.agent_obs(obs),
            final_obs=self.spec.agent_obs(info["final_observation"]),
            reward=reward,
            terminated=terminated,
            ended=terminated | truncated,
            score=reward,
        )

    def pictures(self, episode: Sequence[tuple[Any, Any]]) -> Iterator[np.ndarray]:
        from matplotlib import colormaps, pyplot

        for state, seen in episode:
            obs = np.asarray(self.spec.channels_last(seen))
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
