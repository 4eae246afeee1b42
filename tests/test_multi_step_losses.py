import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rlax
from scipy import stats

from ecjax import losses

pytestmark = pytest.mark.usefixtures("no_rank_promotion")
RNG = np.random.default_rng(0)
Q_TM1, Q_T = RNG.normal(size=(2, 6, 3, 4)).astype(np.float32)
REWARD, DISCOUNT, LAMBDA = RNG.random((3, 6, 3)).astype(np.float32)
ACTION = RNG.integers(4, size=(6, 3))


def test_surrogate_q_lambda_and_its_gradient_equal_rlaxs():
    def outputs(error):
        def total(q_tm1, q_t):
            return jnp.sum(error(q_tm1, ACTION, REWARD, DISCOUNT, q_t, LAMBDA) ** 2)

        return jax.jit(jax.value_and_grad(total, (0, 1)))(Q_TM1, Q_T)

    ours, theirs = outputs(losses.surrogate_q_lambda), outputs(jax.vmap(rlax.q_lambda, 1, 1))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), ours, theirs)


def test_expected_q_lambda_by_hand():
    q_t = np.array([[0.0, 4.0], [8.0, 0.0]])
    error = losses.expected_q_lambda(np.ones((2, 2)), [0, 1], [1.0, 2.0], 0.5, q_t, 0.25, alpha=0.5)
    # The next states are worth 3 and 6, so the last return is 5.
    np.testing.assert_allclose(error, [1 + 0.5 * (0.75 * 3 + 0.25 * 5) - 1, 5 - 1])


def test_folded_steps_give_rlaxs_n_step_return():
    r, discount, v = REWARD[:, 0], DISCOUNT[:, 0], Q_T[:, 0, 0]
    for n in (1, 3):
        reward, carried = losses.n_step_reward(r, discount, np.arange(6) < n)
        wanted = rlax.n_step_bootstrapped_returns(r, discount, v, n)[0]
        assert float(reward + carried * v[n - 1]) == pytest.approx(float(wanted), abs=1e-6)


def test_nothing_counts_after_a_step_that_does_not():
    assert losses.n_step_reward([1.0, np.nan, 4.0], 0.5, [True, False, True]) == (1, 0.5)


def test_sequences_refuse_shapes_that_would_broadcast():
    with pytest.raises(ValueError, match="lambda_t"):
        losses.lambda_returns(REWARD, 0.9, REWARD, LAMBDA[0])
    with pytest.raises(ValueError, match="next state's value"):
        losses.lambda_returns(REWARD, 0.9, REWARD[..., None], 0.5)
    with pytest.raises(ValueError, match="time axis"):
        losses.n_step_reward(1.0, 0.9)


def test_smoothing_is_clipped_twice():
    mean = jnp.tile(jnp.array([0.0, 0.9]), (20_000, 1))
    action = losses.smooth_target_action(mean, 0.2, 0.3, jax.random.key(0), low=-1.0, high=1.0)
    np.testing.assert_allclose([action.min(0), action.max(0)], [[-0.3, 0.6], [0.3, 1.0]], atol=1e-6)
    at_the_top = np.mean(action == action.max(0, keepdims=True), axis=0)
    np.testing.assert_allclose(at_the_top, stats.norm.sf([0.3, 0.1], scale=0.2), atol=0.01)
