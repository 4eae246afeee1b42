"""Exploration-conscious reinforcement learning in JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from ecjax.errors import InputError

if TYPE_CHECKING:
    from ecjax.api import Results, evaluate, load_policy, resume, train

__version__ = "0.5.0"
__all__ = ["InputError", "Results", "evaluate", "load_policy", "resume", "train"]


def __getattr__(name: str) -> Any:
    # Loaded on use, so that `ecjax.losses` and `ecjax --help` stay light.
    if name in __all__:
        return getattr(importlib.import_module("ecjax.api"), name)
    raise AttributeError(f"module 'ecjax' has no attribute {name!r}")
