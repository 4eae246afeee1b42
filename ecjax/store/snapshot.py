"""A block's state as named arrays, and back.

A checkpoint's `state` holds every array but the replay's slots, stacked over the part's started
blocks and named by its place in the state tree.
"""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ecjax.errors import InputError
from ecjax.store.migrations import WIDENED
from ecjax.training.loop import State

Arrays = dict[str, np.ndarray]


def named(state: State) -> Arrays:
    leaves = jax.tree.leaves_with_path(with_columns(state, ()))
    # Orbax refuses arrays of no size, and MJX has many.
    return {_name(path): _plain(leaf) for path, leaf in leaves if leaf.size}


def stacked(blocks: list[Arrays], cycles: list[int]) -> Arrays:
    """`blocks` are those whose cycle is above zero."""
    arrays = {name: np.stack([each[name] for each in blocks]) for name in blocks[0]}
    return arrays | {"cycles": np.array(cycles, np.int64)}


def of_block(saved: Arrays, block: int) -> Arrays:
    place = np.count_nonzero(saved["cycles"][:block])
    return {name: np.asarray(array[place]) for name, array in saved.items() if name != "cycles"}


def fill(template: State, saved: Arrays, initial: Callable[[], State] | None = None) -> State:
    """A state shaped like `template`, less the replay's slots, from one block's saved arrays.

    A field that is newer than the checkpoint comes from `initial()`, or else is zero.
    """

    def leaf(path: Any, wanted: Any) -> Any:
        if _is_key(wanted):
            data = leaf(path, jax.eval_shape(jax.random.key_data, wanted))
            return jax.random.wrap_key_data(data, dtype=wanted.dtype)
        name = _name(path)
        if wanted.size == 0 or _is_newer(path, saved):
            fresh = named(initial()) if initial and wanted.size else {}
            return np.asarray(fresh.get(name, np.zeros(wanted.shape, wanted.dtype)))
        found = saved.get(name)
        if found is not None and name in WIDENED and found.shape[-1] == 1:
            unknown = np.full((*found.shape[:-1], wanted.shape[-1] - 1), np.nan, found.dtype)
            found = np.concatenate([found, unknown], axis=-1)
        if found is None or (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
            is_width = found is not None and found.shape == wanted.shape
            fix = "set JAX_ENABLE_X64 as it was, and " * is_width
            raise InputError(
                f"the checkpoint's {name} does not fit this environment or network; "
                f"{fix}use the code and library versions that sweep.json names"
            )
        return found

    return jax.tree.map_with_path(leaf, with_columns(template, ()))


def overwritten(state: State, by_run: list[Arrays]) -> State:
    """A block's state, with those of each run's arrays that are given."""

    def leaf(path: Any, array: Any) -> Any:
        name = _name(path)
        if not any(name in given for given in by_run):
            return array
        return np.stack(
            [given.get(name, own) for given, own in zip(by_run, np.asarray(array), strict=True)]
        )

    return jax.tree.map_with_path(leaf, state)


def with_columns(state: State, columns: tuple[Any, ...]) -> State:
    if state.memory is None:
        return state
    replay = state.memory.replay._replace(columns=columns)
    return state._replace(memory=state.memory._replace(replay=replay))


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _plain(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf


def _is_newer(path: Any, saved: Arrays) -> bool:
    """Whether the checkpoint has nothing of this field. A task's own state is not ours to guess."""
    is_field = lambda key: isinstance(key, jax.tree_util.GetAttrKey)  # noqa: E731
    field = _name(tuple(itertools.takewhile(is_field, path))) + "."
    return not field.startswith("world.") and not any(f"{n}.".startswith(field) for n in saved)


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".").replace("/", "|")
