"""Finite MDPs, and the surrogate MDP that has the noise built in."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ecjax import exploration


class MDP(NamedTuple):
    """Each state lists the K states that it can lead to, so sparse models stay small.

    Where an action's probabilities sum to less than 1, the rest ends the episode.
    """

    successors: Any
    """`[S, K]`."""
    probabilities: Any
    """`[S, A, K]`."""
    rewards: Any
    """Expected rewards, `[S, A]`."""
    gamma: Any


def from_arrays(transitions: ArrayLike, rewards: ArrayLike, gamma: ArrayLike) -> MDP:
    """An MDP from `transitions` `[S, A, S]`, `rewards` `[S, A]` and a discount below 1."""
    shape = np.shape(rewards)
    if len(shape) != 2:
        raise ValueError(f"rewards must have shape [S, A], got {shape}")
    exploration.check_shape("transitions", transitions, (*shape, shape[0]))
    given = transitions, rewards, gamma
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(given)):
        return MDP(_all_states(shape[0]), *map(jnp.asarray, given))

    # NumPy keeps the full precision for a later float64 solve.
    probabilities, gains, discount = (np.asarray(value, np.float64) for value in given)
    if not (np.all(probabilities >= 0) and np.all(probabilities.sum(-1) <= 1 + 1e-5)):
        raise ValueError("transitions[s, a] must hold probabilities that sum to at most 1")
    if not np.all(np.isfinite(gains)):
        raise ValueError("rewards must be finite")
    if not 0 <= discount < 1:
        raise ValueError(f"gamma must lie in [0, 1), got {gamma}")
    return MDP(_all_states(shape[0]), probabilities, gains, discount)


def mixture(policy: ArrayLike, alpha: ArrayLike, base_policy: ArrayLike | None = None) -> Array:
    """The policy `[S, A]` as executed: (1 − α) π + α π0.

    Here and throughout, `alpha` is a scalar or `[S]`, and `base_policy` is `[A]` or `[S, A]`,
    uniform by default.
    """
    return exploration.mixture_policy(jnp.asarray(policy, float), alpha, base_policy)


def surrogate(mdp: MDP, alpha: ArrayLike, base_policy: ArrayLike | None = None) -> MDP:
    """The MDP with r_α = (1 − α) r + α r^π0 and P_α = (1 − α) P + α P^π0.

    A policy's value there is the value of its α-mixture in `mdp`.
    """

    def under_noise(values: Array) -> Array:
        return mix_actions(values, alpha, base_policy)

    probabilities = jax.vmap(under_noise, 2, 2)(jnp.asarray(mdp.probabilities))
    return mdp._replace(probabilities=probabilities, rewards=under_noise(jnp.asarray(mdp.rewards)))


def mix_actions(values: Array, alpha: ArrayLike, base_policy: ArrayLike | None) -> Array:
    """What choosing each action is worth, `[S, A]`, given what executing each is worth."""
    # With no weight on any choice, the mixture is α π0.
    noise = mixture(jnp.zeros_like(values), alpha, base_policy)
    kept = 1 - jnp.broadcast_to(jnp.asarray(alpha), len(values))[:, None]
    return kept * values + jnp.sum(noise * values, axis=1, keepdims=True)


def _all_states(count: int) -> np.ndarray:
    return np.broadcast_to(np.arange(count, dtype=np.int32), (count, count))
