"""Letting MJX's line search stop once it has converged, on a CPU.

To stay differentiable, MJX writes the search as a scan of fixed length whose spare turns change
nothing. Under vmap those turns are computed all the same, and can be most of a step. Nothing here
differentiates physics, so a while loop stands in, with the same result. On an accelerator that
would make the host wait at every turn, so there MJX is left as it is.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax

from ecjax import platforms

_tracing = threading.RLock()


@contextlib.contextmanager
def stopping_early() -> Iterator[None]:
    """Trace MJX's physics inside this. Outside it, MJX is as it was."""
    solver = sys.modules.get("mujoco.mjx._src.solver")
    applies = platforms.accelerated.value is False and hasattr(solver, "_while_loop_scan")
    patch: Any = mock.patch.object(solver, "_while_loop_scan", _search) if applies else None
    with _tracing, patch or contextlib.nullcontext():
        yield


def _search(
    goes_on: Callable[[Any], Any], turn: Callable[[Any], Any], start: Any, most: int
) -> Any:
    return jax.lax.while_loop(
        lambda carry: (carry[0] < most) & goes_on(carry[1]),
        lambda carry: (carry[0] + 1, turn(carry[1])),
        (0, start),
    )[1]
