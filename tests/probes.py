"""Tiny environments whose values are known."""

import jax
import jax.numpy as jnp
from brax.envs import base as brax
from flax import struct
from gymnax.environments import environment, spaces


@struct.dataclass
class State(environment.EnvState):
    pass


class Probe(environment.Environment):
    """The observation is constant unless a subclass says otherwise."""

    limit = 5

    def __init__(self, actions):
        self.actions = actions

    @property
    def default_params(self):
        return environment.EnvParams(max_steps_in_episode=self.limit)

    def reset_env(self, key, params):
        return self.seen(jnp.int32(0)), State(time=jnp.int32(0))

    def step_env(self, key, state, action, params):
        reward, terminated = self.outcome(key, state.time, action)
        time = state.time + 1
        return self.seen(time), State(time=time), jnp.float32(reward), jnp.bool_(terminated), {}

    def seen(self, time):
        return jnp.ones(1)

    def action_space(self, params):
        return self.actions

    def observation_space(self, params):
        return spaces.Box(0, 1, (1,))


class Endless(Probe):
    """Pays 1 at every step and ends only by its time limit."""

    def outcome(self, key, time, action):
        return 1, False


class OneStep(Probe):
    """Pays 1 and terminates, at the very step that it also times out."""

    limit = 1

    def outcome(self, key, time, action):
        return 1, True


class Numbered:
    def seen(self, time):
        return jnp.int32(0)

    def observation_space(self, params):
        return spaces.Discrete(1)


class NumberedEndless(Numbered, Endless):
    pass


class Sharp(Probe):
    """The best action, 0.5, lies next to a steep drop."""

    def outcome(self, key, time, action):
        return jnp.minimum(action[0], 2.5 - 4 * action[0]), True


class Echo(Probe):
    """Pays the action that it receives."""

    def outcome(self, key, time, action):
        return action[0], True


class Squared(Probe):
    """Pays the square of the action that it receives."""

    def outcome(self, key, time, action):
        return action[0] ** 2, True


class Uneven(Probe):
    """Pays 1 per step. Half of the episodes end at once, and the rest last 20 steps."""

    limit = 20

    def outcome(self, key, time, action):
        return 1, (time == 0) & jax.random.bernoulli(key)


class Poisoned(Probe):
    """Pays NaN at its 30th step, but only for action 1."""

    limit = 1000

    def outcome(self, key, time, action):
        return jnp.where((time == 29) & (action == 1), jnp.nan, 1.0), False


class Drift(brax.Env):
    """A Brax-style task. It breaks down after an action above 0.9, and does not notice."""

    observation_size, action_size, backend = 1, 1, "none"

    def reset(self, rng):
        return brax.State(None, jax.random.uniform(rng, (1,)), jnp.float32(0), jnp.float32(0))

    def step(self, state, action):
        obs = jnp.where(action > 0.9, jnp.nan, state.obs + 1)
        return state.replace(obs=obs, reward=obs[0] * 0 + 1)


def box(low=-1.0, high=1.0):
    return spaces.Box(low, high, (1,))


def two():
    return spaces.Discrete(2)
