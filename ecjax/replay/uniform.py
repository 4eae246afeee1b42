"""A uniform replay buffer for any tree of arrays."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ecjax.replay.base import Replay, ReplayState, Written
from ecjax.replay.packing import Packer


def uniform_replay(example: Any, capacity: int) -> Replay:
    """A ring of `capacity` rows like `example`, sampled with replacement.

    `add(state, rows, keep=None)` takes rows with one leading axis, leaves out those where `keep`
    is false, and overwrites the oldest. Add before sampling.
    """
    packer = Packer(example)

    def init() -> ReplayState:
        return ReplayState(packer.zeros(capacity), jnp.int32(0), jnp.int32(0))

    def write(state: ReplayState, rows: Any, keep: Array | None) -> tuple[ReplayState, Written]:
        new = packer.pack(rows)
        if len(new[0]) > capacity:
            raise ValueError(f"cannot add {len(new[0])} rows at once to a buffer of {capacity}")
        slots, added = ring_slots(state.position, len(new[0]), keep, capacity)
        columns = tuple(
            column.at[slots].set(part, mode="drop")
            for column, part in zip(state.columns, new, strict=True)
        )
        size = jnp.minimum(state.size + added, capacity)
        position = (state.position + added) % capacity
        return state._replace(columns=columns, position=position, size=size), Written(slots)

    def draw(state: ReplayState, key: Array, count: int) -> Array:
        return random_below(key, (count,), state.size)

    def read(state: ReplayState, slots: Array) -> Any:
        return packer.unpack(*(c.at[slots].get(mode="promise_in_bounds") for c in state.columns))

    return Replay(capacity, init, write, draw, read)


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
