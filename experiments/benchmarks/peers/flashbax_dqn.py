"""Double DQN as one would plainly write it: flax, optax and flashbax in a scan, under vmap."""

from typing import Any

import flashbax
import flax.linen as nn
import gymnax
import jax
import jax.numpy as jnp
import optax
import timing

ITERATIONS = 25

settings, runs = timing.workload()
num_envs = settings["num_envs"]
assert num_envs == settings["update_every"], "this loop updates once per vector step"
env, env_params = gymnax.make(settings["env"].removeprefix("gymnax/"))


class QNetwork(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for features, size, stride in settings["conv"]:
            x = nn.relu(nn.Conv(features, (size, size), stride, padding="VALID")(x))
        x = x.reshape(len(x), -1)
        for features in settings["hidden"]:
            x = nn.relu(nn.Dense(features)(x))
        return nn.Dense(env.num_actions)(x)


network, optimizer = QNetwork(), optax.adam(5e-4)
buffer = flashbax.make_item_buffer(
    settings["replay_size"], 1, settings["batch_size"], add_batches=True
)


def init(key: jax.Array) -> Any:
    obs, env_state = jax.vmap(env.reset, (0, None))(jax.random.split(key, num_envs), env_params)
    params = network.init(key, obs)
    row = (obs[0], jnp.int32(0), jnp.float32(0), jnp.bool_(False), obs[0])
    return key, params, params, optimizer.init(params), buffer.init(row), env_state, obs


def iterate(state: Any, index: jax.Array) -> tuple[Any, None]:
    key, params, target, opt_state, replay, env_state, obs = state
    key, coin_key, action_key, env_key, sample_key = jax.random.split(key, 5)
    random_action = jax.random.randint(action_key, (num_envs,), 0, env.num_actions)
    explores = jax.random.bernoulli(coin_key, 0.1, (num_envs,))
    action = jnp.where(explores, random_action, network.apply(params, obs).argmax(-1))
    new_obs, env_state, reward, terminated, _, info = jax.vmap(env.step, (0, 0, 0, None))(
        jax.random.split(env_key, num_envs), env_state, action, env_params
    )
    replay = buffer.add(replay, (obs, action, reward, terminated, info["final_observation"]))

    s, a, r, done, s_next = buffer.sample(replay, sample_key).experience
    rows = jnp.arange(len(a))
    best = network.apply(params, s_next).argmax(-1)
    goal = r + 0.99 * ~done * network.apply(target, s_next)[rows, best]
    grads = jax.grad(lambda p: jnp.mean((goal - network.apply(p, s)[rows, a]) ** 2))(params)
    updates, opt_state = optimizer.update(grads, opt_state)
    params = optax.apply_updates(params, updates)
    target = optax.periodic_update(params, target, index, settings["target_every"] // num_envs)
    return (key, params, target, opt_state, replay, env_state, new_obs), None


def advance(counted: Any) -> Any:
    done, states = counted
    indices = done + jnp.arange(ITERATIONS)
    return done + ITERATIONS, jax.vmap(lambda s: jax.lax.scan(iterate, s, indices)[0])(states)


first = jnp.int32(0), jax.jit(jax.vmap(init))(jax.random.split(jax.random.key(0), runs))
first = jax.tree.map(jnp.copy, first)
timing.report_jitted(advance, first, runs * ITERATIONS * num_envs)
