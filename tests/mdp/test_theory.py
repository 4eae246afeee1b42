"""The paper's results, on its own examples and on seeded random MDPs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from ecjax import mdp

pytestmark = pytest.mark.usefixtures("float64", "no_rank_promotion")
S, A = 6, 3
COUNT = 100
BOUNDS = {"low": -1.0, "high": 1.0}


def on_random_mdps(check):
    """Vmap `check(model, alpha, base_policy, key)` over MDPs with per-state α and π0."""
    rng = np.random.default_rng(0)
    inputs = (
        rng.dirichlet(np.full(S, 0.3), (COUNT, S, A)),
        rng.normal(size=(COUNT, S, A)),
        rng.uniform(0.3, 0.95, COUNT),
        rng.random((COUNT, S)),
        rng.dirichlet(np.ones(A), (COUNT, S)),
        jax.random.split(jax.random.key(0), COUNT),
    )
    return jax.jit(jax.vmap(lambda p, r, g, *rest: check(mdp.from_arrays(p, r, g), *rest)))(*inputs)


def assert_equal(*values):
    for value in values[1:]:
        np.testing.assert_allclose(value, values[0], atol=1e-9)


def assert_at_most(small, large):
    assert np.all(small <= large + 1e-9)


@pytest.mark.parametrize("x64", [True, False])
def test_t_cliff_values(x64):
    grid = mdp.GridMap.load("t-cliff")
    model = grid.mdp()

    def at_start(alpha):
        policy = mdp.greedy(mdp.expected_q(model, alpha))
        blind = mdp.evaluate(model, mdp.greedy(mdp.expected_q(model, 0.0)), alpha)
        values = mdp.value_iteration(model, alpha), mdp.evaluate(model, policy), blind
        return [value[grid.start] for value in values]

    with jax.enable_x64(x64):
        alphas = np.stack([*(np.full(27, level) for level in (0, 0.1, 0.3)), grid.alpha])
        noisy, quiet, blind = jax.jit(jax.vmap(at_start))(alphas)
    np.testing.assert_allclose(noisy, [0.886679, 0.486358, -0.117701, 0.321374], atol=1e-5)
    np.testing.assert_allclose(quiet, [0.886679, 0.851553, 0.0, 0.834607], atol=1e-5)
    np.testing.assert_allclose(blind[1:3], [0.404821, -0.338547], atol=1e-5)


def test_the_solvers_agree_with_brute_force():
    rng = np.random.default_rng(1)
    p, r = rng.dirichlet(np.ones(4), (4, 2)), rng.normal(size=(4, 2))
    alpha, base = rng.random(4), rng.dirichlet(np.ones(2), 4)

    def value(choice):
        played = (1 - alpha[:, None]) * np.eye(2)[list(choice)] + alpha[:, None] * base
        return np.linalg.solve(
            np.eye(4) - 0.9 * np.einsum("sa,sat->st", played, p), (played * r).sum(1)
        )

    best = max(np.ndindex(2, 2, 2, 2), key=lambda choice: value(choice).sum())
    model = mdp.from_arrays(p, r, 0.9)
    v, choice = mdp.policy_iteration(model, alpha, base)
    assert_equal(value(best), v, mdp.value_iteration(model, alpha, base))
    assert tuple(choice.tolist()) == best


def test_lemma_1_a_policy_in_the_surrogate_is_its_mixture_in_the_original():
    def check(model, alpha, base, key):
        policy, other = (
            jax.random.dirichlet(key, jnp.ones(A), (S,)),
            mdp.surrogate(model, alpha, base),
        )
        return (
            (mdp.evaluate(other, policy), mdp.evaluate(model, policy, alpha, base)),
            (
                mdp.value_iteration(other),
                mdp.value_iteration(model, alpha, base),
                mdp.policy_iteration(model, alpha, base)[0],
            ),
        )

    for values in on_random_mdps(check):
        assert_equal(*values)


def test_the_alpha_operator_is_the_stated_mixture_and_contracts():
    def check(model, alpha, base, key):
        v, w = jax.random.normal(key, (2, S))
        tv, tw = (mdp.alpha_operator(model, x, alpha, base) for x in (v, w))
        stated = (1 - alpha) * mdp.optimal_operator(model, v) + alpha * mdp.policy_operator(
            model, base, v
        )
        return tv, stated, abs(tv - tw).max(), model.gamma * abs(v - w).max()

    got, stated, after, limit = on_random_mdps(check)
    assert_equal(got, stated)
    assert_at_most(after, limit)


def test_the_two_q_functions():
    def check(model, alpha, base, key):
        q, q_alpha = mdp.expected_q(model, alpha, base), mdp.surrogate_q(model, alpha, base)
        noisy = jnp.sum(base * q, axis=1)
        return (
            (
                q_alpha,
                (1 - alpha[:, None]) * q + (alpha * noisy)[:, None],
                mdp.expected_q(mdp.surrogate(model, alpha, base), 0.0),
            ),
            (q, mdp.q_values(model, (1 - alpha) * q.max(axis=1) + alpha * noisy)),
            (q.argmax(axis=1), q_alpha.argmax(axis=1)),
        )

    for values in on_random_mdps(check):
        assert_equal(*values)


def test_proposition_3_less_noise_never_hurts():
    def check(model, alpha, base, key):
        alpha = alpha[0]
        policy = mdp.greedy(mdp.expected_q(model, alpha, base))
        levels = (1.0, alpha, alpha * jax.random.uniform(key))
        return [mdp.evaluate(model, policy, level, base) for level in levels]

    base_value, with_alpha, with_less = on_random_mdps(check)
    assert_at_most(base_value, with_alpha)
    assert_at_most(with_alpha, with_less)


def test_the_gain_is_not_monotone_in_beta():
    # State 0 can stop for 0.5, or go on to state 1, where the right action pays 1 and the wrong
    # one −10. Under much noise it stops; with a little, slipping onward is a gain.
    transitions = np.zeros((2, 2, 2))
    transitions[0, 1, 1] = 1
    model = mdp.from_arrays(transitions, [[0.5, 0], [1, -10]], 0.9)
    policy = mdp.greedy(mdp.expected_q(model, 0.3))
    quiet, a_little, full = (mdp.evaluate(model, policy, beta)[0] for beta in (0.0, 0.04, 0.3))
    assert_equal(quiet, 0.5)
    assert_equal(a_little, 0.98 * 0.5 + 0.02 * 0.9 * (0.98 - 0.2))
    assert a_little > quiet > full


def test_theorem_4():
    def check(model, alpha, base, key):
        bias = mdp.value_iteration(model) - mdp.value_iteration(model, alpha, base)
        v, delta = mdp.value_iteration(model, alpha[0], base), 0.5
        wrong = v + delta * jax.random.rademacher(key, (S,))
        loss = v - mdp.evaluate(model, mdp.greedy(mdp.q_values(model, wrong)), alpha[0], base)
        sensitivity = mdp.alpha_sensitivity_bound(alpha[0], delta, model.gamma)
        return bias.max(), mdp.alpha_bias_bound(model, alpha, base), loss.max(), sensitivity

    bias, bias_bound, loss, loss_bound = on_random_mdps(check)
    assert_at_most(bias, bias_bound)
    assert_at_most(loss, loss_bound)
    assert np.mean(loss > 1e-3) > 0.3
    assert_equal(mdp.alpha_sensitivity_bound(0.25, 2.0, 0.5), 3.0)


def test_one_state_attains_the_bias_bound():
    model = mdp.from_arrays(np.ones((1, 2, 1)), [[0, 1]], 0.9)
    bias = mdp.value_iteration(model) - mdp.value_iteration(model, 0.3)
    assert_equal(1.5, bias[0], mdp.alpha_bias_bound(model, 0.3))
    assert_equal(mdp.noise_cost(model), 0.5)


def test_two_peaks_where_less_noise_hurts():
    def dynamics(u):
        return jnp.ones((1, 1)), (jnp.exp(-((u - 1) ** 2)) + jnp.exp(-((u + 1) ** 2))) / (
            2 * np.pi**0.5
        )

    means = np.linspace(-2, 2, 41)[:, None]
    noisy, quiet = (
        mdp.gaussian_surrogate(dynamics, means, sigma, 0.0, low=-np.inf, high=np.inf)
        for sigma in (1.0, 0.0)
    )
    v, choice = mdp.policy_iteration(noisy)
    assert means[choice[0], 0] == 0
    np.testing.assert_allclose([v[0], quiet.rewards[0, choice[0]]], [0.233399, 0.207554], atol=1e-6)


def test_quadrature_clips_at_the_bounds():
    mean, sigma = np.array([0.8, -1.3, 0.4]), np.array([0.5, 0.4, 0.0])
    got = mdp.gaussian_mean(lambda a: a, mean, sigma, nodes=32, **BOUNDS)
    a, b = (-1 - mean[:2]) / sigma[:2], (1 - mean[:2]) / sigma[:2]
    inside = (stats.norm.cdf(b) - stats.norm.cdf(a)) * stats.truncnorm.mean(
        a, b, mean[:2], sigma[:2]
    )
    assert_equal(got, [*(inside - stats.norm.cdf(a) + stats.norm.sf(b)), 0.4])


def smooth_dynamics(seed):
    """Rewards and transitions that are affine in the action's sine, so their slopes are known."""
    rng = np.random.default_rng(seed)
    first, second = rng.dirichlet(np.ones(4), (2, 4))
    offset, slope = rng.normal(size=(2, 4))

    def dynamics(action):
        wave = jnp.sin(2 * action[0])
        return (1 + wave) / 2 * first + (1 - wave) / 2 * second, offset + slope * wave

    constants = {
        "reward_lipschitz": 2 * abs(slope).max(),
        "transition_lipschitz": abs(first - second).sum(axis=1).max(),
        "max_reward": (abs(offset) + abs(slope)).max(),
    }
    return dynamics, constants


