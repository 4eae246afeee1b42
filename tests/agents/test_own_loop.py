"""The agents in a loop of the user's, with the user's network and none of the sweep code."""

from fractions import Fraction
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import integrate, stats

from ecjax import agents
from ecjax.agents import CRITERIA, Criterion, Transition
from ecjax.exploration import Action

pytestmark = pytest.mark.usefixtures("no_rank_promotion")
ALL_CRITERIA = Criterion(*map(jnp.array, zip(*CRITERIA.values(), strict=True)))


def table(columns, transform=lambda x: x):
    """A network of the user's own: one row per one-hot state."""
    return SimpleNamespace(
        init=lambda key, obs: 0.1 * jax.random.normal(key, (obs.shape[1], columns)),
        apply=lambda params, obs: transform(obs @ params),
    )


def run_bandit(agent, seed, reward, steps):
    obs = jnp.ones((64, 1))

    def step(state, key):
        act_key, update_key = jax.random.split(key)
        action = agent.act(state, obs, act_key, explore=0.5)
        batch = Transition(obs, action, reward(action.executed), jnp.ones(64, bool), obs)
        return agent.update(state, batch, update_key)[0], None

    key = jax.random.key(seed)
    return jax.lax.scan(step, agent.init(key, obs), jax.random.split(key, steps))[0]


def over_seeds_and_noise(run, levels):
    return jax.jit(jax.vmap(jax.vmap(run, (0, None)), (None, 0)))(jnp.arange(3), jnp.array(levels))


def test_ddqn_vmaps_over_seed_and_alpha():
    def run(seed, alpha):
        agent = agents.ddqn(table(2), optax.sgd(0.01), criterion=agents.SURROGATE, alpha=alpha)
        return run_bandit(agent, seed, lambda executed: executed * 1.0, 2000).params[0]

    q = over_seeds_and_noise(run, [0.0, 0.4, 1.0])
    wanted = np.array([[0, 1], [0.2, 0.8], [0.5, 0.5]])
    np.testing.assert_allclose(q, np.repeat(wanted[:, None], 3, axis=1), atol=0.03)
    assert len(np.unique(q[1, :, 0])) == 3


def test_ddpg_vmaps_over_seed_and_sigma():
    def features(action):
        return action ** jnp.arange(4)[None]

    critic = SimpleNamespace(
        init=lambda key, obs, action: jnp.zeros(4),
        apply=lambda params, obs, action: features(action) @ params,
    )

    def run(seed, sigma):
        adam = optax.adam(optax.linear_schedule(0.02, 0, 3000))
        agent = agents.ddpg(
            table(1, jnp.tanh), critic, adam, adam, criterion=agents.EXPECTED, sigma=sigma
        )
        state = run_bandit(
            agent, seed, lambda a: a[:, 0] - 4 / 3 * a[:, 0] ** 3 - a[:, 0] ** 2, 3000
        )
        return agent.policy(state, jnp.ones((1, 1)))[0, 0]

    # The mean of the reward's slope, 1 − 4(μ² + σ²) − 2μ, vanishes here.
    sigmas = np.array([0.05, 0.25])
    best = (np.sqrt(5 - 16 * sigmas**2) - 1) / 4
    np.testing.assert_allclose(
        over_seeds_and_noise(run, sigmas), np.tile(best, (3, 1)).T, atol=0.015
    )


