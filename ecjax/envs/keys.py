"""The keys that users give for a task's parameters, and for what is tracked of its `info`."""

import contextlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from ecjax.errors import InputError, suggest


def refuse_unknown_params(task: str, given: Iterable[str], known: Collection[str]) -> None:
    for key in (key for key in given if key not in known):
        raise InputError(f"{task} has no parameter {key!r}; {_offer(key, known)}")


def refuse_unknown_tracked(task: str, tracked: Iterable[str], known: Collection[str]) -> None:
    for key in (key for key in tracked if key not in known):
        raise InputError(f"{task} gives no number or flag {key!r} to track; {_offer(key, known)}")


def trackable(info: Mapping[Any, Any]) -> list[str]:
    """The keys of one environment's `info` that hold one number or flag."""

    def is_number(value: Any) -> bool:
        if isinstance(value, bool | int | float):
            return True
        dtype = getattr(value, "dtype", None)
        return isinstance(dtype, np.dtype) and dtype.kind in "biuf" and value.size == 1

    return [key for key, value in info.items() if isinstance(key, str) and is_number(value)]


def picked(info: Mapping[str, Any], tracked: Iterable[str]) -> dict[str, Any]:
    """The tracked numbers of one JAX environment's `info`."""
    return {key: jnp.asarray(info[key], jnp.float32).reshape(()) for key in tracked}


def like(task: str, key: str, value: Any, default: Any) -> Any:
    """A parameter's value in the type of its default, which must not change its meaning."""
    if np.ndim(default) == 0 and hasattr(default, "item"):
        default = default.item()
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if isinstance(default, bool | str):
        wanted = "true or false" if isinstance(default, bool) else "a word"
        if type(value) is type(default):
            return value
    elif isinstance(default, int | float):
        wanted = "a whole number" if isinstance(default, int) else "a number"
        if is_number and (isinstance(default, float) or value == int(value)):
            return type(default)(value)
    elif hasattr(default, "shape"):
        wanted = f"{default.dtype} numbers of shape {default.shape}, within one more [ ]"
        with contextlib.suppress(ValueError):
            array = np.array(value, default.dtype)
            if array.shape == default.shape and np.allclose(array, np.array(value, float)):
                return jnp.asarray(array)
    elif isinstance(default, tuple | list):
        wanted = "a list, which is written [[1, 2]] since [1, 2] is a sweep"
        if isinstance(value, tuple):
            return value
    else:
        return value
    raise InputError(f"env_params.{key} = {value!r} is not allowed; {task} takes {wanted}")


def _offer(key: str, known: Collection[str]) -> str:
    listed = f"it has {', '.join(sorted(known))}" if known else "it has none"
    guess = suggest(key, known, "")
    return f"{listed}; {guess}" if guess else listed
