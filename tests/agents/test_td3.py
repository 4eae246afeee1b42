"""TD3's update, against known numbers and against the algorithm written out plainly."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from ecjax import agents, networks
from ecjax.exploration import Action

ROWS = 20_000
ACTOR = SimpleNamespace(init=lambda *_: jnp.zeros(1), apply=lambda mean, obs: mean + 0 * obs)
# q = w₀ + w₁ a + w₂ a²
CRITIC = SimpleNamespace(
    init=lambda key, *_: jax.random.normal(key, (3,)),
    apply=lambda w, obs, a: w[0] + w[1] * a[:, 0] + w[2] * a[:, 0] ** 2,
)
ZEROS = jnp.zeros((ROWS, 1))
BATCH = agents.Transition(ZEROS, Action(ZEROS, ZEROS), ZEROS[:, 0], ZEROS[:, 0] > 0, ZEROS + 1)


def make(criterion, sigma=0.1, **options):
    # At this rate one step takes a critic's w₀ to the mean target.
    sgd = optax.sgd(0.5)
    agent = agents.td3(
        ACTOR, CRITIC, sgd, sgd, criterion=criterion, sigma=sigma, gamma=1.0, **options
    )
    return agent, agent.init(jax.random.key(0), ZEROS)


def mean_targets(agent, state, *target_critics):
    state = state._replace(target_critic=tuple(map(jnp.array, target_critics)))
    state, _ = jax.jit(agent.update)(state, BATCH, jax.random.key(1))
    return [float(weights[0]) for weights in state.critic]


@pytest.mark.parametrize(
    ("name", "variance"), [("baseline", 0.04), ("surrogate", 0.04), ("expected", 0.05)]
)
def test_smoothing_reaches_every_criterion_and_sigma_only_the_expected_one(name, variance):
    agent, state = make(agents.CRITERIA[name], lambda obs: 0.1 * obs, smoothing_clip=9.0)
    found = mean_targets(agent, state, [5.0, 0, 0], [0.0, 0, 1])
    assert found == pytest.approx([variance] * 2, rel=0.03)


def test_the_lower_critic_is_taken_at_each_draw():
    agent, state = make(agents.EXPECTED, smoothing=None)
    found = mean_targets(agent, state, [0.0, 1, 0], [0.0, -1, 0])
    assert found == pytest.approx([-0.1 * np.sqrt(2 / np.pi)] * 2, rel=0.01)


def test_the_actor_and_targets_move_at_every_second_update_by_the_first_critic():
    agent, state = make(agents.BASELINE, tau=0.25)
    assert not np.allclose(*state.critic)
    update = jax.jit(agent.update)
    once, _ = update(state, BATCH, jax.random.key(1))
    np.testing.assert_array_equal([once.actor, once.target_actor], 0)
    np.testing.assert_array_equal(once.target_critic, state.target_critic)
    twice, _ = update(once, BATCH, jax.random.key(2))
    np.testing.assert_allclose(twice.actor, 0.5 * state.critic[0][1], rtol=1e-3)
    np.testing.assert_allclose(twice.target_actor, 0.25 * twice.actor, rtol=1e-6)
    wanted = 0.75 * np.array(state.target_critic) + 0.25 * np.array(twice.critic)
    np.testing.assert_allclose(twice.target_critic, wanted, atol=1e-6)


def dense(layer, x):
    return x @ layer["kernel"] + layer["bias"][None]


def plain_actor(params, obs):
    hidden = params["params"]["Encoder_0"]
    x = jax.nn.relu(dense(hidden["Dense_1"], jax.nn.relu(dense(hidden["Dense_0"], obs))))
    return jnp.tanh(dense(params["params"]["Dense_0"], x))


def plain_critic(params, obs, action):
    layers = params["params"]
    x = jax.nn.relu(dense(layers["Dense_0"], obs) + action @ layers["Dense_1"]["kernel"])
    x = jax.nn.relu(dense(layers["Encoder_1"]["Dense_0"], x))
    return dense(layers["Dense_2"], x)[:, 0]


def plain_td3(actor, critics, batch, rate, updates):
    def descend(params, loss):
        return jax.tree.map(lambda w, g: w - rate * g, params, jax.grad(loss)(params))

    def learn_values(critics, old_actor, old_critics):
        action = plain_actor(old_actor, batch.next_obs)
        value = jnp.minimum(*(plain_critic(c, batch.next_obs, action) for c in old_critics))
        target = batch.reward + jnp.where(batch.terminated, 0, 0.99 * value)
        taken = batch.obs, batch.action.executed
        return tuple(
            descend(c, lambda c: jnp.mean((plain_critic(c, *taken) - target) ** 2)) for c in critics
        )

    def learn_actions(actor, critic):
        return descend(
            actor, lambda a: -jnp.mean(plain_critic(critic, batch.obs, plain_actor(a, batch.obs)))
        )

    old = actor, critics
    for _ in range(updates // 2):
        critics = learn_values(learn_values(critics, *old), *old)
        actor = learn_actions(actor, critics[0])
        old = jax.tree.map(lambda new, w: 0.005 * new + 0.995 * w, (actor, critics), old)
    return actor, critics, *old


def test_vmapped_updates_of_the_real_networks_equal_the_plain_algorithm():
    sgd, hidden = optax.sgd(0.2), (16, 16)
    actor = networks.Actor(3, hidden, layer_norm=False)
    critic = networks.Critic(hidden, layer_norm=False, action_at_input=True)
    agent = agents.td3(
        actor, critic, sgd, sgd, criterion=agents.BASELINE, sigma=0.1, smoothing=None
    )
    draws = np.random.default_rng(0).normal(size=(32, 30)).astype(np.float32)
    obs, next_obs, chosen, executed, rest = np.split(draws, [11, 22, 25, 28], axis=1)
    batch = agents.Transition(obs, Action(chosen, executed), rest[:, 0], rest[:, 1] > 1, next_obs)

    def both(key):
        first = agent.init(key, obs)
        last = jax.lax.fori_loop(0, 4, lambda _, state: agent.update(state, batch, key)[0], first)
        moved = [last[:4], plain_td3(first.actor, first.critic, batch, 0.2, 4)]
        return [jax.tree.map(jnp.subtract, each, first[:4]) for each in moved]

    with jax.default_matmul_precision("highest"):
        ours, plain = jax.jit(jax.vmap(both))(jax.random.split(jax.random.key(0), 2))
    for got, wanted in zip(jax.tree.leaves(ours), jax.tree.leaves(plain), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-3, atol=2e-7)


@pytest.mark.parametrize("period", [1, 2, 3])
def test_mean_q_is_the_value_of_the_actors_own_actions_at_any_period(period):
    actor = SimpleNamespace(init=lambda *_: jnp.ones(1), apply=lambda w, obs: 0.5 * w * obs)
    critic = SimpleNamespace(init=lambda *_: jnp.ones(1), apply=lambda w, obs, a: w * a[:, 0])
    still, key, obs = optax.sgd(0.0), jax.random.key(0), jnp.ones((4, 1))
    agent = agents.ddpg(
        actor, critic, still, still, criterion=agents.BASELINE, sigma=0.1, actor_period=period
    )
    batch = agents.Transition(obs, Action(-obs, -obs), jnp.zeros(4), jnp.zeros(4, bool), obs)
    state, reported = agent.init(key, obs), []
    for _ in range(2 * period):
        state, metrics = jax.jit(agent.update)(state, batch, key)
        reported.append(metrics["mean_q"])
    assert reported[period - 1 :] == [0.5] * (period + 1)
