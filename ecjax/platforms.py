"""Code whose best form differs between a CPU and an accelerator.

A sweep says which of the two it is tracing for. Anywhere else both forms are traced, and JAX keeps
the one for the device that it lowers to.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ecjax.errors import InputError

accelerated = jax.make_user_context(None)
"""Inside `with accelerated(True):` or `with accelerated(False):`, only that form is traced."""


def is_accelerator(device: Any) -> bool:
    return device.platform != "cpu"


def host_device() -> Any:
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        raise InputError(
            "grids and host replay need JAX's CPU back end too; add it: JAX_PLATFORMS=cuda,cpu"
        ) from None


def two_forms(on_cpu: Callable[..., Any], elsewhere: Callable[..., Any]) -> Callable[..., Any]:
    """One function from two that take the same arrays and give the same result."""
    # Without `jit`, each eager call would compile anew.
    either = jax.jit(functools.partial(jax.lax.platform_dependent, cpu=on_cpu, default=elsewhere))
    forms: dict[bool | None, Callable[..., Any]] = {None: either, False: on_cpu, True: elsewhere}
    return lambda *arrays: forms[accelerated.value](*arrays)


def _through_a_branch(tree: Any) -> Any:
    """XLA drops barriers just before it fuses, but by then it no longer removes this branch."""
    zeros = functools.partial(jax.tree.map, jnp.zeros_like)
    return jax.lax.cond(jax.lax.optimization_barrier(True), lambda tree: tree, zeros, tree)


computed_once = two_forms(_through_a_branch, lambda tree: tree)
"""Keeps a CPU from computing a value anew wherever it is used. On a GPU that would add kernels."""


def repeat(
    count: Array | int, most: int, turn: Callable[[Any, Any], Any], start: Any, unroll: int = 1
) -> Any:
    """Apply `turn(index, carry)` `count` times, where `count` is at most `most`.

    A loop of unknown length makes the host wait for an accelerator at every turn. So if `count` is
    traced, an accelerator takes `most` turns and discards the spare ones. `unroll` applies only to
    a known `count`.
    """
    if isinstance(count, int):
        if count <= 1:
            return turn(0, start) if count else start
        return jax.lax.fori_loop(0, count, turn, start, unroll=unroll)

    def masked(start: Any) -> Any:
        def maybe(index: Any, carry: Any) -> Any:
            keep = functools.partial(jnp.where, index < count)
            return jax.tree.map(keep, turn(index, carry), carry)

        return repeat(most, most, maybe, start)

    # Even for zero or one turns: a loop leaves its carry in place, where a `cond` would copy it.
    return two_forms(functools.partial(jax.lax.fori_loop, 0, count, turn), masked)(start)
