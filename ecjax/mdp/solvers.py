"""Bellman operators and exact solutions. Values are `[S]`; policies are probabilities, `[S, A]`.

Products are written as sums, since matrix units round to fewer bits on accelerators.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from ecjax import exploration
from ecjax.mdp.model import MDP, mix_actions, mixture

# Larger models are evaluated by iteration, which needs no S × S matrix.
MAX_DENSE_STATES = 400


def q_values(mdp: MDP, v: ArrayLike) -> Array:
    """r + γ P v, `[S, A]`."""
    exploration.check_shape("v", v, mdp.rewards.shape[:1])
    ahead = jnp.asarray(v)[mdp.successors][:, None]
    return mdp.rewards + mdp.gamma * jnp.sum(mdp.probabilities * ahead, axis=-1)


def policy_operator(mdp: MDP, policy: ArrayLike, v: ArrayLike) -> Array:
    """T^π v."""
    exploration.check_shape("policy", policy, mdp.rewards.shape)
    return jnp.sum(jnp.asarray(policy) * q_values(mdp, v), axis=-1)


def optimal_operator(mdp: MDP, v: ArrayLike) -> Array:
    """T v."""
    return jnp.max(q_values(mdp, v), axis=-1)


def alpha_operator(
    mdp: MDP, v: ArrayLike, alpha: ArrayLike, base_policy: ArrayLike | None = None
) -> Array:
    """T_α v = (1 − α) T v + α T^π0 v."""
    return jnp.max(mix_actions(q_values(mdp, v), alpha, base_policy), axis=-1)


def value_iteration(
    mdp: MDP, alpha: ArrayLike = 0.0, base_policy: ArrayLike | None = None
) -> Array:
    """v*_α, the best value under the noise, to the precision of the float type. v* at α = 0."""
    return _fixed_point(mdp, lambda v: alpha_operator(mdp, v, alpha, base_policy))


def policy_iteration(
    mdp: MDP, alpha: ArrayLike = 0.0, base_policy: ArrayLike | None = None
) -> tuple[Array, Array]:
    """v*_α, and a deterministic α-optimal policy as actions `[S]`."""
    states, actions = mdp.rewards.shape

    def improve(carry: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        _, choice, _, rounds = carry
        v = evaluate(mdp, jax.nn.one_hot(choice, actions, dtype=float), alpha, base_policy)
        q = q_values(mdp, v)
        # Keeping a choice that ties with the best stops rounding from cycling forever.
        keep = greedy(q, _rounding(q, 16))[jnp.arange(states), choice] > 0
        return v, jnp.where(keep, choice, jnp.argmax(q, axis=-1)), jnp.all(keep), rounds + 1

    start = jnp.zeros(states), jnp.zeros(states, int), jnp.bool_(False), jnp.int32(0)
    limit = states * actions + _sweeps_needed(mdp)
    v, choice, *_ = jax.lax.while_loop(lambda c: ~c[2] & (c[3] < limit), improve, start)
    return v, choice


def evaluate(
    mdp: MDP, policy: ArrayLike, alpha: ArrayLike = 0.0, base_policy: ArrayLike | None = None
) -> Array:
    """The exact value of a policy that is played under α-mixture noise."""
    exploration.check_shape("policy", policy, mdp.rewards.shape)
    played = mixture(policy, alpha, base_policy)
    rewards = jnp.sum(played * mdp.rewards, axis=1)
    onward = mdp.gamma * jnp.sum(played[:, :, None] * mdp.probabilities, axis=1)
    states = len(rewards)
    if states > MAX_DENSE_STATES:
        return _fixed_point(mdp, lambda v: rewards + jnp.sum(onward * v[mdp.successors], axis=1))
    system = jnp.eye(states).at[jnp.arange(states)[:, None], mdp.successors].add(-onward)
    with jax.default_matmul_precision("highest"):
        return jnp.linalg.solve(system, rewards)


def expected_q(mdp: MDP, alpha: ArrayLike, base_policy: ArrayLike | None = None) -> Array:
    """The value of *executing* each action, then playing α-optimally under the noise."""
    return q_values(mdp, value_iteration(mdp, alpha, base_policy))


def surrogate_q(mdp: MDP, alpha: ArrayLike, base_policy: ArrayLike | None = None) -> Array:
    """q*_α, the value of *choosing* each action: (1 − α) q + α Σ π0 q, with q the expected one."""
    return mix_actions(expected_q(mdp, alpha, base_policy), alpha, base_policy)


def greedy(q: ArrayLike, tolerance: ArrayLike | None = None) -> Array:
    """The greedy policy, split evenly among ties.

    Values tie within `tolerance`: by default 1e-9, or the rounding error if that is larger.
    """
    q = jnp.asarray(q, float)
    tolerance = jnp.maximum(1e-9, _rounding(q, 16)) if tolerance is None else tolerance
    return exploration.greedy_policy(q, tolerance)


def _rounding(values: Array, units: float) -> Array:
    return units * jnp.finfo(values.dtype).eps * jnp.max(jnp.abs(values))


def _sweeps_needed(mdp: MDP) -> Array:
    """Enough for a γ-contraction to shrink any error below the float type's precision."""
    return jnp.log(jnp.finfo(jnp.result_type(float)).eps / 4) / jnp.log(mdp.gamma) + 1


def _fixed_point(mdp: MDP, operator: Callable[[Array], Array]) -> Array:
    def sweep(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        v, _, count = carry
        new = operator(v)
        return new, jnp.all(new == v), count + 1

    start = jnp.zeros(mdp.rewards.shape[0]), jnp.bool_(False), jnp.int32(0)
    limit = _sweeps_needed(mdp)
    return jax.lax.while_loop(lambda c: ~c[1] & (c[2] < limit), sweep, start)[0]