def test_each_critic_matches_its_own_q_where_clipping_matters():
    """Two steps. The second pays the action cubed, and the actor there stays at 0.9."""
    sigma, gamma, mean, rows, updates = 0.6, 0.9, 0.9, 1024, 3000
    knots = jnp.linspace(-1, 1, 21)
    actor = SimpleNamespace(
        init=lambda key, obs: jnp.zeros(()), apply=lambda _, obs: jnp.full((len(obs), 1), mean)
    )

    def interpolate(params, obs, action):
        hats = jnp.maximum(1 - 10 * jnp.abs(action - knots[None]), 0)
        return jnp.sum(hats * (obs @ params), axis=1)

    critic = SimpleNamespace(init=lambda *_: jnp.zeros((2, 21)), apply=interpolate)

    def run(criterion):
        adam = optax.adam(optax.exponential_decay(0.03, updates, 0.005))
        agent = agents.ddpg(
            actor, critic, adam, adam, criterion=criterion, sigma=sigma, gamma=gamma, tau=0.1
        )
        is_second = jnp.arange(rows) % 2 == 1
        obs, next_obs = jax.nn.one_hot(is_second * 1, 2), jax.nn.one_hot(jnp.ones(rows, int), 2)

        def step(state, key):
            act_key, update_key = jax.random.split(key)
            action = agent.act(state, obs, act_key, explore=1.0)
            reward = jnp.where(is_second, action.executed[:, 0] ** 3, 0)
            batch = Transition(obs, action, reward, is_second, next_obs)
            return agent.update(state, batch, update_key)[0], None

        key = jax.random.key(0)
        return jax.lax.scan(step, agent.init(key, obs), jax.random.split(key, updates))[0].critic

    def smoothed(action):
        return integrate.quad(
            lambda n: np.clip(action + sigma * n, -1, 1) ** 3 * stats.norm.pdf(n), -8, 8
        )[0]

    plain, noisy = np.asarray(knots) ** 3, np.array([smoothed(a) for a in np.asarray(knots)])
    wanted = [
        [np.full(21, gamma * mean**3), plain],
        [np.full(21, gamma * smoothed(mean)), plain],
        [np.full(21, gamma * smoothed(mean)), noisy],
    ]
    # Ignoring σ, or the clipping, is off by more than the tolerance.
    assert abs(smoothed(mean) - mean**3) > 0.1
    assert abs(smoothed(mean) - (mean**3 + 3 * mean * sigma**2)) > 0.1
    np.testing.assert_allclose(jax.jit(jax.vmap(run))(ALL_CRITERIA), wanted, atol=0.025)


def test_target_copies_follow_a_fractional_period():
    agent = agents.ddqn(
        table(2),
        optax.sgd(1e-4),
        criterion=agents.BASELINE,
        alpha=0.0,
        target_period=Fraction(501, 4),
    )
    obs, zeros = jnp.ones((1, 1)), jnp.zeros(1, int)
    batch = Transition(obs, Action(zeros, zeros), jnp.ones(1), jnp.ones(1, bool), obs)

    def step(state, _):
        state, _ = agent.update(state, batch, jax.random.key(0))
        return state, jnp.all(state.params == state.target_params)

    copied = jax.lax.scan(step, agent.init(jax.random.key(0), obs), length=510)[1]
    assert (np.flatnonzero(copied) + 1).tolist() == [126, 251, 376, 501]


def test_the_authors_label_is_the_greedy_action():
    obs, key = jnp.ones((500, 1)), jax.random.key(0)
    ours, theirs = (
        agents.ddqn(
            table(4), optax.sgd(0.1), criterion=agents.SURROGATE, alpha=0.1, label_greedy=flag
        )
        for flag in (False, True)
    )
    state = ours.init(key, obs)
    own, authors = (agent.act(state, obs, key, explore=1.0) for agent in (ours, theirs))
    np.testing.assert_array_equal(own.executed, authors.executed)
    np.testing.assert_array_equal(authors.chosen, ours.policy(state, obs))
    assert set(own.chosen.tolist()) == {0, 1, 2, 3}


def test_algorithm_2_by_hand():
    agent = agents.tabular(2, 3, criterion=agents.SURROGATE, alpha=0.3, gamma=0.5, step_size=0.5)
    q, q_alpha = jnp.array([[1.0, 2, 3], [6, 0, 0]]), jnp.array([[0.0, 0, 0], [0, 4, 0]])

    def update(executed, perturbed):
        action = Action(*(jnp.array([x]) for x in (0, executed, perturbed)))
        batch = Transition(jnp.array([0]), action, jnp.ones(1), jnp.array([False]), jnp.array([1]))
        state, _ = agent.update(agents.TabularState(q, q_alpha, None), batch, jax.random.key(0))
        return state.q[0], state.q_alpha[0]

    # The expected target is 1 + 0.5 (0.7·6 + 0.3·2) = 3.4, and z is 1 + 0.5·4 = 3.
    np.testing.assert_allclose(update(0, False), [[2.2, 2, 3], [1.5, 1, 1.5]], rtol=1e-6)
    np.testing.assert_allclose(update(1, True), [[1, 2.7, 3], [1.5, 1.5, 1.5]], rtol=1e-6)
