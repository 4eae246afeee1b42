"""SAC's update, against known numbers and against the algorithm written out plainly."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.scipy.stats import norm

from ecjax import agents, networks
from ecjax.agents.sac import GaussianActor, sample
from ecjax.exploration import Action
from tests.agents.test_td3 import BATCH, CRITIC, ZEROS, dense, plain_critic
from tests.helpers import train


def plain_sample(params, obs, key):
    hidden = params["params"]["Encoder_0"]
    x = jax.nn.relu(dense(hidden["Dense_1"], jax.nn.relu(dense(hidden["Dense_0"], obs))))
    mean, log_std = jnp.split(dense(params["params"]["Dense_0"], x), 2, axis=1)
    raw = mean + jnp.exp(log_std) * jax.random.normal(key, mean.shape)
    log_density = norm.logpdf(raw, mean, jnp.exp(log_std)) - jnp.log(1 - jnp.tanh(raw) ** 2)
    return jnp.tanh(raw), log_density.sum(axis=1)


def plain_sac(state, batch, label, key, rate, updates):
    """Haarnoja et al. (2018), Algorithm 1, with ecjax's keys."""
    actor, critics, targets, log_t = state[:4]
    adam = optax.adam(0.05)
    adam_state = adam.init(log_t)
    target_key, actor_key = (jax.random.split(half)[0] for half in jax.random.split(key))

    def lower(pair, obs, action):
        return jnp.minimum(*(plain_critic(each, obs, action) for each in pair))

    def critic_loss(critic, target):
        return jnp.mean((plain_critic(critic, batch.obs, label) - target) ** 2)

    def actor_loss(actor, critics, log_t):
        action, log_pi = plain_sample(actor, batch.obs, actor_key)
        return jnp.mean(jnp.exp(log_t) * log_pi - lower(critics, batch.obs, action))

    def temperature_loss(log_t, log_pi):
        return -jnp.mean(log_t * (log_pi - 3))

    def descend(loss, params, *rest):
        return jax.tree.map(lambda w, g: w - rate * g, params, jax.grad(loss)(params, *rest))

    for _ in range(updates):
        action, log_pi = plain_sample(actor, batch.next_obs, target_key)
        value = lower(targets, batch.next_obs, action) - jnp.exp(log_t) * log_pi
        target = batch.reward + jnp.where(batch.terminated, 0, 0.99 * value)
        critics = tuple(descend(critic_loss, each, target) for each in critics)
        slope = jax.grad(temperature_loss)(log_t, plain_sample(actor, batch.obs, actor_key)[1])
        actor = descend(actor_loss, actor, critics, log_t)
        change, adam_state = adam.update(slope, adam_state)
        log_t += change
        targets = jax.tree.map(lambda new, old: 0.05 * new + 0.95 * old, critics, targets)
    return actor, critics, targets, log_t


def test_vmapped_updates_of_the_real_networks_equal_the_plain_algorithm():
    sgd, hidden = optax.sgd(0.1), (16, 16)
    actor = GaussianActor(3, hidden, layer_norm=False)
    critic = networks.Critic(hidden, layer_norm=False, action_at_input=True)
    draws = np.random.default_rng(0).normal(size=(32, 30)).astype(np.float32)
    obs, next_obs, chosen, executed, rest = np.split(draws, [11, 22, 25, 28], axis=1)
    batch = agents.Transition(obs, Action(chosen, executed), rest[:, 0], rest[:, 1] > 1, next_obs)
    options = {"sigma": 0.1, "tau": 0.05, "temperature_learning_rate": 0.05}

    def both(key, is_surrogate):
        criterion = agents.Criterion(is_surrogate, False)
        agent = agents.sac(
            actor, critic, sgd, sgd, criterion=criterion, first_temperature=0.5, **options
        )
        first = agent.init(key, obs)
        last = jax.lax.fori_loop(0, 2, lambda _, state: agent.update(state, batch, key)[0], first)
        plain = plain_sac(first, batch, jnp.where(is_surrogate, chosen, executed), key, 0.1, 2)
        return [jax.tree.map(jnp.subtract, each, first[:4]) for each in (last[:4], plain)]

    with jax.default_matmul_precision("highest"):
        keys = jax.random.split(jax.random.key(0))
        ours, plain = jax.jit(jax.vmap(both))(keys, jnp.array([False, True]))
    for got, wanted in zip(jax.tree.leaves(ours), jax.tree.leaves(plain), strict=True):
        assert np.any(wanted)
        np.testing.assert_allclose(got, wanted, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize(("mean", "log_std"), [(0.3, -1.0), (-1.0, 0.0)])
def test_the_density_is_that_of_the_squashed_samples(mean, log_std):
    actions, log_density = sample(
        jnp.tile(jnp.array([mean, log_std]), (200_000, 1)), jax.random.key(0)
    )
    counts, edges = np.histogram(actions, bins=20, range=(-0.5, 0.5))
    centres, order = (edges[1:] + edges[:-1]) / 2, np.argsort(actions[:, 0])
    density = np.interp(centres, actions[order, 0], np.exp(log_density)[order])
    np.testing.assert_allclose(counts / len(actions) / 0.05, density, atol=0.03)


def test_the_density_stays_finite_where_tanh_saturates():
    _, log_density = sample(jnp.array([[30.0, -30.0, 0.0, 0.0]]), jax.random.key(0))
    assert 100 < log_density[0] < 130


def fixed(log_std, criterion, sigma):
    """An agent whose policy has the mean 0. One step takes a critic's w₀ to the mean target."""
    actor = SimpleNamespace(
        init=lambda *_: jnp.array([[0.0, log_std]]), apply=lambda w, obs: w + 0 * obs
    )
    options = {"criterion": criterion, "sigma": sigma, "gamma": 1.0, "first_temperature": 1e-12}
    agent = agents.sac(actor, CRITIC, optax.sgd(0.0), optax.sgd(0.5), **options)
    return agent, agent.init(jax.random.key(0), ZEROS)


@pytest.mark.parametrize(
    ("name", "variance"), [("baseline", 0.0025), ("surrogate", 0.0025), ("expected", 0.0125)]
)
def test_every_criterion_values_the_sample_and_only_the_expected_one_sigma(name, variance):
    agent, state = fixed(np.log(0.05), agents.CRITERIA[name], 0.1)
    state = state._replace(target_critic=(jnp.array([5.0, 0, 0]), jnp.array([0.0, 0, 1])))
    state, _ = jax.jit(agent.update)(state, BATCH, jax.random.key(1))
    assert [float(w[0]) for w in state.critic] == pytest.approx([variance] * 2, rel=0.03)


def test_the_sample_is_the_choice_and_sigma_comes_on_top():
    agent, state = fixed(np.log(0.05), agents.SURROGATE, 0.2)
    action = agent.act(state, ZEROS, jax.random.key(1))
    assert np.std(action.chosen) == pytest.approx(0.05, rel=0.03)
    assert np.std(action.executed - action.chosen) == pytest.approx(0.2, rel=0.03)
    np.testing.assert_array_equal(agent.policy(state, ZEROS), 0)


@pytest.mark.slow
def test_every_run_swings_the_pendulum_up_by_default():
    results = train("out", env="gymnax/Pendulum-v1", agent="sac", seeds=4, steps=25_000)
    assert results.metrics.groupby("run")["test_return"].last().min() > -300
