"""A task whose values are known, for every criterion."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ecjax.envs import JaxEnv, Spec, TimeStep

GAMMA, ALPHA, SIGMA, TIME_LIMIT = 0.5, 0.4, 0.5, 2
ENDLESS, FINAL, NOISY, AIM = ROOMS = range(4)
TARGET = 0.5

# In NOISY, the last of two actions pays 1, and is executed with probability 0.8 when chosen.
DISCRETE_VALUES = {"baseline": (1.0, 2.0), "expected": (0.8, 1.8), "surrogate": (1.0, 1.6)}
# There an action a pays −a², so the clipped noise costs 0.23 a step. These are the values of 0.
CONTINUOUS_VALUES = {"baseline": (0.0,), "expected": (-0.23,), "surrogate": (-0.46,)}


class Rooms(JaxEnv):
    """Each episode is spent in one room, drawn at random.

    ENDLESS pays 1 until the time limit. FINAL pays 1 and terminates. NOISY pays for the action
    until the time limit. AIM terminates, and pays most for the first action or for `TARGET`.
    """

    def __init__(self, is_discrete: bool, is_numbered: bool) -> None:
        spec = Spec("vector", TIME_LIMIT, (len(ROOMS),), "float32", num_states=None, num_actions=2)
        if is_numbered:
            spec = replace(spec, obs_shape=(), num_states=len(ROOMS))
            spec = replace(spec, obs_dtype="int32", task_obs_dtype="int32")
        if not is_discrete:
            spec = replace(spec, num_actions=None, action_shape=(1,))
            spec = replace(spec, action_low=(-1.0,), action_high=(1.0,))
        self.spec = spec
        self.details = {"library": "ecjax"}

    @property
    def observations(self) -> np.ndarray:
        """One for each room."""
        if self.spec.num_states:
            return np.array(ROOMS, np.int32)
        return np.eye(len(ROOMS), dtype=np.float32)

    def reset(self, keys: Array) -> tuple[Any, Array]:
        room = jax.vmap(lambda key: jax.random.randint(key, (), 0, len(ROOMS), jnp.int32))(keys)
        return (room, jnp.zeros_like(room)), jnp.asarray(self.observations)[room]

    def step(
        self, state: Any, actions: Array, keys: Array, restart: bool = True, ahead: Any = None
    ) -> tuple[Any, TimeStep]:
        room, time = state
        if self.spec.num_actions:
            noisy, aim = actions, 1 - actions
        else:
            noisy, aim = -(actions[:, 0] ** 2), -((actions[:, 0] - TARGET) ** 2)
        reward = jnp.select([room == NOISY, room == AIM], [noisy, aim], 1).astype(jnp.float32)
        terminated = (room == FINAL) | (room == AIM)
        ended = terminated | (time + 1 == TIME_LIMIT)
        (fresh, _), _ = self.reset(keys)
        state = jnp.where(ended, fresh, room), jnp.where(ended, 0, time + 1)
        seen = jnp.asarray(self.observations)
        return state, TimeStep(seen[state[0]], seen[room], reward, terminated, ended, reward)
