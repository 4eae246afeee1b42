"""DDQN's sampling and updates on stored Atari frames, with no emulator: ecjax's, or a plain one."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import timing

UPDATES, STORED, ACTIONS = 4, 64, 4
CONVOLUTIONS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))

settings, runs = timing.workload()
size, optimizer = settings["batch_size"], optax.adam(1e-4)
frames = np.random.default_rng(0).integers(256, size=(STORED + 4, 84, 84), dtype=np.uint8)
stacks = np.stack([frames[at : at + STORED + 1] for at in range(4)], axis=1)
actions, rewards = np.arange(STORED, dtype=np.int32) % ACTIONS, np.ones(STORED, np.float32)


def pixels(obs: jax.Array) -> jax.Array:
    return jnp.moveaxis(obs, 1, -1) / 255


def with_ecjax() -> tuple[Any, Any, Any]:
    from ecjax import agents, exploration, networks, replay

    network = networks.QNetwork(ACTIONS, tuple(settings["hidden"]), CONVOLUTIONS)
    agent = agents.ddqn(network, optimizer, criterion=agents.BASELINE, alpha=0.01)
    action = exploration.Action(actions, actions)
    rows = agents.Transition(stacks[:-1], action, rewards, rewards < 0, stacks[1:])
    buffer = replay.frame_replay(jax.tree.map(lambda x: x[0], rows), 2 * STORED, 1)

    def init(key: jax.Array) -> Any:
        return agent.init(key, pixels(stacks[:1])), buffer.add(buffer.init(), rows)

    def update(learner: Any, memory: Any, key: jax.Array) -> Any:
        batch = buffer.sample(memory, key, size)
        batch = batch._replace(obs=pixels(batch.obs), next_obs=pixels(batch.next_obs))
        return agent.update(learner, batch, key)[0]

    return init, update, agent.state_axes


class Network(nn.Module):
    @nn.compact
    def __call__(self, obs: jax.Array) -> jax.Array:
        x = pixels(obs)
        for features, side, stride in CONVOLUTIONS:
            x = nn.relu(nn.Conv(features, (side, side), stride, padding="VALID")(x))
        x = x.reshape(len(x), -1)
        for features in settings["hidden"]:
            x = nn.relu(nn.Dense(features)(x))
        return nn.Dense(ACTIONS)(x)


def plainly() -> tuple[Any, Any, Any]:
    q = Network().apply

    def init(key: jax.Array) -> Any:
        params = Network().init(key, stacks[:1])
        return (params, params, optimizer.init(params)), (stacks[:-1], actions, rewards, stacks[1:])

    def update(learner: Any, memory: Any, key: jax.Array) -> Any:
        params, target, opt_state = learner
        picked, rows = jax.random.randint(key, (size,), 0, STORED), jnp.arange(size)
        s, a, r, s_next = (column[picked] for column in memory)
        goal = r + 0.99 * q(target, s_next)[rows, q(params, s_next).argmax(-1)]
        grads = jax.grad(lambda p: jnp.mean((goal - q(p, s)[rows, a]) ** 2))(params)
        updates, opt_state = optimizer.update(grads, opt_state)
        params = optax.apply_updates(params, updates)
        return params, optax.periodic_update(params, target, opt_state[0].count, 250), opt_state

    return init, update, 0


init, update, learner_axes = plainly() if settings.get("plain") else with_ecjax()
axes = (0, learner_axes, 0)


def iterate(key: jax.Array, learner: Any, memory: Any) -> Any:
    keys = jax.random.split(key, UPDATES + 1)
    learner, _ = jax.lax.scan(lambda state, k: (update(state, memory, k), None), learner, keys[1:])
    return keys[0], learner, memory


keys = jax.random.split(jax.random.key(0), runs)
first = jax.jit(jax.vmap(lambda key: (key, *init(key)), out_axes=axes))(keys)
steps = runs * UPDATES * settings["update_every"]
timing.report_jitted(
    lambda s: jax.vmap(iterate, axes, axes)(*s), jax.tree.map(jnp.copy, first), steps
)
