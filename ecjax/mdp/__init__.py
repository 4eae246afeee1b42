"""Exact theory for finite MDPs.

Every function is pure JAX, and can be jitted and vmapped, over α for one. They compute in JAX's
float type: wrap calls in `with jax.enable_x64():` for float64.
"""

from ecjax.mdp.bounds import (
    alpha_bias_bound,
    alpha_sensitivity_bound,
    gaussian_bias_bound,
    gaussian_sensitivity_bound,
    noise_cost,
)
from ecjax.mdp.gaussian import gaussian_mean, gaussian_surrogate
from ecjax.mdp.gridmap import GridMap
from ecjax.mdp.model import MDP, from_arrays, mixture, surrogate
from ecjax.mdp.solvers import (
    alpha_operator,
    evaluate,
    expected_q,
    greedy,
    optimal_operator,
    policy_iteration,
    policy_operator,
    q_values,
    surrogate_q,
    value_iteration,
)

__all__ = [
    "MDP",
    "GridMap",
    "alpha_bias_bound",
    "alpha_operator",
    "alpha_sensitivity_bound",
    "evaluate",
    "expected_q",
    "from_arrays",
    "gaussian_bias_bound",
    "gaussian_mean",
    "gaussian_sensitivity_bound",
    "gaussian_surrogate",
    "greedy",
    "mixture",
    "noise_cost",
    "optimal_operator",
    "policy_iteration",
    "policy_operator",
    "q_values",
    "surrogate",
    "surrogate_q",
    "value_iteration",
]
