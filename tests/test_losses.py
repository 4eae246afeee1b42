import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rlax
from scipy import integrate, stats

from ecjax import losses

pytestmark = pytest.mark.usefixtures("no_rank_promotion")
KEY = jax.random.key(0)
BOUNDS = {"low": -1.0, "high": 1.0}


def batch(shape=(32,), actions=5, seed=0):
    rng = np.random.default_rng(seed)
    q_tm1, value, selector = rng.normal(size=(3, *shape, actions))
    discount = 0.9 * (rng.random(shape) < 0.8)
    return (
        q_tm1,
        rng.integers(actions, size=shape),
        rng.normal(size=shape),
        discount,
        value,
        selector,
    )


def by_hand(q_tm1, action, reward, discount, value, selector, alpha, base):
    """Float64, one transition at a time."""
    errors = np.empty(np.shape(reward))
    alpha, base = np.broadcast_to(alpha, errors.shape), np.broadcast_to(base, q_tm1.shape)
    for i in np.ndindex(errors.shape):
        ahead = (1 - alpha[i]) * value[i][selector[i].argmax()] + alpha[i] * base[i] @ value[i]
        errors[i] = reward[i] + discount[i] * ahead - q_tm1[i][action[i]]
    return errors


@pytest.mark.parametrize("shape", [(), (32,), (3, 5)])
@pytest.mark.parametrize("per_transition", [False, True])
@pytest.mark.parametrize("policy", ["uniform", "shared", "own"])
def test_expected_error_equals_a_float64_calculation(shape, per_transition, policy):
    rng = np.random.default_rng(1)
    alpha = rng.random(shape) if per_transition else 0.3
    base = {"shared": rng.dirichlet(np.ones(5)), "own": rng.dirichlet(np.ones(5), shape)}.get(
        policy
    )
    got = jax.jit(losses.expected_q_learning)(*batch(shape), alpha, base)
    wanted = by_hand(*batch(shape), alpha, 0.2 if base is None else base)
    np.testing.assert_allclose(got, wanted, atol=2e-6)


def test_surrogate_error_equals_a_float64_calculation():
    np.testing.assert_allclose(
        losses.surrogate_q_learning(*batch()), by_hand(*batch(), 0.0, 0.2), atol=2e-6
    )


def test_both_equal_double_q_learning_without_noise():
    inputs = [jnp.asarray(x) for x in batch()]
    wanted = jax.vmap(rlax.double_q_learning)(*inputs)
    np.testing.assert_array_equal(losses.expected_q_learning(*inputs, 0.0), wanted)
    np.testing.assert_array_equal(jax.vmap(losses.surrogate_q_learning)(*inputs), wanted)


def test_expected_error_equals_expected_sarsa_under_the_mixture():
    *common, selector = (jnp.asarray(x) for x in batch())
    base = np.array([0.1, 0.2, 0.3, 0.4, 0.0])
    played = 0.7 * np.eye(5)[np.argmax(selector, -1)] + 0.3 * base
    wanted = jax.vmap(rlax.expected_sarsa)(*common, jnp.asarray(played))
    got = losses.expected_q_learning(*common, selector, 0.3, base)
    np.testing.assert_allclose(got, wanted, atol=2e-6)


def test_vmap_over_alpha():
    alphas = np.array([0.0, 0.4, 1.0])
    got = jax.vmap(lambda alpha: losses.expected_q_learning(*batch(), alpha))(alphas)
    np.testing.assert_allclose(got, [by_hand(*batch(), a, 0.2) for a in alphas], atol=2e-6)


@pytest.mark.parametrize("extra", [(), (0.3,)])
def test_no_gradient_reaches_the_discrete_target(extra):
    loss = losses.expected_q_learning if extra else losses.surrogate_q_learning
    q_tm1, action, *rest = batch()
    grads = jax.grad(lambda xs: loss(xs[0], action, *xs[1:]).sum())((q_tm1, *rest, *extra))
    np.testing.assert_array_equal(grads[0], -np.eye(5)[action])
    assert not any(np.any(grad) for grad in grads[1:])


def test_a_masked_action_does_not_spoil_the_target():
    q = jnp.array([1.0, 3.0, -jnp.inf])
    assert losses.expected_q_learning(q, 0, 0.0, 1.0, q, q, 0.5, [0.5, 0.5, 0.0]) == 1.5
    assert losses.surrogate_q_learning(q, 0, 0.0, 1.0, q, q) == 2


@pytest.mark.parametrize("action", [-1, 2])
def test_an_action_out_of_range_gives_nan(action):
    q = jnp.ones(2)
    assert jnp.isnan(losses.surrogate_q_learning(q, action, 0.0, 1.0, q, q))


@pytest.mark.parametrize("position", range(8))
def test_a_stray_axis_is_refused(position):
    inputs = [*batch((5,)), np.full(5, 0.3), np.full((5, 5), 0.2)]
    inputs[position] = inputs[position][:, None]
    with pytest.raises(ValueError, match="shape"):
        losses.expected_q_learning(*inputs)


