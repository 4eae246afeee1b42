"""Learners as pure functions. Call a factory inside `vmap` to sweep any of its numbers."""

from ecjax.agents.actor_critic import DDPGState, ddpg, td3
from ecjax.agents.base import (
    BASELINE,
    CRITERIA,
    EXPECTED,
    SURROGATE,
    Agent,
    Criterion,
    Network,
    Transition,
)
from ecjax.agents.q_network import DDQNState, PQNState, ddqn, pqn
from ecjax.agents.q_table import TabularState, tabular

__all__ = [
    "BASELINE",
    "CRITERIA",
    "EXPECTED",
    "SURROGATE",
    "Agent",
    "Criterion",
    "DDPGState",
    "DDQNState",
    "Network",
    "PQNState",
    "TabularState",
    "Transition",
    "ddpg",
    "ddqn",
    "pqn",
    "tabular",
    "td3",
]
