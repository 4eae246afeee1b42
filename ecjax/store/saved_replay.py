"""A block's replay as pieces: only the slots that were written since its last save."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ecjax.replay import ReplayState
from ecjax.store.pieces import Entry, Piece
from ecjax.training.static_config import StaticConfig

PIECE_BYTES = 32 * 2**20
# Rings that move unevenly leave old pieces in use. Past this many laps' worth, all is written anew.
MOST_LAPS_KEPT = 2


class Head(NamedTuple):
    """Where a block's rings stood when it was saved."""

    cycle: int
    position: np.ndarray


def changes(
    replay: ReplayState,
    static: StaticConfig,
    cycle: int,
    block: int,
    head: Head | None,
    old: list[Entry],
) -> tuple[list[Entry], Iterator[Piece]]:
    """Which of a block's `old` pieces still count, and the new ones. Without `head`, none do."""
    position, size = np.asarray(replay.position, np.int64), np.asarray(replay.size, np.int64)
    length = replay.columns[0].shape[1]
    has_lapped = head is not None and (cycle - head.cycle) * _most_slots_per_cycle(static) >= length
    if head is not None and not has_lapped:
        advances = (position - head.position) % length
        kept = _not_overwritten(old, int(advances.min()), length)
        if sum(entry.length for entry in kept) <= MOST_LAPS_KEPT * length * len(replay.columns):
            return kept, _pieces(replay, block, head.position, advances, has_spare=True)
    # A ring that laps between saves will share nothing with the next one.
    return [], _pieces(replay, block, (position - size) % length, size, has_spare=not has_lapped)


def put(replay: ReplayState, piece: Piece) -> ReplayState:
    columns, count = list(replay.columns), piece.slots.shape[1]
    # Each length would compile anew, so there are few. Padding falls out of bounds.
    padded = 1 << (count - 1).bit_length()
    widths = [(0, (padded - count) * (axis == 1)) for axis in range(piece.slots.ndim)]
    inputs = piece.first.astype(np.int32), np.pad(piece.slots, widths), np.int32(count)
    columns[piece.column] = _overwrite(columns[piece.column], *inputs).block_until_ready()
    return replay._replace(columns=tuple(columns))


def _most_slots_per_cycle(static: StaticConfig) -> int:
    """In one ring. Frames have a ring per environment, where a step takes up to two slots."""
    return 2 * static.settings.rollout if static.spec.family == "atari" else static.steps_per_cycle


def _not_overwritten(entries: list[Entry], advance: int, length: int) -> list[Entry]:
    """Leave out the pieces after which every ring has gone all the way round."""
    since = dict.fromkeys((entry.column for entry in entries), advance)
    kept = []
    for entry in reversed(entries):
        if since[entry.column] < length:
            kept.append(entry)
        since[entry.column] += entry.advance
    return kept[::-1]


def _pieces(
    replay: ReplayState, block: int, first: np.ndarray, advances: np.ndarray, has_spare: bool
) -> Iterator[Piece]:
    least, most = int(advances.min()), int(advances.max())
    for number, column in enumerate(replay.columns):
        length = column.shape[1]
        step = max(PIECE_BYTES * length // column.nbytes, 1)
        # On a CPU, NumPy can view the buffer where it is.
        source = np.asarray(column) if column.device.platform == "cpu" else column  # type: ignore[union-attr]
        for start in range(0, most, step):
            count, begins = min(step, most - start), (first + start) % length
            slots = np.asarray(source[_index(begins, np.arange(count), length)])
            yield Piece(block, number, begins, slots, min(max(least - start, 0), count), has_spare)


def _index(first: Any, offsets: Any, length: int) -> tuple[Any, ...]:
    """Picks `[runs, offsets, ...]` from a column, counting on from `first` in each ring."""
    runs, *envs = (axis[:, None] for axis in np.indices(first.shape, np.int32, sparse=True))
    return runs, (first[:, None] + offsets.reshape(1, -1, *[1] * len(envs))) % length, *envs


@functools.partial(jax.jit, donate_argnums=0)
def _overwrite(column: jax.Array, first: jax.Array, slots: jax.Array, count: Any) -> jax.Array:
    offsets, length = jnp.arange(slots.shape[1]), column.shape[1]
    runs, places, *envs = _index(first, offsets, length)
    is_real = (offsets < count).reshape(1, -1, *[1] * len(envs))
    return column.at[runs, jnp.where(is_real, places, length), *envs].set(slots, mode="drop")
