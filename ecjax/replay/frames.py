"""Replay for stacks of frames, which stores each frame once."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ecjax.replay.packing import Packer
from ecjax.replay.uniform import Replay, ReplayState, random_below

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

    def add_step(state: ReplayState, rows: Any) -> tuple[ReplayState, None]:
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
        return ReplayState(columns, (slot + 1) % length, size, Latest(rows.next_obs, depth)), None

    def add(state: ReplayState, rows: Any, keep: None = None) -> ReplayState:
        steps = jax.tree.map(lambda x: x.reshape(-1, num_envs, *x.shape[1:]), rows)
        return jax.lax.scan(add_step, state, steps)[0]

    def sample(state: ReplayState, key: Array, batch_size: int) -> Any:
        frames, marks, *fields = state.columns
        drawn = random_below(key, (batch_size, CANDIDATES), jnp.max(state.size) * num_envs)
        back, env = jnp.divmod(drawn, num_envs)
        # The newest slot is always usable, so it backs the other candidates up.
        back = back.at[:, -1].set(0)
        slot = (state.position[env] - 1 - back) % length
        reach = 1 + marks[(slot - 1) % length, env] % stack
        usable = (marks[slot, env] >= stack) & (back + reach < state.size[env])
        first = jnp.arange(batch_size), jnp.argmax(usable, axis=1)
        slot, env = slot[first], env[first]

        def stack_at(newest: Array) -> Array:
            depth = marks[newest % length, env] % stack
            ago = jnp.minimum(jnp.arange(stack - 1, -1, -1)[None], depth[:, None])
            picked = frames.at[(newest[:, None] - ago) % length, env[:, None]]
            return picked.get(mode="promise_in_bounds").reshape(batch_size, stack, *frame_shape)

        rows = packer.unpack(*(field[slot, env] for field in fields))
        return rows._replace(obs=stack_at(slot - 1), next_obs=stack_at(slot))

    return Replay(init, add, sample)


def _differ(a: Array, b: Array) -> Array:
    return jnp.any((a != b).reshape(len(a), -1), axis=1)
