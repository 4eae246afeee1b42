"""rejax's double DQN or TD3, vmapped over seeds, with its own training iteration and no testing."""

from typing import Any

import jax
import jax.numpy as jnp
import rejax
import timing

settings, runs = timing.workload()
assert settings["hidden"] == [64, 64], "rejax fixes its layers"
num_envs, relu = settings["num_envs"], {"activation": "relu"}
common = {
    "num_envs": num_envs,
    "num_epochs": num_envs // settings["update_every"],
    "batch_size": settings["batch_size"],
    "buffer_size": settings["replay_size"],
    "fill_buffer": settings["learning_starts"],
    "learning_rate": 1e-3,
    "total_timesteps": settings["steps"],
}
if settings.get("agent") == "td3":
    algorithm = rejax.TD3.create(
        env=settings["env"],
        env_params={"backend": settings["backend"]},
        actor_kwargs=dict(relu),
        critic_kwargs=dict(relu),
        exploration_noise=0.2,
        **common,
    )
    iterations, steps_per_iteration = 20, num_envs * algorithm.policy_delay
else:
    algorithm = rejax.DQN.create(
        env=settings["env"].removeprefix("gymnax/"),
        agent_kwargs=relu,
        target_update_freq=settings["target_every"],
        polyak=0.0,
        **common,
    )
    iterations, steps_per_iteration = 500, num_envs


def iterate(state: Any) -> Any:
    return jax.lax.fori_loop(0, iterations, lambda _, s: algorithm.train_iteration(s), state)


def advance(states: Any) -> Any:
    # The step count stays shared, as in `vmap(train)`. Batched, it would make each `cond` dearer.
    return jax.vmap(iterate, (axes,), axes)(states)


first = jax.jit(jax.vmap(algorithm.init_state))(jax.random.split(jax.random.PRNGKey(0), runs))
first = jax.tree.map(jnp.copy, first.replace(global_step=jnp.int32(0)))
axes = jax.tree.map(lambda _: 0, first).replace(global_step=None)
first = jax.tree.map(lambda x: x.astype(x.dtype), first)
timing.report_jitted(advance, first, runs * iterations * steps_per_iteration)
