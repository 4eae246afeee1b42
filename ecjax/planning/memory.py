"""The memory that blocks need: their state by its shapes, and the rest as the compiler says."""

import heapq
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from ecjax.errors import InputError
from ecjax.planning.hardware import Hardware
from ecjax.training.loop import State
from ecjax.training.program import Call

# A TPU stores an array's last two axes in tiles of 32 bytes by 128.
TILE_BYTES, TILE_COLUMNS = 32, 128


class Footprint(NamedTuple):
    """Bytes per run."""

    learner: int
    state: int
    """All but the replay."""
    replay: int


class Need(NamedTuple):
    """Bytes per block."""

    held: int
    working: int
    """On the device too, but only while the block is being served."""
    on_host: int


def footprint(one_run: State, padded: bool) -> Footprint:
    def size(leaf: Any) -> int:
        shape, item = list(leaf.shape), leaf.dtype.itemsize
        # The first axis is the runs', whose padding all of a block share.
        for axis, tile in [(-1, TILE_COLUMNS), (-2, TILE_BYTES // item)]:
            if padded and len(shape) + axis > 0:
                shape[axis] = math.ceil(shape[axis] / tile) * tile
        return math.prod(shape) * item

    trees = one_run.learner, one_run._replace(memory=None), one_run.memory
    return Footprint(*(sum(map(size, jax.tree.leaves(tree))) for tree in trees))


def working_bytes(calls: Sequence[Call], hardware: Hardware) -> int:
    """The largest temporary memory of any call, and every result that takes no input's place."""
    try:
        reports: list[Any] = [call.compile().memory_analysis() for call in calls]
    except Exception as error:
        if not ran_out(error):
            raise
        # A compiler may refuse a program that cannot fit, and says only that much.
        return 2 * hardware.device_bytes
    results = sum(each.output_size_in_bytes - each.alias_size_in_bytes for each in reports)
    return results + max(each.temp_size_in_bytes for each in reports)


def load(needs: Sequence[Need], hardware: Hardware) -> tuple[int, int]:
    """What some blocks take together, on their device and on the host."""
    working = heapq.nlargest(hardware.slots, (need.working for need in needs))
    return sum(need.held for need in needs) + sum(working), sum(need.on_host for need in needs)


def fitting_share(needs: Sequence[Need], hardware: Hardware) -> float:
    """The share of these blocks' memory that one device has room for. From 1 up, they fit."""
    pairs = zip(hardware.budget, load(needs, hardware), strict=True)
    return min(have / need for have, need in pairs if need)


def has_room(held: Sequence[Need], more: Sequence[Need], hardware: Hardware) -> bool:
    """Whether a device should take more blocks beside those that it holds."""
    # A busy accelerator takes none, so that they go to the first one to be free.
    is_busy = hardware.accelerated and len(held) >= hardware.slots
    return not is_busy and fitting_share([*held, *more], hardware) >= 1


def check_fits(need: Need, hardware: Hardware, what: str) -> None:
    places = zip(("device", "host"), load([need], hardware), hardware.budget, strict=True)
    for place, needed, have in places:
        if needed > have:
            raise InputError(
                f"{what} needs {needed:,} bytes of {place} memory, and {have:,} can be used; "
                "lower replay_size, hidden or block_size, or use a larger machine"
            )


def ran_out(error: BaseException) -> bool:
    # Depending on the call, JAX raises this as its own error or as a ValueError. A full disk has
    # the same code in TensorStore, but is an OSError by the time that it gets here.
    is_from_jax = isinstance(error, jax.errors.JaxRuntimeError | ValueError)
    return is_from_jax and any(sign in str(error) for sign in _SIGNS)


_SIGNS = ("RESOURCE_EXHAUSTED", "Out of memory", "CUDA_ERROR_OUT_OF_MEMORY")
