"""The Gaussian surrogate of an MDP with finite states and a few action dimensions."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy import stats
from jax.typing import ArrayLike

from ecjax import exploration
from ecjax.mdp.model import MDP, from_arrays

MAX_NODES = 2_000_000
# The normal distribution has less than 1e-15 of its mass beyond this many deviations.
REACH = 8.0


def gaussian_mean(
    function: Callable[[Array], Any],
    mean: ArrayLike,
    sigma: ArrayLike,
    *,
    low: ArrayLike,
    high: ArrayLike,
    nodes: int = 64,
) -> Any:
    """E[function(clip(mean + σ·N(0, I)))] by quadrature. It is differentiable in `mean`.

    Each dimension gets Gauss-Legendre nodes between the bounds, and one node on each bound for the
    clipped mass, so clipping costs no accuracy. A kink in `function` calls for more `nodes`.

    Args:
        function: Maps one action `[D]` to a tree of arrays.
        mean: `[D]`.
        sigma: A scalar or `[D]`. Zero is allowed.
        low: A scalar or `[D]`, which may be infinite.
        high: Likewise.
        nodes: Per dimension. (nodes + 2)^D may be at most 2,000,000.
    """
    mean = jnp.asarray(mean, float)
    exploration.check_shape("mean", mean, (mean.size,))
    if (nodes + 2) ** mean.size > MAX_NODES:
        raise ValueError(
            f"{nodes} nodes in {mean.size} dimensions are over {MAX_NODES:,} points; lower nodes"
        )
    given = {"sigma": sigma, "low": low, "high": high}
    per_dimension = [exploration.per_dimension(name, value, mean) for name, value in given.items()]
    points, weights = jax.vmap(lambda *axis: _rule(nodes, *axis))(mean, *per_dimension)
    actions, shares = (
        jnp.stack(jnp.meshgrid(*rule, indexing="ij"), axis=-1).reshape(-1, mean.size)
        for rule in (points, weights)
    )
    weight = jnp.prod(shares, axis=1)
    values = jax.vmap(function)(actions)
    return jax.tree.map(lambda v: jnp.tensordot(weight, v, 1, precision="highest"), values)


def gaussian_surrogate(
    dynamics: Callable[[Array], tuple[Array, Array]],
    means: ArrayLike,
    sigma: ArrayLike,
    gamma: ArrayLike,
    *,
    low: ArrayLike,
    high: ArrayLike,
    nodes: int = 64,
) -> MDP:
    """The finite MDP whose actions are the given means, with r and P averaged over the noise.

    Args:
        dynamics: Maps one action `[D]` to its transitions `[S, S]` and rewards `[S]`.
        means: The actions that may be chosen, `[M, D]`.
        sigma, low, high, nodes: As in `gaussian_mean`.
        gamma: The discount.
    """

    def smoothed(mean: Array) -> tuple[Array, Array]:
        return gaussian_mean(dynamics, mean, sigma, low=low, high=high, nodes=nodes)

    transitions, rewards = jax.lax.map(smoothed, jnp.asarray(means, float))
    return from_arrays(transitions.swapaxes(0, 1), rewards.T, gamma)


def _rule(nodes: int, mean: Array, sigma: Array, low: Array, high: Array) -> tuple[Array, Array]:
    """Points and weights for one dimension."""
    # Bounds that the noise cannot reach stand in for infinite ones.
    reach = 2 * REACH * sigma + 1
    inner = jnp.clip(mean, low, high)
    near = jnp.stack([jnp.maximum(low, inner - reach), jnp.minimum(high, inner + reach)])
    edges = (near - mean) / jnp.where(sigma > 0, sigma, 1)
    start, stop = jnp.where(sigma > 0, jnp.clip(edges, -REACH, REACH), jnp.array([-REACH, REACH]))

    unit_points, unit_weights = np.polynomial.legendre.leggauss(nodes)
    half = (stop - start) / 2
    noise = jnp.concatenate([jnp.stack([start, stop]), start + half * (unit_points + 1)])
    tails = stats.norm.cdf(jnp.stack([start, -stop]))
    weights = jnp.concatenate([tails, half * unit_weights * stats.norm.pdf(noise[2:])])
    return jnp.clip(mean + sigma * noise, low, high), weights / jnp.sum(weights)
