"""gymnax tasks, and any object with their interface."""

import dataclasses
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ecjax.envs import keys as user_keys
from ecjax.envs.base import TimeStep, rendering
from ecjax.envs.spaces import Spec, make_spec
from ecjax.envs.vmapped import VmappedEnv
from ecjax.errors import InputError


def names() -> list[str]:
    import gymnax

    return sorted(gymnax.registered_envs)


def make(
    name: str, time_limit: int | None = None, track: tuple[str, ...] = (), **_: Any
) -> "GymnaxEnv":
    import gymnax

    task, params = gymnax.make(name)
    env = GymnaxEnv(f"gymnax/{name}", task, params, time_limit, "last", track)
    env.details = {"library": "gymnax", "version": version("gymnax")}
    env.takes_any_key = True
    return env


class GymnaxEnv(VmappedEnv):
    def __init__(
        self,
        name: str,
        env: Any,
        params: Any,
        time_limit: int | None = None,
        channels: str | None = None,
        track: tuple[str, ...] = (),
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
        self._env, self._channels = env, channels
        super().__init__(name, params, track)
        self.details = {"library": "gymnax-style"}
        self._shows_pictures = self.spec.family == "image" and not self.spec.obs_parts
        self.can_render = self._shows_pictures or hasattr(env, "render")

    def reset(self, keys: Array) -> tuple[Any, Array]:
        obs, state = self._over_envs(lambda params, key: self._env.reset(key, params), keys)
        return state, self.spec.agent_obs(obs)

    def step(
        self, state: Any, actions: Array, keys: Array, restart: bool = True, ahead: Any = None
    ) -> tuple[Any, TimeStep]:
        def one(params: Any, *inputs: Any) -> Any:
            *result, info = self._env.step(*inputs, params)
            return *result, info["final_observation"], user_keys.picked(info, self.tracked)

        obs, state, reward, terminated, truncated, final_obs, info = self._over_envs(
            one, keys, state, actions
        )
        reward = reward.reshape(len(keys)).astype(jnp.float32)
        terminated, truncated = (x.reshape(len(keys)).astype(bool) for x in (terminated, truncated))
        return state, TimeStep(
            obs=self.spec.agent_obs(obs),
            final_obs=self.spec.agent_obs(final_obs),
            reward=reward,
            terminated=terminated,
            ended=terminated | truncated,
            score=reward,
            info=info,
        )

    def _declared_spec(self) -> Spec:
        env, params = self._env, self._params
        spaces = env.observation_space(params), env.action_space(params)
        spec = make_spec(self._name, *spaces, params.max_steps_in_episode, channels=self._channels)
        # MinAtar's cells are 0 or 1, so replay needs only a quarter of the memory.
        is_minatar = self._name.startswith("gymnax/") and self._name.endswith("-MinAtar")
        return dataclasses.replace(spec, obs_dtype="bool") if is_minatar else spec

    def _first_step(self, params: Any, key: Array, action: Array) -> tuple[list[Any], Any]:
        obs, state = self._env.reset(key, params)
        result = self._env.step(key, state, action, params)
        if len(result) != 6 or "final_observation" not in result[-1]:
            raise InputError(
                f"{self._name} hides its true final observation; make step return (obs, state, "
                'reward, terminated, truncated, info) with info["final_observation"], as gymnax '
                "1.x does, or write it as an ecjax.envs.JaxTask"
            )
        info = dict(result[-1])
        return [obs, result[0], info.pop("final_observation")], info

    def _try_out(self) -> None:
        from gymnax.environments.environment import Environment

        trial = self._raw_trial()
        # gymnax's own `step` gets the final observation right, and tracing has found the rest.
        is_plain = getattr(type(self._env), "step", None) is Environment.step
        if is_plain and self.spec.obs_dtype == "float32" and not self.spec.obs_parts:
            return
        steps = self._check_trial(trial)
        within = (self.spec.agent_obs(obs)[~steps.ended] for obs in (steps.obs, steps.final_obs))
        if not np.allclose(next(within), next(within), equal_nan=True):
            raise InputError(
                f'{self._name} gives an info["final_observation"] that differs from its '
                "observation within an episode; make its wrapper change both alike"
            )

    def _completed(self, values: dict[str, Any]) -> dict[str, Any]:
        if "max_steps_in_episode" in values:
            raise InputError("env_params.max_steps_in_episode is ecjax's time_limit; set that")
        is_cart_pole = type(self._params).__module__.endswith("classic_control.cartpole")
        if not is_cart_pole or not values.keys() & {"masscart", "masspole", "length"}:
            return values
        # gymnax keeps these apart, and would simulate a pole that cannot exist.
        new = self._params.replace(**values)
        total, moment = new.masscart + new.masspole, new.masspole * new.length
        return {"total_mass": total, "polemass_length": moment} | values

    def pictures(self, episode: Sequence[tuple[Any, Any]]) -> Iterator[np.ndarray]:
        from matplotlib import colormaps, pyplot

        for state, seen in episode:
            obs = np.asarray(self.spec.channels_last(seen))
            if not self._shows_pictures:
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
