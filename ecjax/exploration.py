"""Choose, then perturb: the two stages of acting under exploration noise.

Extra early exploration belongs in the *choice*. Every stored step is then a true sample of the
noisy task that the agent will finally face.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ecjax.platforms import computed_once, two_forms


class Action(NamedTuple):
    """An action before and after the noise."""

    chosen: Array
    executed: Array
    perturbed: Array | None = None
    """Discrete noise only: whether the base policy acted. Its draw may equal the choice."""


def choose_discrete(key: Array, greedy: Array, num_actions: int, explore: ArrayLike) -> Array:
    """Keep each greedy action `[...]`, or with probability `explore` pick one uniformly."""
    swap, uniform = _coin_and_uniform(key, greedy.shape, explore)
    return jnp.where(swap, _uniform_action(uniform, num_actions), greedy)


def perturb_discrete(
    key: Array,
    chosen: Array,
    num_actions: int,
    alpha: ArrayLike,
    base_policy: ArrayLike | None = None,
) -> Action:
    """Execute each chosen action `[...]`, or with probability α a draw from the base policy.

    `alpha` is a scalar or `[...]`. `base_policy` holds probabilities, `[A]` or `[..., A]`, and is
    uniform by default.
    """
    check_alpha(alpha, chosen.shape)
    perturbed, uniform = _coin_and_uniform(key, chosen.shape, alpha)
    if base_policy is None:
        drawn = _uniform_action(uniform, num_actions)
    else:
        drawn = categorical(uniform, checked_base_policy(base_policy, (*chosen.shape, num_actions)))
    return Action(chosen, jnp.where(perturbed, drawn, chosen), perturbed)


def mixture_policy(policy: Array, alpha: ArrayLike, base_policy: ArrayLike | None = None) -> Array:
    """The probabilities `[..., A]` with which actions are executed: (1 − α) π + α π0."""
    check_alpha(alpha, policy.shape[:-1])
    alpha = jnp.broadcast_to(jnp.asarray(alpha), policy.shape[:-1])[..., None]
    base = (
        1 / policy.shape[-1]
        if base_policy is None
        else checked_base_policy(base_policy, policy.shape)
    )
    return (1 - alpha) * policy + alpha * base


def greedy_policy(q: Array, tolerance: ArrayLike = 0.0) -> Array:
    """Probabilities `[..., A]`, split evenly among the actions within `tolerance` of the best."""
    best = q >= jnp.max(q, axis=-1, keepdims=True) - tolerance
    return best / jnp.sum(best, axis=-1, keepdims=True, dtype=q.dtype)


def greedy_action(key: Array, q: Array) -> Array:
    """The best action `[...]` of `q` `[..., A]`, with ties broken at random."""
    best = q == jnp.max(q, axis=-1, keepdims=True)
    return categorical(jax.random.uniform(key, q.shape[:-1], jnp.float32), best)


def choose_continuous(
    key: Array, mean: Array, explore: ArrayLike, *, low: ArrayLike, high: ArrayLike
) -> Array:
    """Keep each action `[..., D]`, or with probability `explore` pick one uniformly in bounds."""
    uniform = jax.random.uniform(key, (*mean.shape[:-1], mean.shape[-1] + 1), mean.dtype)
    low, high = (per_dimension("a bound", bound, mean) for bound in (low, high))
    swap = uniform[..., 0] < explore
    return jnp.where(swap[..., None], low + (high - low) * uniform[..., 1:], mean)


def perturb_gaussian(
    key: Array, chosen: Array, sigma: ArrayLike, *, low: ArrayLike, high: ArrayLike
) -> Action:
    """Execute clip(chosen + σ·N(0, I)). `sigma` and the bounds: scalars, `[D]` or `[..., D]`."""
    return Action(chosen, gaussian_draws(key, chosen, sigma, 1, low=low, high=high)[0])


def gaussian_draws(
    key: Array, mean: Array, sigma: ArrayLike, count: int, *, low: ArrayLike, high: ArrayLike
) -> Array:
    """`count` independent draws of clip(mean + σ·N(0, I)), shaped `[count, ..., D]`."""
    if mean.ndim == 0:
        raise ValueError("a continuous action needs a last axis, even of length 1")
    if _is_plain(sigma) and not np.all(np.asarray(sigma) >= 0):
        raise ValueError(f"sigma must not be negative or NaN, got {sigma}")
    sigma = per_dimension("sigma", sigma, mean)[None]
    low, high = (per_dimension("a bound", bound, mean)[None] for bound in (low, high))
    # Drawn flat and held so, since a short last axis keeps a CPU from using its vectors.
    flat = jax.random.normal(key, (count * mean.size,), jnp.result_type(mean, float))
    noise = computed_once(flat).reshape(count, *mean.shape)
    return jnp.clip(mean[None] + sigma * noise, low, high)


def check_shape(name: str, array: ArrayLike, *allowed: tuple[int, ...]) -> None:
    """Refuse a shape that could only broadcast by accident."""
    if np.shape(array) not in allowed:
        wanted = " or ".join(map(str, dict.fromkeys(allowed)))
        raise ValueError(f"{name} has shape {np.shape(array)}, but must have shape {wanted}")


def _is_plain(value: object) -> bool:
    """Whether a value can be checked without waiting for a device."""
    return isinstance(value, int | float | np.ndarray | np.number)


def check_alpha(alpha: ArrayLike, batch_shape: tuple[int, ...]) -> None:
    check_shape("alpha", alpha, batch_shape, ())
    if _is_plain(alpha) and not np.all((np.asarray(alpha) >= 0) & (np.asarray(alpha) <= 1)):
        raise ValueError(f"alpha must lie in [0, 1], got {alpha}")


def checked_base_policy(probabilities: ArrayLike, shape: tuple[int, ...]) -> Array:
    check_shape("base_policy", probabilities, shape, shape[-1:])
    if not any(isinstance(leaf, Array) for leaf in jax.tree.leaves(probabilities)):
        plain = np.asarray(probabilities)
        if np.any(plain < 0) or not np.allclose(plain.sum(-1), 1, atol=1e-4):
            raise ValueError("base_policy must hold probabilities that sum to 1, not logits")
    return jnp.broadcast_to(jnp.asarray(probabilities), shape)


def per_dimension(name: str, value: ArrayLike, action: Array) -> Array:
    check_shape(name, value, (), action.shape[-1:], action.shape)
    return jnp.broadcast_to(jnp.asarray(value, jnp.result_type(action, float)), action.shape)


def _coin_and_uniform(key: Array, shape: tuple[int, ...], chance: ArrayLike) -> tuple[Array, Array]:
    coin, uniform = jax.random.uniform(key, (2, *shape), jnp.float32)
    return coin < chance, uniform


def _uniform_action(uniform: Array, num_actions: int) -> Array:
    return (uniform * num_actions).astype(jnp.int32)


def categorical(uniform: Array, weights: Array) -> Array:
    """The index `[...]` that a uniform draw picks among `weights` `[..., A]`. Zeros never win."""
    weights = weights.astype(jnp.float32)
    if weights.shape[-1] <= 64:
        starts = _sums_before(weights)
    else:
        starts = jnp.cumsum(jnp.roll(weights.at[..., -1].set(0), 1, axis=-1), axis=-1)
    total = starts[..., -1:] + weights[..., -1:]
    reached = (starts <= uniform[..., None] * total) & (weights > 0)
    index = jax.lax.broadcasted_iota(jnp.int32, reached.shape, reached.ndim - 1)
    return jnp.max(jnp.where(reached, index, 0), axis=-1)


def _sums_as_product(weights: Array) -> Array:
    earlier = np.tri(weights.shape[-1], k=-1, dtype=np.float32).T
    return jnp.dot(weights, earlier, precision="highest")


def _sums_term_by_term(weights: Array) -> Array:
    index = jax.lax.broadcasted_iota(jnp.int32, weights.shape, weights.ndim - 1)
    terms = (jnp.where(index > at, weights[..., at, None], 0) for at in range(weights.shape[-1]))
    return functools.reduce(jnp.add, terms)


# A CPU takes a short running sum much faster as a product. On an accelerator, terms fuse.
_sums_before = two_forms(_sums_as_product, _sums_term_by_term)
