"""TD3 (Fujimoto, van Hoof and Meger, 2018): DDPG with twin critics, a delay and smoothing."""

import dataclasses
from functools import partial
from typing import Any

from ecjax.agents import critics
from ecjax.agents.ddpg import DDPG, ddpg

PUBLISHED: dict[str, Any] = {
    "twin_critics": True,
    "actor_period": 2,
    "smoothing": 0.2,
    "tau": 0.005,
}

td3 = partial(ddpg, **PUBLISHED)

TD3 = dataclasses.replace(
    DDPG,
    name="td3",
    # ddpg's small networks, with the rates that are usual for TD3.
    defaults=critics.DEFAULTS
    | PUBLISHED
    | {
        "update_every": 1.0,
        "actor_learning_rate": 3e-4,
        "weight_penalty": 0.0,
        "warmup_steps": 10_000,
        "learning_starts": 1000,
    },
    family_defaults=critics.FAMILY_DEFAULTS,
)
