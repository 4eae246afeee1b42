"""What noise can cost (bias), and what it saves when values are wrong (sensitivity)."""

import math

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from ecjax import exploration
from ecjax.mdp import solvers
from ecjax.mdp.model import MDP


def noise_cost(mdp: MDP, base_policy: ArrayLike | None = None) -> Array:
    """L(s) = v*(s) − (T^π0 v*)(s): the cost of letting the base policy act once."""
    v = solvers.value_iteration(mdp)
    return v - solvers.alpha_operator(mdp, v, 1.0, base_policy)


def alpha_bias_bound(mdp: MDP, alpha: ArrayLike, base_policy: ArrayLike | None = None) -> Array:
    """Theorem 4's first term, which bounds v* − v*_α: max_s α(s) L(s) / (1 − γ)."""
    exploration.check_shape("alpha", alpha, (), mdp.rewards.shape[:1])
    return jnp.max(jnp.asarray(alpha) * noise_cost(mdp, base_policy)) / (1 - mdp.gamma)


def alpha_sensitivity_bound(alpha: ArrayLike, delta: ArrayLike, gamma: ArrayLike) -> Array:
    """Theorem 4's second term, for a constant α: 2 (1 − α) γ δ / (1 − γ).

    It bounds the further loss from acting greedily on values that are off by at most δ.
    """
    exploration.check_shape("alpha", alpha, ())
    return jnp.divide(2 * (1 - alpha) * gamma * delta, 1 - gamma)


def gaussian_bias_bound(
    sigma: ArrayLike,
    *,
    reward_lipschitz: ArrayLike,
    transition_lipschitz: ArrayLike,
    max_reward: ArrayLike,
    gamma: ArrayLike,
) -> Array:
    """Theorem 8's bias: √(2/π) L ‖σ‖₁ / (1 − γ)², with L = (1 − γ) L_r + γ L_p R_max.

    `sigma` has one entry per action dimension. L_r and L_p are Lipschitz constants in ‖a − b‖₁, of
    r and of Σ|p(·|s, a) − p(·|s, b)|. The paper prints ½ for √(2/π), which is too small: one state
    with r = max(0, 1 − |a|) exceeds it.
    """
    lipschitz = (1 - gamma) * reward_lipschitz + gamma * transition_lipschitz * max_reward
    return jnp.sum(_vector(sigma)) * math.sqrt(2 / math.pi) * lipschitz / (1 - gamma) ** 2


def gaussian_sensitivity_bound(
    sigma: ArrayLike,
    best_means: ArrayLike,
    used_means: ArrayLike,
    delta: ArrayLike,
    gamma: ArrayLike,
) -> Array:
    """Theorem 8's sensitivity: γ δ min(max_s ‖μ*(s) − μ̂(s)‖_{σ⁻²}, 2) / (1 − γ).

    The means are `[S, D]`. The paper has a further ½ inside the minimum, which does not follow
    from Pinsker's inequality.
    """
    sigma, best_means = _vector(sigma), jnp.asarray(best_means)
    exploration.check_shape("best_means", best_means, (len(best_means), len(sigma)))
    exploration.check_shape("used_means", used_means, best_means.shape)
    apart = best_means - jnp.asarray(used_means)
    distance = jnp.linalg.norm(jnp.where(apart == 0, 0, apart / sigma[None]), axis=1)
    return jnp.minimum(jnp.max(distance), 2) * gamma * delta / (1 - gamma)


def _vector(sigma: ArrayLike) -> Array:
    sigma = jnp.asarray(sigma)
    if sigma.ndim != 1:
        raise ValueError("sigma must have one entry per action dimension, such as [0.2]")
    return sigma
