"""A block's JAX environments, `[runs, envs]`, which the task steps as one flat batch."""

from typing import Any, NamedTuple

import jax
from jax import Array

from ecjax.compiling import strongly_typed
from ecjax.envs import JaxEnv, TimeStep
from ecjax.training import seeding
from ecjax.training.hparams import HParams


class World(NamedTuple):
    env: Any
    obs: Array


def start_envs(env: JaxEnv, keys: Array, count: int, hparams: HParams) -> World:
    """`count` environments for each run's key."""
    split = jax.vmap(lambda key: jax.random.split(key, count))(seeding.standard(keys))
    with jax.default_matmul_precision("highest"):
        state, obs = env.with_hparams(hparams, count).reset(split.reshape(-1))
        state = env.essentials(state)
    return World(strongly_typed(state), obs.reshape(len(keys), count, *obs.shape[1:]))


def step_envs(
    env: JaxEnv,
    world: World,
    actions: Array,
    keys: Array,
    hparams: HParams,
    restart: bool,
    ahead: Any = None,
) -> tuple[World, TimeStep]:
    flat_actions = actions.reshape(keys.size, *actions.shape[2:])
    keys = keys if env.takes_any_key else seeding.standard(keys)
    step = env.with_hparams(hparams, keys.shape[1]).step
    with jax.default_matmul_precision("highest"):
        state, outcome = step(world.env, flat_actions, keys.ravel(), restart, ahead)
    outcome = jax.tree.map(lambda x: x.reshape(*keys.shape, *x.shape[1:]), outcome)
    return World(env.essentials(state), outcome.obs), outcome
