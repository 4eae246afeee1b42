"""Replay for stacks of frames, which stores each frame once."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ecjax.replay.base import Replay, ReplayState, Written
from ecjax.replay.packing import Packer
from ecjax.replay.uniform import random_below

# A draw that hits no usable slot is replaced by the next of this many.
CANDIDATES = 16


class Latest(NamedTuple):
    stack: Array
    depth: Array


def frame_replay(example: Any, capacity: int, num_envs: int) -> Replay:
    """A ring of about `capacity` slots for transitions whose observations are frame stacks.

    `example` is a named tuple with `obs` and `next_obs` shaped `[stack, ...]`, oldest frame first.
    `add` takes `num_envs` rows per time step. Each environment has a ring of its own, where a slot
    holds a transition and the newest frame of its `next_obs`.

    `next_obs` must be `obs` moved on by one frame. An `obs` that is not the previous `next_obs`
    takes an extra slot. It must be that stack moved on by one frame, as after a lost life, or one
    frame repeated, as in a new game.
    """
    stack, *frame_shape = example.obs.shape
    length = capacity // num_envs
    if length < stack + 2:
        raise ValueError(f"a frame replay needs {stack + 2} slots per environment, got {length}")
    packer = Packer(example._replace(obs=None, next_obs=None))
    envs = jnp.arange(num_envs)

    def init() -> ReplayState:
        frames = jnp.zeros((length, num_envs, example.obs.size // stack), example.obs.dtype)
        # A slot's mark is the number of earlier frames in its stack, plus `stack` for a transition.
        marks = jnp.zeros((length, num_envs), jnp.int32)
        zeros = jnp.zeros(num_envs, jnp.int32)
        latest = Latest(jnp.zeros((num_envs, *example.obs.shape), example.obs.dtype), zeros)
        return ReplayState((frames, marks, *packer.zeros(length, num_envs)), zeros, zeros, latest)

    def add_step(state: ReplayState, rows: Any) -> tuple[ReplayState, Written]:
        frames, marks, *fields = state.columns
        extra = (state.size == 0) | _differ(rows.obs, state.latest.stack)
        fresh = (state.size == 0) | _differ(rows.obs[:, :-1], state.latest.stack[:, 1:])
        deeper = jnp.minimum(state.latest.depth + 1, stack - 1)
        obs_depth = jnp.where(extra, jnp.where(fresh, 0, deeper), state.latest.depth)
        depth = jnp.minimum(obs_depth + 1, stack - 1)

        slot = (state.position + extra) % length
        both = jnp.stack([jnp.where(extra, state.position, length), slot]), envs[None]
        newest = jnp.stack([rows.obs[:, -1], rows.next_obs[:, -1]]).reshape(2, num_envs, -1)
        new_fields = packer.pack(rows._replace(obs=None, next_obs=None))
        columns = (
            frames.at[both].set(newest, mode="drop"),
            marks.at[both].set(jnp.stack([obs_depth, depth + stack]), mode="drop"),
            *(old.at[slot, envs].set(new) for old, new in zip(fields, new_fields, strict=True)),
        )
        size = jnp.minimum(state.size + 1 + extra, length)
        position, latest = (slot + 1) % length, Latest(rows.next_obs, depth)
        # The oldest transitions reach back to frames that are now overwritten.
        oldest = (position[None] + jnp.arange(stack)[:, None]) % length
        written = Written(slot * num_envs + envs, oldest * num_envs + envs[None])
        return state._replace(columns=columns, position=position, size=size, latest=latest), written

    def write(state: ReplayState, rows: Any, keep: None) -> tuple[ReplayState, Written]:
        steps = jax.tree.map(lambda x: x.reshape(-1, num_envs, *x.shape[1:]), rows)
        state, written = jax.lax.scan(add_step, state, steps)
        return state, jax.tree.map(jnp.ravel, written)

    def draw(state: ReplayState, key: Array, batch_size: int) -> Array:
        marks = state.columns[1]
        drawn = random_below(key, (batch_size, CANDIDATES), jnp.max(state.size) * num_envs)
        back, env = jnp.divmod(drawn, num_envs)
        # The newest slot is always usable, so it backs the other candidates up.
        back = back.at[:, -1].set(0)
        slot = (state.position[env] - 1 - back) % length
        reach = 1 + marks[(slot - 1) % length, env] % stack
        usable = (marks[slot, env] >= stack) & (back + reach < state.size[env])
        first = jnp.arange(batch_size), jnp.argmax(usable, axis=1)
        return slot[first] * num_envs + env[first]

    def read(state: ReplayState, slots: Array) -> Any:
        frames, marks, *fields = state.columns
        slot, env = jnp.divmod(slots, num_envs)

        def stack_at(newest: Array) -> Array:
            depth = marks[newest % length, env] % stack
            ago = jnp.minimum(jnp.arange(stack - 1, -1, -1)[None], depth[:, None])
            picked = frames.at[(newest[:, None] - ago) % length, env[:, None]]
            return picked.get(mode="promise_in_bounds").reshape(len(slots), stack, *frame_shape)

        rows = packer.unpack(*(field[slot, env] for field in fields))
        return rows._replace(obs=stack_at(slot - 1), next_obs=stack_at(slot))

    return Replay(length * num_envs, init, write, draw, read)


def _differ(a: Array, b: Array) -> Array:
    return jnp.any((a != b).reshape(len(a), -1), axis=1)
