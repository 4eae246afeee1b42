"""Exploration-conscious TD errors and actor losses.

Every function is pure, works on one transition or on any leading batch axes, and returns one
number per transition. Sequences lead with the time axis. `_tm1` marks the state acted in and `_t`
the state reached.

The TD errors are target − q with the target's gradient stopped: square them to get a loss.
`discount_t` is γ(1 − terminated), so a time limit leaves it at γ. Noise levels are those that the
final policy will be played with, not an annealed ε.

The noise-blind baseline is the surrogate form given the *executed* action.
"""

from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from ecjax import exploration
from ecjax.platforms import two_forms

Critic = Callable[[Array], Array]
"""Maps actions `[..., D]` to values `[...]`, with parameters and observations already bound."""


def expected_q_learning(
    q_tm1: ArrayLike,
    a_executed: ArrayLike,
    r_t: ArrayLike,
    discount_t: ArrayLike,
    q_t_value: ArrayLike,
    q_t_selector: ArrayLike,
    alpha: ArrayLike,
    base_policy: ArrayLike | None = None,
) -> Array:
    """TD error of expected α-Q-learning, with double-Q selection.

    With a* = argmax `q_t_selector` and Q = `q_t_value`::

        r + discount · [(1 − α) Q(a*) + α Σ_b π0(b) Q(b)] − q_tm1[a_executed]

    Args:
        q_tm1: Online values in the state acted in, `[..., A]`.
        a_executed: The action that the environment received, after the noise, `[...]`.
        r_t: Reward, `[...]`.
        discount_t: γ(1 − terminated), `[...]` or a scalar.
        q_t_value: Values in the next state to bootstrap from (the target network's), `[..., A]`.
        q_t_selector: Values in the next state that pick a* (the online network's), `[..., A]`.
        alpha: The final noise level in the *next* state, `[...]` or a scalar.
        base_policy: π0 in the next state as probabilities, not logits, `[A]` or `[..., A]`.
            Uniform by default.

    Returns:
        The error, `[...]`, still to be squared. An action out of range gives NaN.

    Example:
        >>> q = jnp.array([0.0, 4.0])
        >>> float(expected_q_learning(q, 0, 1.0, 0.5, q, q, alpha=0.5))
        2.5
    """
    exploration.check_shape("q_t_value", jnp.asarray(q_t_value), jnp.asarray(q_tm1).shape)
    v_t = mixture_value(q_t_value, q_t_selector, alpha, base_policy)
    return _td_error(action_value(q_tm1, a_executed), r_t, discount_t, v_t)


def surrogate_q_learning(
    q_tm1: ArrayLike,
    a_chosen: ArrayLike,
    r_t: ArrayLike,
    discount_t: ArrayLike,
    q_t_value: ArrayLike,
    q_t_selector: ArrayLike,
) -> Array:
    """TD error of surrogate α-Q-learning, with double-Q selection.

    ::

        r + discount · q_t_value[argmax q_t_selector] − q_tm1[a_chosen]

    `a_chosen` is the action that the agent picked *before* the noise, while the reward and the
    next state are those that followed the executed action. The noise is thereby part of the
    environment, and α does not appear. Other arguments are as in `expected_q_learning`.

    Returns:
        The error, `[...]`, still to be squared. Huber loss in place of the square discounts the
        rare falls that this error has to average.
    """
    exploration.check_shape("q_t_value", jnp.asarray(q_t_value), jnp.asarray(q_tm1).shape)
    v_t = _pick(*_greedy(q_t_value, q_t_selector))
    return _td_error(action_value(q_tm1, a_chosen), r_t, discount_t, v_t)


def mixture_value(
    q_value: ArrayLike,
    q_selector: ArrayLike,
    alpha: ArrayLike,
    base_policy: ArrayLike | None = None,
) -> Array:
    """A state's value under α-noise: (1 − α) Q(argmax `q_selector`) + α Σ_b π0(b) Q(b)."""
    q_value, greedy = _greedy(q_value, q_selector)
    exploration.check_alpha(alpha, greedy.shape)
    if base_policy is None:
        drawn = _row_mean(q_value)
    else:
        shares = exploration.checked_base_policy(base_policy, q_value.shape)
        drawn = jnp.sum(_share_of(shares, q_value), axis=-1)
    alpha = jnp.asarray(alpha)
    return _share_of(1 - alpha, _pick(q_value, greedy)) + _share_of(alpha, drawn)


