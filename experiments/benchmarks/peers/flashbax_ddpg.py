"""DDPG as one would plainly write it: flax, optax, flashbax and Brax's wrappers, under vmap."""

from typing import Any

import flashbax
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import timing
from brax import envs
from brax.training.acme import running_statistics

settings, runs = timing.workload()
num_envs = settings["num_envs"]
steps_per_cycle = num_envs * settings["rollout"]
env = envs.create(
    settings["env"].removeprefix("brax/"), backend=settings["backend"], batch_size=num_envs
)
first_width, second_width = settings["hidden"]


def layer(x: jax.Array, width: int) -> jax.Array:
    return nn.relu(nn.LayerNorm()(nn.Dense(width)(x)))


class Actor(nn.Module):
    @nn.compact
    def __call__(self, obs: jax.Array) -> jax.Array:
        x = layer(layer(obs, first_width), second_width)
        return jnp.tanh(nn.Dense(env.action_size)(x))


class Critic(nn.Module):
    @nn.compact
    def __call__(self, obs: jax.Array, action: jax.Array) -> jax.Array:
        x = jnp.concatenate([layer(obs, first_width), action], axis=-1)
        return nn.Dense(1)(layer(x, second_width))[..., 0]


actor, critic = Actor(), Critic()
optimizer = optax.partition(
    {"actor": optax.adam(1e-4), "critic": optax.adam(1e-3)}, lambda p: {k: k for k in p}
)
buffer = flashbax.make_item_buffer(
    settings["replay_size"], 1, settings["batch_size"], add_batches=True
)


def init(key: jax.Array) -> Any:
    sim = env.reset(key)
    obs, action = sim.obs[0], jnp.zeros(env.action_size)
    params = {"actor": actor.init(key, obs), "critic": critic.init(key, obs, action)}
    replay = buffer.init((obs, action, sim.reward[0], sim.done[0], obs))
    learner = params, params, optimizer.init(params)
    return key, learner, replay, running_statistics.init_state(obs), sim


def iterate(state: Any) -> Any:
    key, learner, replay, moments, sim = state
    key, play_key, learn_key = jax.random.split(key, 3)

    def scaled(obs: jax.Array) -> jax.Array:
        return running_statistics.normalize(obs, moments, 5.0)

    def play(sim: Any, key: jax.Array) -> Any:
        chosen = actor.apply(learner[0]["actor"], scaled(sim.obs))
        noise = settings["sigma"] * jax.random.normal(key, chosen.shape)
        after = env.step(sim, jnp.clip(chosen + noise, -1, 1))
        return after, (sim.obs, chosen, after.reward, after.done, after.obs)

    def learn(learner: Any, key: jax.Array) -> Any:
        params, target, opt_state = learner
        s, a, r, done, s_next = buffer.sample(replay, key).experience
        s, s_next = scaled(s), scaled(s_next)
        value = critic.apply(target["critic"], s_next, actor.apply(target["actor"], s_next))

        def loss(p: Any) -> jax.Array:
            error = r + 0.99 * (1 - done) * value - critic.apply(p["critic"], s, a)
            penalty = sum(jnp.sum(w**2) for w in jax.tree.leaves(p["critic"]) if w.ndim > 1)
            gain = critic.apply(params["critic"], s, actor.apply(p["actor"], s))
            return jnp.mean(error**2) + 0.005 * penalty - jnp.mean(gain)

        updates, opt_state = optimizer.update(jax.grad(loss)(params), opt_state)
        new = optax.apply_updates(params, updates)
        return (new, optax.incremental_update(new, target, 0.01), opt_state), None

    sim, rows = jax.lax.scan(play, sim, jax.random.split(play_key, settings["rollout"]))
    rows = jax.tree.map(lambda x: x.reshape(steps_per_cycle, *x.shape[2:]), rows)
    replay, moments = buffer.add(replay, rows), running_statistics.update(moments, rows[0])
    updates = steps_per_cycle // settings["update_every"]
    learner, _ = jax.lax.scan(learn, learner, jax.random.split(learn_key, updates))
    return key, learner, replay, moments, sim


first = jax.jit(jax.vmap(init))(jax.random.split(jax.random.PRNGKey(0), runs))
first = jax.tree.map(lambda x: jnp.copy(x).astype(x.dtype), first)
timing.report_jitted(jax.vmap(iterate), first, runs * steps_per_cycle)
