"""Blocks to checkpoint items and back.

The item `state` holds every array but the replay's slots, stacked over the part's blocks and named
by its place in the state tree. The filled slots follow in items `replay-<n>` of bounded size.
"""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ecjax.envs import HostEnv
from ecjax.errors import InputError
from ecjax.replay.n_step import close_episodes
from ecjax.store.checkpoints import Arrays, Checkpoint
from ecjax.store.metrics import ROW
from ecjax.sweep.block import Block
from ecjax.sweep.loop import State

PIECE_BYTES = 256 * 2**20


def history(blocks: list[Block]) -> np.ndarray:
    return np.concatenate([np.empty(0, ROW), *(row for block in blocks for row in block.rows)])


def items(blocks: list[Block]) -> Iterator[tuple[str, Arrays]]:
    """What to save. Blocks that have not trained yet are left out."""
    started = {i: b.state for i, b in enumerate(blocks) if b.state is not None and b.cycle}
    named = [_named(_with_columns(state, ())) for state in started.values()]
    stacked = {name: np.stack([arrays[name] for arrays in named]) for name in named[0]}
    cycles = np.array([block.cycle for block in blocks], np.int64)
    yield "state", stacked | {"cycles": cycles}

    piece: Arrays = {}
    count = 0
    for name, slots in _filled_slots(started):
        if piece and sum(part.nbytes for part in piece.values()) + slots.nbytes > PIECE_BYTES:
            yield f"replay-{count:04d}", piece
            piece, count = {}, count + 1
        piece[name] = slots
    if piece:
        yield f"replay-{count:04d}", piece


def restore(blocks: list[Block], checkpoint: Checkpoint) -> None:
    saved, rows = checkpoint.read("state"), checkpoint.history()
    for place, index in enumerate(np.flatnonzero(saved["cycles"]).tolist()):
        block = blocks[index]
        template, where = block.program.abstract_state, block.placement
        state = fill(_with_columns(template, ()), saved, place)
        if isinstance(block.group.env, HostEnv):
            # The simulators start anew, so their open episodes are dropped unscored.
            cut = np.zeros_like(state.tally.open_returns)
            state = state._replace(tally=state.tally._replace(open_returns=cut))
            if state.memory is not None:
                closed = close_episodes(state.memory.replay)
                state = state._replace(memory=state.memory._replace(replay=closed))
        memory = jax.device_put(state.memory, where.memory_device)
        state = jax.device_put(state._replace(memory=None), where.device)._replace(memory=memory)
        empty = (
            jnp.zeros(c.shape, c.dtype, device=where.memory_device) for c in _columns(template)
        )
        block.state, block.cycle = _with_columns(state, tuple(empty)), int(saved["cycles"][index])
        own = rows[np.isin(rows["run"], block.runs)]
        block.rows = list(own.reshape(-1, len(block.runs)))

    for _, pieces in _saved_replay(checkpoint):
        for (index, column, start), slots in pieces.items():
            _put_slots(blocks[index], column, start, slots)


def of_some_runs(
    checkpoint: Checkpoint, block: int, block_size: int, rows: list[int]
) -> Iterator[tuple[str, Arrays]] | None:
    """The items of a part whose one block is some rows of a saved block, if that has trained."""
    saved = checkpoint.read("state")
    cycles = saved.pop("cycles")
    place = np.count_nonzero(cycles[:block])

    def taken(array: np.ndarray) -> np.ndarray:
        # Shared counts have no axis of runs, and environments have one of runs × envs.
        by_run = array.reshape(block_size, -1, *array.shape[1:]) if array.ndim else None
        return array if by_run is None else np.concatenate(by_run[rows])

    def new_items() -> Iterator[tuple[str, Arrays]]:
        state = {name: taken(np.asarray(array[place]))[None] for name, array in saved.items()}
        yield "state", state | {"cycles": cycles[[block]]}
        for item, pieces in _saved_replay(checkpoint):
            own = {_slot_name(0, *at[1:]): taken(v) for at, v in pieces.items() if at[0] == block}
            if own:
                yield item, own

    return new_items() if cycles[block] else None


def fill(template: Any, saved: Arrays, place: int, prefix: str = "") -> Any:
    """A tree shaped like `template`, from the `place`-th block of a saved `state` item."""

    def leaf(path: Any, wanted: Any) -> np.ndarray:
        if wanted.size == 0:
            return np.zeros(wanted.shape, wanted.dtype)
        name = prefix + _name(path)
        found = saved.get(name)
        if found is None or (found.shape[1:], found.dtype) != (wanted.shape, wanted.dtype):
            raise InputError(
                f"the checkpoint's {name} does not fit this environment or network; "
                "use the code and library versions that sweep.json names"
            )
        return np.asarray(found[place])

    return jax.tree.map_with_path(leaf, template)


def _filled_slots(states: dict[int, State]) -> Iterator[tuple[str, np.ndarray]]:
    for index, state in states.items():
        filled = int(np.asarray(state.memory.replay.size).max()) if state.memory else 0
        for number, column in enumerate(_columns(state)):
            step = max(PIECE_BYTES * column.shape[1] // column.nbytes, 1)
            # On a CPU, NumPy can view the buffer where it is.
            source = np.asarray(column) if column.device.platform == "cpu" else column
            for start in range(0, filled, step):
                slots = source[:, start : min(start + step, filled)]
                yield _slot_name(index, number, start), np.asarray(slots)


def _slot_name(block: int, column: int, start: int) -> str:
    return f"{block}_{column}_{start}"


def _saved_replay(
    checkpoint: Checkpoint,
) -> Iterator[tuple[str, dict[tuple[int, ...], np.ndarray]]]:
    """Each item of replay, with its slots by block, column and start."""
    for item in checkpoint.item_names():
        if item.startswith("replay-"):
            arrays = checkpoint.read(item).items()
            yield item, {tuple(map(int, name.split("_"))): slots for name, slots in arrays}


def _put_slots(block: Block, column: int, start: int, slots: np.ndarray) -> None:
    assert block.state is not None
    columns = list(_columns(block.state))
    columns[column] = _overwrite(columns[column], slots, start).block_until_ready()
    block.state = _with_columns(block.state, tuple(columns))


@functools.partial(jax.jit, donate_argnums=0)
def _overwrite(column: jax.Array, slots: jax.Array, start: int) -> jax.Array:
    return jax.lax.dynamic_update_slice_in_dim(column, slots, start, axis=1)


def _columns(state: State) -> tuple[Any, ...]:
    return state.memory.replay.columns if state.memory else ()


def _with_columns(state: State, columns: tuple[Any, ...]) -> State:
    if state.memory is None:
        return state
    replay = state.memory.replay._replace(columns=columns)
    return state._replace(memory=state.memory._replace(replay=replay))


def _named(tree: Any) -> Arrays:
    # Orbax refuses arrays of no size, and MJX has many.
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree) if leaf.size}


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".").replace("/", "|")
