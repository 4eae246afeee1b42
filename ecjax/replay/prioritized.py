"""Prioritised sampling (Schaul et al., 2016) on top of any buffer of transitions."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from ecjax import exploration
from ecjax.replay.base import Replay, ReplayState, Written

# A node's children fill one cache line.
BRANCHES = 16
# Added to each error, so that no step is starved and no weight is huge.
ERROR_FLOOR = 0.01


class Priorities(NamedTuple):
    levels: tuple[Array, ...]
    """A tree of sums, each level `[nodes, BRANCHES]`, from the slots up to one root node."""
    highest: Array


def prioritized_replay(
    inner: Replay, exponent: ArrayLike = 0.6, importance_exponent: ArrayLike = 1.0
) -> Replay:
    """Make `inner` draw each step in proportion to p = (|TD error| + 0.01)^`exponent`.

    New steps get the highest p so far. Samples carry their `slot`, and a `weight` of
    (mean p / p)^`importance_exponent`, which at 1 keeps the fixed points of uniform sampling.
    Before the next `add`, call `reprioritize(state, slots, errors)`; it skips negative errors.
    Wrap an n-step buffer in this one, not the other way round.
    """

    def init() -> ReplayState:
        nodes = [-(-inner.capacity // BRANCHES)]
        while nodes[-1] > 1:
            nodes.append(-(-nodes[-1] // BRANCHES))
        levels = tuple(jnp.zeros((count, BRANCHES), jnp.float32) for count in nodes)
        return inner.init()._replace(priorities=Priorities(levels, jnp.float32(1)))

    def assign(levels: tuple[Array, ...], slots: Array, values: Array) -> tuple[Array, ...]:
        """Set each slot to the largest value given for it. Slots past the capacity are skipped."""
        node, branch = jnp.divmod(slots, BRANCHES)
        place = jnp.where(slots < inner.capacity, node, len(levels[0])), branch
        leaves = levels[0].at[place].set(0, mode="drop").at[place].max(values, mode="drop")
        updated = [leaves]
        node = jnp.minimum(node, len(leaves) - 1)
        for level in levels[1:]:
            # Sums are made anew from the children, so rounding never adds up.
            sums = jnp.sum(_children(updated[-1], node), axis=-1)
            node, branch = jnp.divmod(node, BRANCHES)
            updated.append(level.at[node, branch].set(sums, mode="promise_in_bounds"))
        return tuple(updated)

    def write(state: ReplayState, rows: Any, keep: Array | None) -> tuple[ReplayState, Written]:
        state, written = inner.write(state, rows, keep)
        levels, highest = state.priorities
        slots, values = written.slots, jnp.full(len(written.slots), highest)
        if written.spoiled is not None:
            slots = jnp.concatenate([slots, written.spoiled])
            values = jnp.pad(values, (0, len(written.spoiled)))
        priorities = Priorities(assign(levels, slots, values), highest)
        return state._replace(priorities=priorities), written

    def draw(state: ReplayState, key: Array, count: int) -> Array:
        levels = state.priorities.levels
        node = jnp.zeros(count, jnp.int32)
        uniforms = jax.random.uniform(key, (len(levels), count), jnp.float32)
        for level, uniform in zip(reversed(levels), uniforms, strict=True):
            node = node * BRANCHES + exploration.categorical(uniform, _children(level, node))
        return node

    def read(state: ReplayState, slots: Array) -> Any:
        levels = state.priorities.levels
        mean = jnp.sum(levels[-1]) / jnp.sum(state.size, dtype=jnp.float32)
        own = levels[0].at[jnp.divmod(slots, BRANCHES)].get(mode="promise_in_bounds")
        weight = (mean / own) ** importance_exponent
        return inner.read(state, slots)._replace(weight=weight, slot=slots)

    def reprioritize(state: ReplayState, slots: Array, errors: Array) -> ReplayState:
        levels, highest = state.priorities
        known = errors >= 0
        values = jnp.where(known, (errors + ERROR_FLOOR) ** exponent, 0).astype(jnp.float32)
        levels = assign(levels, jnp.where(known, slots, inner.capacity), values)
        return state._replace(priorities=Priorities(levels, jnp.maximum(highest, values.max())))

    return Replay(inner.capacity, init, write, draw, read, reprioritize)


def _children(level: Array, node: Array) -> Array:
    return level.at[node].get(mode="promise_in_bounds")
