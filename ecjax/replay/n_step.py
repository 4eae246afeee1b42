"""n-step returns on top of any buffer of transitions.

Each slot names the slot that continues its return, if any. Episode ends, cuts, dropped rows and the
write head are then all the same thing: a missing link.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from ecjax import losses
from ecjax.replay.base import Replay, ReplayState, Written


class Links(NamedTuple):
    """Slot numbers. The buffer's capacity stands for none."""

    following: Array
    newest: Array
    """Each environment's last slot, while its episode is open."""


def n_step_replay(inner: Replay, n: int, gamma: ArrayLike, num_envs: int) -> Replay:
    """Make `inner` give transitions that span up to `n` steps.

    `add` takes `num_envs` transitions per time step, with `ended` set. If `off_policy` is set too,
    returns stop before the steps that it marks. Neither field is part of `inner`'s example.
    """
    none = inner.capacity

    def init() -> ReplayState:
        links = Links(jnp.full(none, none, jnp.int32), jnp.full(num_envs, none, jnp.int32))
        return inner.init()._replace(links=links)

    def write(state: ReplayState, rows: Any, keep: Array | None) -> tuple[ReplayState, Written]:
        if rows.ended is None:
            raise ValueError("n-step replay must know where episodes end; set `ended`")
        state, written = inner.write(state, rows._replace(ended=None, off_policy=None), keep)
        slots = written.slots.astype(jnp.int32)
        joining = slots if rows.off_policy is None else jnp.where(rows.off_policy, none, slots)
        closed = rows.ended | rows.terminated
        onward = jnp.concatenate([joining[num_envs:], jnp.full(num_envs, none, jnp.int32)])
        following = state.links.following.at[state.links.newest].set(
            joining[:num_envs], mode="drop"
        )
        following = following.at[slots].set(jnp.where(closed, none, onward), mode="drop")
        newest = jnp.where(closed, none, slots)[-num_envs:]
        return state._replace(links=Links(following, newest)), written

    def read(state: ReplayState, slots: Array) -> Any:
        path, counted = [slots], [jnp.ones(len(slots), bool)]
        for _ in range(n - 1):
            onward = state.links.following.at[path[-1]].get(mode="promise_in_bounds")
            counted.append(onward < none)
            path.append(jnp.where(counted[-1], onward, path[-1]))
        # XLA drops the reads of observations that are not used.
        steps = [inner.read(state, each) for each in path]
        reward, discount = losses.n_step_reward(
            jnp.stack([step.reward for step in steps]),
            jnp.stack([step.discount(gamma) for step in steps]),
            jnp.stack(counted),
        )
        last = steps[-1]
        return last._replace(
            obs=steps[0].obs, action=steps[0].action, reward=reward, n_step_discount=discount
        )

    return inner._replace(init=init, write=write, read=read)


def close_episodes(state: ReplayState) -> ReplayState:
    """Keep the next rows from continuing any stored return, as when simulators restart."""
    if state.links is None:
        return state
    none = jnp.full_like(state.links.newest, state.links.following.shape[-1])
    return state._replace(links=state.links._replace(newest=none))
