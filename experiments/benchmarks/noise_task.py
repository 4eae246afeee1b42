"""A task that fills replay as fast as it can, with observations that do not compress."""

from typing import Any

import jax
import jax.numpy as jnp
from gymnax.environments import environment, spaces

WIDTH = 1000


class Noise(environment.Environment):
    def reset_env(self, key: jax.Array, params: Any) -> Any:
        return jax.random.uniform(key, (WIDTH,)), environment.EnvState(time=0)

    def step_env(self, key: jax.Array, state: Any, action: jax.Array, params: Any) -> Any:
        return *self.reset_env(key, params), jnp.float32(0), False, {}

    def action_space(self, params: Any) -> Any:
        return spaces.Discrete(2)

    def observation_space(self, params: Any) -> Any:
        return spaces.Box(0, 1, (WIDTH,))