MEANS = np.linspace(-1, 1, 101)[:, None]


@pytest.mark.parametrize("seed", range(3))
def test_both_critics_give_the_same_actor_gradient(seed):
    dynamics, _ = smooth_dynamics(seed)
    v = mdp.value_iteration(mdp.gaussian_surrogate(dynamics, MEANS, 0.3, 0.8, **BOUNDS))

    def expected_q(action):
        transitions, rewards = dynamics(action)
        return rewards + 0.8 * transitions @ v

    # Equation 12 averages the expected critic's slope; clipped draws have none.
    def slope(action):
        return jax.jacfwd(expected_q)(action)[:, 0] * (jnp.abs(action[0]) < 1 - 1e-12)

    # Equation 13 takes the slope of the surrogate MDP's own q.
    nearby = mdp.gaussian_surrogate(dynamics, [[0.7 - 1e-5], [0.7 + 1e-5]], 0.3, 0.8, **BOUNDS)
    by_surrogate = jnp.diff(mdp.q_values(nearby, v))[:, 0] / 2e-5
    np.testing.assert_allclose(
        mdp.gaussian_mean(slope, [0.7], 0.3, **BOUNDS), by_surrogate, atol=1e-7
    )


@pytest.mark.parametrize("seed", range(5))
def test_theorem_8(seed):
    dynamics, constants = smooth_dynamics(seed)
    sigma, gamma, delta = 0.3, 0.6, 2.0
    quiet, noisy = (
        mdp.gaussian_surrogate(dynamics, MEANS, s, gamma, **BOUNDS) for s in (0.0, sigma)
    )
    v, best = mdp.policy_iteration(noisy)
    bias = jnp.max(mdp.value_iteration(quiet) - v)
    assert 0 < bias <= mdp.gaussian_bias_bound([sigma], gamma=gamma, **constants)

    for signs in np.random.default_rng(seed).choice([-1, 1], (8, 4)):
        used = jnp.argmax(mdp.q_values(noisy, v + delta * signs), axis=1)
        loss = jnp.max(v - mdp.evaluate(noisy, jax.nn.one_hot(used, len(MEANS))))
        assert_at_most(
            loss, mdp.gaussian_sensitivity_bound([sigma], MEANS[best], MEANS[used], delta, gamma)
        )