def action_value(q: ArrayLike, action: ArrayLike) -> Array:
    """`q` `[..., A]` at `action` `[...]`, or NaN for an action out of range."""
    q, action = jnp.asarray(q), jnp.asarray(action)
    exploration.check_shape("the action", action, q.shape[:-1])
    chex.assert_type(action, int, custom_message="actions must be integers")
    action = action.astype(jnp.int32)
    return jnp.where((action >= 0) & (action < q.shape[-1]), _pick(q, action), jnp.nan)


def lambda_returns(
    r_t: ArrayLike, discount_t: ArrayLike, v_t: ArrayLike, lambda_t: ArrayLike
) -> Array:
    """λ-returns of a sequence, `[T, ...]`: G_t = r_t + discount_t [(1 − λ_t) v_t + λ_t G_{t+1}].

    The last step bootstraps from its `v_t` alone. `discount_t` and `lambda_t` may be scalars. Set
    `lambda_t` to 0 where step t ends an episode, *time limits included*, and where step t + 1
    leaves the policy being valued.
    """
    r_t, v_t = jnp.asarray(r_t), jnp.asarray(v_t)
    exploration.check_shape("the next state's value", v_t, r_t.shape)
    discount_t = _along(r_t, "discount_t", discount_t)
    lambda_t = _along(r_t, "lambda_t", lambda_t).at[-1].set(0)

    def step_back(later: Array, step: tuple[Array, ...]) -> tuple[Array, Array]:
        reward, discount, value, weight = step
        total = reward + discount * ((1 - weight) * value + weight * later)
        return total, total

    steps = r_t, discount_t, v_t, lambda_t
    end = jnp.zeros(r_t.shape[1:], jnp.result_type(*steps, float))
    return jax.lax.scan(step_back, end, steps, reverse=True)[1]


def expected_q_lambda(
    q_tm1: ArrayLike,
    a_executed: ArrayLike,
    r_t: ArrayLike,
    discount_t: ArrayLike,
    q_t: ArrayLike,
    lambda_t: ArrayLike,
    alpha: ArrayLike,
    base_policy: ArrayLike | None = None,
) -> Array:
    """Errors of expected α-Q(λ) along a sequence, `[T, ...]`, still to be squared.

    They are `lambda_returns` with `mixture_value` as the bootstrap, less `q_tm1[a_executed]`. The
    arguments are in the order of `rlax.q_lambda`, and otherwise as in `expected_q_learning`.
    """
    returns = lambda_returns(r_t, discount_t, mixture_value(q_t, q_t, alpha, base_policy), lambda_t)
    exploration.check_shape("q_t", jnp.asarray(q_t), jnp.asarray(q_tm1).shape)
    return jax.lax.stop_gradient(returns) - action_value(q_tm1, a_executed)


def surrogate_q_lambda(
    q_tm1: ArrayLike,
    a_chosen: ArrayLike,
    r_t: ArrayLike,
    discount_t: ArrayLike,
    q_t: ArrayLike,
    lambda_t: ArrayLike,
) -> Array:
    """Errors of surrogate α-Q(λ): `lambda_returns` from max `q_t`, less `q_tm1[a_chosen]`.

    Given the executed action this is the baseline, which is noise-blind only if `lambda_t` is 0
    wherever the next executed action is not greedy. Uncut, it learns the expected q at noise λε.
    """
    return expected_q_lambda(q_tm1, a_chosen, r_t, discount_t, q_t, lambda_t, 0.0)