@pytest.mark.parametrize(
    ("noise", "message"), [((1.5,), "alpha"), ((np.nan,), "alpha"), ((0.1, np.ones(5)), "logits")]
)
def test_impossible_noise_is_refused(noise, message):
    with pytest.raises(ValueError, match=message):
        losses.expected_q_learning(*batch(), *noise)


def curved(action):
    return jnp.sum(action**3 - action**2, axis=-1)


def under_clipped_noise(function, mean, sigma):
    def weighted(n):
        return function(np.clip(mean + sigma * n, -1, 1)) * stats.norm.pdf(n)

    return integrate.quad(weighted, -9, 9, points=[(-1 - mean) / sigma, (1 - mean) / sigma])[0]


@pytest.mark.parametrize("sigma", [0.5, np.array([0.3, 0.8])])
def test_continuous_losses_equal_quadrature(sigma):
    mean, action = np.array([[0.8, -0.5], [0.0, 0.9]]), np.array([[0.1, 0.2], [0.3, -0.4]])
    reward, discount = np.array([1.0, -1.0]), np.array([0.9, 0.5])
    sigmas = np.broadcast_to(sigma, 2)

    def exact(function):
        return np.array(
            [
                [under_clipped_noise(function, *x) for x in zip(row, sigmas, strict=True)]
                for row in mean
            ]
        )

    value = exact(lambda a: a**3 - a**2).sum(axis=1)
    options = BOUNDS | {"num_samples": 200_000}
    got = losses.expected_critic_error(
        curved, action, reward, discount, curved, mean, sigma, KEY, **options
    )
    np.testing.assert_allclose(got, reward + discount * value - curved(action), atol=5e-3)

    def actor_loss(mean):
        return losses.expected_actor_loss(curved, mean, sigma, KEY, **options)

    np.testing.assert_allclose(jax.jit(actor_loss)(mean), -value, atol=5e-3)
    slope = exact(lambda a: (3 * a**2 - 2 * a) * (abs(a) < 1))
    np.testing.assert_allclose(jax.grad(lambda m: actor_loss(m).sum())(mean), -slope, atol=1e-2)


def test_surrogate_continuous_losses_by_hand():
    chosen, mean = jnp.array([0.5]), jnp.array([-1.0])
    assert losses.surrogate_critic_error(curved, chosen, 1.0, 0.5, curved, mean) == 0.125
    assert losses.surrogate_actor_loss(curved, mean) == 2
    assert losses.smoothed_q(curved, mean, 0.0, KEY, **BOUNDS) == -2


def test_each_transition_gets_its_own_draws():
    values = losses.smoothed_q(curved, jnp.zeros((50, 1)), 0.3, KEY, **BOUNDS)
    assert len(set(values.tolist())) == 50


@pytest.mark.parametrize("noisy", [False, True])
def test_no_gradient_reaches_the_continuous_target(noisy):
    def error(online, target, mean, sigma):
        inputs = (
            lambda a: online * curved(a),
            mean * 0 + 0.5,
            1.0,
            0.9,
            lambda a: target * curved(a),
            mean,
        )
        if noisy:
            return losses.expected_critic_error(*inputs, sigma, KEY, **BOUNDS)
        return losses.surrogate_critic_error(*inputs)

    online, *others = jax.grad(error, range(4))(1.0, 1.0, jnp.array([0.2]), 0.3)
    assert online == 0.125
    assert not any(np.any(grad) for grad in others)


def test_continuous_shapes_that_would_broadcast_are_refused():
    actions = jnp.zeros((4, 2))
    with pytest.raises(ValueError, match="critic's output"):
        losses.surrogate_actor_loss(lambda a: curved(a)[:, None], actions)
    with pytest.raises(ValueError, match="r_t"):
        losses.surrogate_critic_error(curved, actions, jnp.zeros((4, 1)), 0.9, curved, actions)
    with pytest.raises(ValueError, match="sigma"):
        losses.smoothed_q(curved, actions, jnp.ones(4), KEY, **BOUNDS)
    with pytest.raises(ValueError, match="sigma"):
        losses.smoothed_q(curved, actions, -0.1, KEY, **BOUNDS)


def test_importing_the_losses_loads_only_jax_and_chex():
    script = """
import sys, jax, chex
before = set(sys.modules)
import ecjax.losses
added = {name.partition(".")[0] for name in set(sys.modules) - before}
assert added - sys.stdlib_module_names == {"ecjax"}, added
assert not jax._src.xla_bridge.backends_are_initialized()

import os
settings, variables = dict(jax.config.values), dict(os.environ)
import ecjax.api, ecjax.cli, ecjax.mdp
assert {name: jax.config.values[name] for name in settings} == settings
assert dict(os.environ) == variables
assert not jax._src.xla_bridge.backends_are_initialized()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