def test_the_sensitivity_bound_by_hand():
    best, used = np.zeros((2, 2)), np.array([[0.03, 0.08], [0.0, 0.0]])
    assert_equal(mdp.gaussian_sensitivity_bound([0.1, 0.2], best, used, 3.0, 0.5), 1.5)
    assert_equal(mdp.gaussian_sensitivity_bound([0.1, 0.2], best, 10 * used, 3.0, 0.5), 6.0)


def test_a_tent_breaks_the_printed_constant_and_attains_the_corrected_one():
    def dynamics(action):
        return jnp.ones((1, 1)), jnp.maximum(0, 1 - jnp.abs(action))

    sigma, gamma = 0.01, 0.9
    noisy = mdp.gaussian_surrogate(dynamics, [[0.0], [0.01]], sigma, gamma, nodes=1000, **BOUNDS)
    bias = 1 / (1 - gamma) - mdp.value_iteration(noisy)[0]
    bound = mdp.gaussian_bias_bound(
        [sigma], reward_lipschitz=1, transition_lipschitz=0, max_reward=1, gamma=gamma
    )
    assert bias == pytest.approx(float(bound), rel=1e-4)
    assert bias > 1.5 * (0.5 * sigma / (1 - gamma))


@pytest.mark.parametrize(
    ("transitions", "rewards", "gamma", "message"),
    [
        (np.ones((2, 2, 2)), np.ones((2, 2)), 0.9, "sum to at most 1"),
        (np.ones((1, 2, 2)), np.ones((1, 2)), 0.9, "shape"),
        (np.ones((1, 2, 1)), np.ones((1, 2)), 1.0, "gamma"),
        (np.ones((1, 1, 1)), [[np.nan]], 0.9, "finite"),
    ],
)
def test_impossible_models_are_refused(transitions, rewards, gamma, message):
    with pytest.raises(ValueError, match=message):
        mdp.from_arrays(transitions, rewards, gamma)
