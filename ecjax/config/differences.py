"""The settings that a table must show, so that no two of its rows differ unseen."""

import collections
from collections.abc import Iterable, Sequence
from typing import Any

from ecjax.config.settings import SETTINGS

# When a run is measured changes nothing that it learns.
WITHOUT_EFFECT = ("log_every", "test_every")
BY_TASK = ("time_limit", "conv", "channels", "normalize_obs")
"""Their defaults follow the task itself."""
# For these, being left out is a value.
UNSET = {name: setting.default for name, setting in SETTINGS.items() if setting.add_on}
UNSET |= dict.fromkeys(("network", "actor_network", "critic_network", "base_policy"))


def shown(
    variants: Sequence[dict[str, Any]], tasks: Sequence[dict[str, Any]], axes: Iterable[str]
) -> list[str]:
    """The axes, and whatever else varies among runs that have the same defaults.

    `tasks` are the variants' `environments` in sweep.json.
    """
    same_task, same_kind = collections.defaultdict(list), collections.defaultdict(list)
    for variant, task in zip(variants, tasks, strict=True):
        same_task[variant["env"], variant["agent"]].append(variant)
        same_kind[task["spec"]["family"], task["details"]["library"], variant["agent"]].append(
            variant
        )
    found = {name for same in same_kind.values() for name in varying(same)} - set(BY_TASK)
    found |= {name for same in same_task.values() for name in varying(same)}
    named = {*axes, *found.difference(WITHOUT_EFFECT)}
    return [name for name in SETTINGS if name in named]


def varying(variants: Sequence[dict[str, Any]]) -> set[str]:
    """The settings that take several values where they apply."""
    first: dict[str, Any] = {}
    return {
        name
        for variant in variants
        for name, value in (UNSET | variant).items()
        if first.setdefault(name, value) != value
    }
