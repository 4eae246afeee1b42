"""The keys that users give for a task's parameters, and for what is tracked of its `info`."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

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


def _offer(key: str, known: Collection[str]) -> str:
    listed = f"it has {', '.join(sorted(known))}" if known else "it has none"
    guess = suggest(key, known, "")
    return f"{listed}; {guess}" if guess else listed
