"""The settings that a table must show, so that no two of its rows differ unseen."""

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ecjax.config.declaring import Setting

# How a run is measured changes nothing that it learns.
WITHOUT_EFFECT = ("log_every", "test_every", "track", "noisy_episodes")
BY_TASK = ("time_limit", "conv", "channels", "normalize_obs")
"""Their defaults follow the task itself."""
OPTIONAL = ("network", "actor_network", "critic_network", "base_policy")
"""Like add-ons, these have a meaning when they are left out."""

Variants = Sequence[dict[str, Any]]


def shown(
    variants: Variants,
    tasks: Sequence[dict[str, Any]],
    axes: Iterable[str],
    declared: Mapping[str, Setting],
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
    found = {name for same in same_kind.values() for name in varying(same, declared)} - set(BY_TASK)
    found |= {name for same in same_task.values() for name in varying(same, declared)}
    named = {*axes, *found.difference(WITHOUT_EFFECT)}
    return [name for name in declared if name in named]


def varying(variants: Variants, declared: Mapping[str, Setting]) -> set[str]:
    """The settings that take several values where they apply."""
    unset = {n: each.default for n, each in declared.items() if each.add_on or n in OPTIONAL}
    first: dict[str, Any] = {}
    return {
        name
        for variant in variants
        for name, value in (unset | variant).items()
        if first.setdefault(name, value) != value
    }
