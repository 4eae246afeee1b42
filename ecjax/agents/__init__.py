"""Agents as pure functions, and their definitions for sweeps.

A factory such as `ddqn` gives the functions; call it inside `vmap` to sweep any of its numbers. A
definition such as `DDQN` is what `agent=` takes. Importing one here makes it a built-in agent.
"""

from ecjax.agents.base import (
    BASELINE,
    CRITERIA,
    EXPECTED,
    SURROGATE,
    Agent,
    Criterion,
    Transition,
)
from ecjax.agents.ddpg import DDPG, DDPGState, ddpg
from ecjax.agents.ddqn import DDQN, DDQNState, ddqn
from ecjax.agents.definition import Definition, Setup
from ecjax.agents.pqn import PQN, PQNState, pqn
from ecjax.agents.sac import SAC, SACState, sac
from ecjax.agents.tabular import TABULAR, TabularState, tabular
from ecjax.agents.td3 import TD3, td3
from ecjax.config.declaring import Setting
from ecjax.network_adapters import Network, from_equinox, from_nnx
from ecjax.trainer import Trainer, soft_update, target_copy

BUILT_IN = {each.name: each for each in list(globals().values()) if isinstance(each, Definition)}
DEFAULT = {"discrete": DDQN, "continuous": DDPG}
