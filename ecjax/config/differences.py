"""The settings that a table must show, so that no two of its rows differ unseen."""

import collections
from collections.abc import Iterable, Sequence
from typing import Any

from ecjax.config.settings import SETTINGS

# When a run is measured changes nothing that it learns.
WITHOUT_EFFECT = ("log_every", "test_every")
# For these, being left out is a value.
UNSET = {name: setting.default for name, setting in SETTINGS.items() if setting.add_on}
UNSET |= dict.fromkeys(("network", "actor_network", "critic_network", "base_policy"))


def shown(
    variants: Sequence[dict[str, Any]], axes: Iterable[str], commands: Iterable[Any]
) -> list[str]:
    """The axes, what a `[[case]]` varied, and whatever else varies for one task and agent.

    `commands` are tables of the settings that users gave. Defaults that merely follow the task or
    the agent are left out.
    """
    by_case = {
        name for given in commands for case in (given or {}).get("case", []) for name in case
    }
    alike = collections.defaultdict(list)
    for variant in variants:
        alike[variant["env"], variant["agent"]].append(variant)
    found = by_case & varying(variants)
    found |= {name for same in alike.values() for name in varying(same)}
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
