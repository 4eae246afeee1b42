"""rejax's double DQN, vmapped over seeds, with its own training iteration and no testing."""

from typing import Any

import jax
import jax.numpy as jnp
import rejax
import timing

ITERATIONS = 500

settings, runs = timing.workload()
assert settings["num_envs"] == settings["update_every"], "rejax updates once per vector step"
assert settings["hidden"] == [64, 64], "rejax fixes its layers"
algorithm = rejax.DQN.create(
    env=settings["env"].removeprefix("gymnax/"),
    agent_kwargs={"activation": "relu"},
    num_envs=settings["num_envs"],
    batch_size=settings["batch_size"],
    buffer_size=settings["replay_size"],
    fill_buffer=settings["learning_starts"],
    target_update_freq=settings["target_every"],
    polyak=0.0,
    learning_rate=1e-3,
    total_timesteps=settings["steps"],
)


def iterate(state: Any) -> Any:
    return jax.lax.fori_loop(0, ITERATIONS, lambda _, s: algorithm.train_iteration(s), state)


def advance(states: Any) -> Any:
    # The step count stays shared, as in `vmap(train)`. Batched, it would make each `cond` dearer.
    return jax.vmap(iterate, (axes,), axes)(states)


first = jax.vmap(algorithm.init_state)(jax.random.split(jax.random.PRNGKey(0), runs))
first = jax.tree.map(jnp.copy, first.replace(global_step=jnp.int32(0)))
axes = jax.tree.map(lambda _: 0, first).replace(global_step=None)
first = jax.tree.map(lambda x, like: x.astype(like.dtype), first, jax.eval_shape(advance, first))
timing.report(advance, first, runs * ITERATIONS * settings["num_envs"], warm_calls=1)
