import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from ecjax import exploration

pytestmark = pytest.mark.usefixtures("no_rank_promotion")
N = 200_000
KEY, OTHER_KEY = jax.random.split(jax.random.key(0))


def shares(actions, count=4):
    return np.bincount(actions, minlength=count) / len(actions)


def test_choosing_then_perturbing_executes_epsilon_greedy():
    chosen = exploration.choose_discrete(KEY, jnp.zeros(N, int), 4, 0.4)
    action = exploration.perturb_discrete(OTHER_KEY, chosen, 4, 0.3)
    epsilon = 1 - 0.6 * 0.7
    np.testing.assert_allclose(shares(chosen), [0.7, 0.1, 0.1, 0.1], atol=0.005)
    np.testing.assert_allclose(shares(action.executed)[1:], epsilon / 4, atol=0.005)
    assert np.mean(action.perturbed) == pytest.approx(0.3, abs=0.005)
    assert np.all((action.executed == chosen) | action.perturbed)


def test_base_policy_and_per_state_alpha():
    alpha = np.tile([0.0, 1.0], N // 2)
    base = np.array([0.0, 0.25, 0.0, 0.75])
    executed = exploration.perturb_discrete(KEY, jnp.full(N, 2), 4, alpha, base).executed
    assert np.all(executed[::2] == 2)
    np.testing.assert_allclose(shares(executed[1::2]), base, atol=0.005)
    assert set(executed[1::2].tolist()) == {1, 3}


def test_ties_are_broken_evenly():
    q = jnp.tile(jnp.array([1.0, 0.0, 1.0, 0.5]), (N, 1))
    np.testing.assert_allclose(
        shares(exploration.greedy_action(KEY, q)), [0.5, 0, 0.5, 0], atol=0.005
    )


def test_gaussian_noise_is_clipped_and_scaled_per_dimension():
    chosen = jnp.tile(jnp.array([0.9, 0.0]), (N, 1))
    action = exploration.perturb_gaussian(KEY, chosen, jnp.array([0.2, 0.1]), low=-1, high=1)
    assert np.mean(action.executed[:, 0] == 1) == pytest.approx(stats.norm.sf(0.5), abs=0.005)
    assert np.std(action.executed[:, 1]) == pytest.approx(0.1, abs=0.002)
    np.testing.assert_array_equal(action.chosen, chosen)


def test_a_random_continuous_choice_is_uniform():
    chosen = exploration.choose_continuous(KEY, jnp.full((N, 2), 3.0), 0.25, low=2, high=6)
    kept = np.all(chosen == 3, axis=1)
    assert kept.mean() == pytest.approx(0.75, abs=0.005)
    assert stats.kstest(np.ravel(chosen[~kept]), stats.uniform(2, 4).cdf).pvalue > 0.01