def n_step_reward(
    r_t: ArrayLike, discount_t: ArrayLike, counted_t: ArrayLike = True
) -> tuple[Array, Array]:
    """Fold n steps, `[n, ...]`, into the `r_t` and `discount_t` of any one-step error here.

    The reward is Σ_k r_k Π_{j<k} discount_j, and the discount is Π_k discount_k. Both stop before
    the first step whose `counted_t` is false. Bootstrap from the state that the last counted step
    reached. Count no step past a time limit, nor, for a noise-blind baseline, a later step whose
    executed action was not greedy.
    """
    r_t = jnp.asarray(r_t)
    steps = r_t, _along(r_t, "discount_t", discount_t), _along(r_t, "counted_t", counted_t)
    reward = jnp.zeros(r_t.shape[1:], jnp.result_type(r_t, float))
    discount, going = jnp.ones_like(reward), jnp.ones_like(reward, bool)
    for step_reward, step_discount, counted in zip(*steps, strict=True):
        going &= counted.astype(bool)
        reward += jnp.where(going, discount * step_reward, 0)
        discount *= jnp.where(going, step_discount, 1)
    return reward, discount


def smoothed_q(
    q_fn: Critic,
    mean: ArrayLike,
    sigma: ArrayLike,
    key: Array,
    *,
    low: ArrayLike,
    high: ArrayLike,
    num_samples: int = 10,
) -> Array:
    """The value of an action under clipped Gaussian noise: mean_j q(clip(mean + σ n_j)).

    Args:
        q_fn: Maps actions shaped like `mean` to values `[...]`. It is vmapped over the draws.
        mean: The chosen action, `[..., D]`. Gradients flow through it.
        sigma: Standard deviation, in the action's units: a scalar, `[D]` or `[..., D]`.
        key: A fresh random key. Each transition gets draws of its own.
        low: Lower bound of the action, shaped as `sigma` may be.
        high: Upper bound.
        num_samples: Number of draws.

    Returns:
        The estimate, `[...]`.
    """
    if num_samples < 1:
        raise ValueError(f"num_samples must be at least 1, got {num_samples}")
    mean = jnp.asarray(mean)
    draws = exploration.gaussian_draws(key, mean, sigma, num_samples, low=low, high=high)
    return jnp.mean(jax.vmap(lambda action: _critic_value(q_fn, action))(draws), axis=0)


def smooth_target_action(
    mean_t: ArrayLike,
    smoothing: ArrayLike,
    limit: ArrayLike,
    key: Array,
    *,
    low: ArrayLike,
    high: ArrayLike,
) -> Array:
    """TD3's target smoothing: clip(mean_t + clip(smoothing · N(0, I), ±limit)), `[..., D]`.

    It is a regulariser, not the noise that is played. Pass the result as `mean_t` to either
    critic error; the expected one then averages over σ around it.
    """
    mean_t = jnp.asarray(mean_t)
    reach = exploration.per_dimension("limit", limit, mean_t)
    low, high = (exploration.per_dimension("a bound", bound, mean_t) for bound in (low, high))
    low, high = jnp.clip(mean_t - reach, low, high), jnp.clip(mean_t + reach, low, high)
    return exploration.perturb_gaussian(key, mean_t, smoothing, low=low, high=high).executed


def lower_critic(first: Critic, second: Critic) -> Critic:
    """TD3's target critic: at each action, the lower of two critics' values."""
    return lambda action: jnp.minimum(_critic_value(first, action), _critic_value(second, action))


def expected_critic_error(
    q_tm1_fn: Critic,
    a_executed: ArrayLike,
    r_t: ArrayLike,
    discount_t: ArrayLike,
    q_t_fn: Critic,
    mean_t: ArrayLike,
    sigma: ArrayLike,
    key: Array,
    *,
    low: ArrayLike,
    high: ArrayLike,
    num_samples: int = 10,
) -> Array:
    """TD error of the expected σ-DDPG critic.

    ::

        r + discount · mean_j q_t_fn(clip(mean_t + σ n_j)) − q_tm1_fn(a_executed)

    Args:
        q_tm1_fn: The online critic in the state acted in.
        a_executed: The action after noise and clipping, `[..., D]`.
        r_t: Reward, `[...]`.
        discount_t: γ(1 − terminated), `[...]` or a scalar.
        q_t_fn: The target critic in the next state.
        mean_t: The target actor's action in the next state, `[..., D]`.
        sigma, key, low, high, num_samples: As in `smoothed_q`.

    Returns:
        The error, `[...]`, still to be squared.
    """
    v_t = smoothed_q(q_t_fn, mean_t, sigma, key, low=low, high=high, num_samples=num_samples)
    return _td_error(_critic_value(q_tm1_fn, a_executed), r_t, discount_t, v_t)


