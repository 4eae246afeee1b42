"""Craftax's symbolic tasks, as an example of an adapter for another JAX library.

From this folder: ecjax train --env craftax_task:Craftax --set env_params.name=Craftax-Symbolic-v1
"""

from dataclasses import dataclass
from typing import Any

from craftax.craftax_env import make_craftax_env_from_name
from jax import Array

from ecjax.envs import JaxTask


@dataclass
class Craftax(JaxTask):
    name: str = "Craftax-Classic-Symbolic-v1"

    def __post_init__(self) -> None:
        self.env = make_craftax_env_from_name(self.name, auto_reset=False)
        usual = self.env.default_params
        # Craftax would report its time limit as an ending like any other, so ecjax keeps the time.
        self.time_limit, self.params = usual.max_timesteps, usual.replace(max_timesteps=2**31 - 1)
        self.observation_space = self.env.observation_space(usual)
        self.action_space = self.env.action_space(usual)

    def reset(self, key: Array) -> tuple[Any, Array]:
        obs, state = self.env.reset(key, self.params)
        return state, obs

    def step(self, state: Any, action: Array, key: Array) -> tuple[Any, Array, Array, Array, Any]:
        obs, state, reward, done, info = self.env.step(key, state, action, self.params)
        return state, obs, reward, done, info
