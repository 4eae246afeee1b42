"""A uniform replay buffer for any tree of arrays."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ecjax.replay.packing import Packer


class ReplayState(NamedTuple):
    columns: tuple[Array, ...]
    """The bulk of the data. Slots run along the first axis, and fill from zero."""
    position: Array
    size: Array
    latest: Any = None
    """What a buffer remembers of its newest rows."""


class Replay(NamedTuple):
    """`init()`, `add(state, rows)` and `sample(state, key, batch_size)`."""

    init: Callable[[], ReplayState]
    add: Callable[..., ReplayState]
    sample: Callable[[ReplayState, Array, int], Any]


def uniform_replay(example: Any, capacity: int) -> Replay:
    """A ring of `capacity` rows like `example`, sampled with replacement.

    `add(state, rows, keep=None)` takes rows with one leading axis, leaves out those where `keep`
    is false, and overwrites the oldest. Add before sampling.
    """
    packer = Packer(example)

    def init() -> ReplayState:
        return ReplayState(packer.zeros(capacity), jnp.int32(0), jnp.int32(0))

    def add(state: ReplayState, rows: Any, keep: Array | None = None) -> ReplayState:
        new = packer.pack(rows)
        if len(new[0]) > capacity:
            raise ValueError(f"cannot add {len(new[0])} rows at once to a buffer of {capacity}")
        slots, added = ring_slots(state.position, len(new[0]), keep, capacity)
        columns = tuple(
            column.at[slots].set(part, mode="drop")
            for column, part in zip(state.columns, new, strict=True)
        )
        size = jnp.minimum(state.size + added, capacity)
        return ReplayState(columns, (state.position + added) % capacity, size)

    def sample(state: ReplayState, key: Array, batch_size: int) -> Any:
        slots = random_below(key, (batch_size,), state.size)
        return packer.unpack(*(c.at[slots].get(mode="promise_in_bounds") for c in state.columns))

    return Replay(init, add, sample)


def ring_slots(position: Array, count: int, keep: Array | None, capacity: int) -> tuple[Array, Any]:
    """Where `count` new rows go in a ring, and how many are kept. The rest land out of bounds."""
    if keep is None:
        return (position + jnp.arange(count, dtype=jnp.int32)) % capacity, count
    rank = jnp.cumsum(keep, dtype=jnp.int32)
    return jnp.where(keep, (position + rank - 1) % capacity, capacity), rank[-1]


def random_below(key: Array, shape: tuple[int, ...], limit: Array | int) -> Array:
    """Like `randint`, with one draw and no division. The bias is below limit / 2³²."""
    bits = jax.random.bits(key, shape, jnp.uint32)
    return jax.lax.mulhi(bits, jnp.asarray(limit, jnp.uint32)).astype(jnp.int32)