def surrogate_critic_error(
    q_tm1_fn: Critic,
    a_chosen: ArrayLike,
    r_t: ArrayLike,
    discount_t: ArrayLike,
    q_t_fn: Critic,
    mean_t: ArrayLike,
) -> Array:
    """TD error of the surrogate σ-DDPG critic: r + discount · q_t_fn(mean_t) − q_tm1_fn(a_chosen).

    `a_chosen` is the action *before* the noise. Other arguments are as in
    `expected_critic_error`, and the error is still to be squared.
    """
    v_t = _critic_value(q_t_fn, mean_t)
    return _td_error(_critic_value(q_tm1_fn, a_chosen), r_t, discount_t, v_t)


def expected_actor_loss(
    q_fn: Critic,
    mean: ArrayLike,
    sigma: ArrayLike,
    key: Array,
    *,
    low: ArrayLike,
    high: ArrayLike,
    num_samples: int = 10,
) -> Array:
    """Actor loss for an expected critic: −mean_j q_fn(clip(mean + σ n_j)), shaped `[...]`.

    Average it, and differentiate with respect to the actor's parameters only. Arguments are as
    in `smoothed_q`.
    """
    return -smoothed_q(q_fn, mean, sigma, key, low=low, high=high, num_samples=num_samples)


def surrogate_actor_loss(q_fn: Critic, mean: ArrayLike) -> Array:
    """Actor loss for a surrogate or baseline critic: −q_fn(mean), shaped `[...]`.

    Average it, and differentiate with respect to the actor's parameters only.
    """
    return -_critic_value(q_fn, mean)


def _greedy(q_value: ArrayLike, q_selector: ArrayLike) -> tuple[Array, Array]:
    q_value, q_selector = jnp.asarray(q_value), jnp.asarray(q_selector)
    exploration.check_shape("q_t_selector", q_selector, q_value.shape)
    return q_value, jnp.argmax(q_selector, axis=-1)


def _gather(q: Array, action: Array) -> Array:
    return jnp.take_along_axis(q, action[..., None], axis=-1, mode="clip")[..., 0]


def _masked_sum(q: Array, action: Array) -> Array:
    is_picked = jax.nn.one_hot(action, q.shape[-1], dtype=bool)
    return jnp.sum(jnp.where(is_picked, q, 0), axis=-1, dtype=q.dtype)


def _mean_as_product(q: Array) -> Array:
    return jnp.dot(
        q, jnp.full(q.shape[-1], 1 / q.shape[-1], jnp.result_type(q, float)), precision="highest"
    )


# On an accelerator the mask and its gradient fuse with the work around them.
_pick = two_forms(_gather, _masked_sum)
# On a CPU a product is faster than a sum along short rows.
_row_mean = two_forms(_mean_as_product, lambda q: jnp.mean(q, axis=-1))


def _share_of(share: Array, value: Array) -> Array:
    """An action that is never played may be masked with -inf."""
    return share * jnp.where((share == 0) & ~jnp.isfinite(value), 0, value)


def _along(r_t: Array, name: str, value: ArrayLike) -> Array:
    """One value for each step of a sequence."""
    if r_t.ndim == 0:
        raise ValueError("a sequence needs a leading time axis")
    exploration.check_shape(name, jnp.asarray(value), r_t.shape, ())
    return jnp.broadcast_to(jnp.asarray(value), r_t.shape)


def _critic_value(q_fn: Critic, action: ArrayLike) -> Array:
    action = jnp.asarray(action)
    value = q_fn(action)
    exploration.check_shape("the critic's output", value, action.shape[:-1])
    return value


def _td_error(q_tm1: Array, r_t: ArrayLike, discount_t: ArrayLike, v_t: Array) -> Array:
    r_t, discount_t = jnp.asarray(r_t), jnp.asarray(discount_t)
    exploration.check_shape("r_t", r_t, q_tm1.shape)
    exploration.check_shape("discount_t", discount_t, q_tm1.shape, ())
    exploration.check_shape("the next state's value", v_t, q_tm1.shape)
    return jax.lax.stop_gradient(r_t + discount_t * v_t) - q_tm1
