"""Independent copies of an environment that the user has already made.

`copy.deepcopy` would leave a wrapper's lambda reading the original, would rebuild an EzPickle
environment without the changes made to it, and would give every copy the same random numbers.
"""

import io
import pickle
import random
from types import ModuleType
from typing import Any

import cloudpickle
import numpy as np
from gymnasium.utils import EzPickle

GENERATORS = np.random.Generator, np.random.RandomState, random.Random


class Snapshot:
    def __init__(self, env: Any) -> None:
        file = io.BytesIO()
        writer = _Writer(file)
        writer.dump(env)
        self._bytes, self._kept = file.getvalue(), writer.kept

    def copy(self, seed: int) -> Any:
        kept, generators = list(self._kept), 0
        for place, each in enumerate(kept):
            if isinstance(each, GENERATORS):
                kept[place] = _like(each, [seed, 2, generators])
                generators += 1
        return _Reader(self._bytes, kept).load()


class _Writer(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.kept: list[Any] = []
        """Classes and modules, which copies share, and generators, which they replace."""
        self._places: dict[int, int] = {}

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, (type, ModuleType, *GENERATORS)):
            return None
        if id(value) not in self._places:
            self._places[id(value)] = len(self.kept)
            self.kept.append(value)
        return self._places[id(value)]

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, EzPickle) and type(value).__getstate__ is EzPickle.__getstate__:
            return _blank, (type(value),), vars(value), None, None, _fill
        return super().reducer_override(value)


class _Reader(pickle.Unpickler):
    def __init__(self, data: bytes, kept: list[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._kept = kept

    def persistent_load(self, place: int) -> Any:
        return self._kept[place]


def _blank(kind: type) -> Any:
    return object.__new__(kind)


def _fill(value: Any, attributes: dict[str, Any]) -> None:
    vars(value).update(attributes)


def _like(generator: Any, seed: list[int]) -> Any:
    if isinstance(generator, random.Random):
        return random.Random(str(seed))
    return type(generator)(np.random.PCG64(seed))
