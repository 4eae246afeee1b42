"""What the loop requires of an agent's results. These checks run only while it is traced."""

from typing import Any

import jax
import jax.numpy as jnp

from ecjax.agents.base import Metrics
from ecjax.errors import InputError
from ecjax.exploration import Action
from ecjax.training.static_config import StaticConfig


def check_action(static: StaticConfig, action: Action, count: int) -> None:
    if not isinstance(action, Action):
        _refuse(static, "`act` gives no Action; make it with setup.acting")
    check_choice(static, action.chosen, count)
    check_choice(static, action.executed, count)


def check_choice(static: StaticConfig, actions: Any, count: int) -> None:
    example = static.example_transition().action.chosen
    wanted, is_whole = (count, *example.shape), static.spec.num_actions is not None
    if actions.shape != wanted or jnp.issubdtype(actions.dtype, jnp.integer) != is_whole:
        given = f"{actions.dtype}{list(actions.shape)}"
        _refuse(static, f"it chooses {given}; make it choose {example.dtype}{list(wanted)}")


def check_update(static: StaticConfig, before: Any, after: Any, metrics: Metrics) -> None:
    if len(set(map(jax.tree.structure, (before, after)))) > 1:
        _refuse(static, "`update` changes the structure of the state; keep that which `init` gives")
    for (path, old), new in zip(
        jax.tree.leaves_with_path(before), jax.tree.leaves(after), strict=True
    ):
        if (was := _kind(old)) != (now := _kind(new)):
            name = jax.tree_util.keystr(path)
            _refuse(static, f"`update` turns state{name} from {was} into {now}; keep it as it is")
    declared = sorted(static.definition.metrics)
    if (given := sorted(metrics.keys() - {"error"})) != declared:
        _refuse(static, f"`update` reports {given}, but its `metrics` are {declared}; match them")
    for name in (name for name in declared if jnp.ndim(metrics[name])):
        _refuse(static, f"its metric {name} has shape {jnp.shape(metrics[name])}; report its mean")
    if static.settings.prioritized and "error" not in metrics:
        _refuse(static, "prioritized replay needs each step's `error`; use batch.report")


def _kind(array: Any) -> str:
    found = jax.typeof(array)
    return f"{found.dtype}{list(found.shape)}"


def _refuse(static: StaticConfig, reason: str) -> None:
    raise InputError(f"the agent {static.definition.name} cannot be used: {reason}")
