"""A task packed for other processes, with the means to check that it arrives unchanged."""

import dataclasses
import functools
import hashlib
import pickle
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import cloudpickle
import gymnasium
import numpy as np

from ecjax import fingerprint
from ecjax.simulators.batch import Batch, Build
from ecjax.simulators.sources import Source, resolved

_checksums = functools.partial(fingerprint.of, by_name=True)


class Unfit(Exception):
    """Why a task has to stay in the main process."""


class Replay(NamedTuple):
    digest: str
    step_seconds: float


@dataclasses.dataclass(frozen=True)
class Task:
    source: Source
    build: Build
    tracked: tuple[str, ...]

    def batch(self, seeds: Sequence[int], private: bool = True) -> Batch:
        return Batch(self.build, seeds, private, self.tracked)

    def replay(self, actions: Sequence[np.ndarray]) -> Replay:
        batch, digest, seconds = self.batch([0]), hashlib.sha256(), []
        try:
            digest.update(_as_bytes(batch.reset()))
            for action in actions:
                batch.send([0], action)
                began = time.perf_counter()
                steps = batch.receive()
                seconds.append(time.perf_counter() - began)
                digest.update(_as_bytes(steps))
        finally:
            batch.close()
        return Replay(digest.hexdigest(), float(np.median(seconds)))


def pack(task: Task, actions: Sequence[np.ndarray]) -> bytes:
    """Classes and functions of `__main__` travel whole. All others are imported on arrival."""
    objects = task.source.users_code()
    before = _checksums(objects)
    digest = task.replay(actions).digest
    for item in fingerprint.changed(before, _checksums(objects)):
        raise Unfit(f"it changes {item}, which its simulators share")
    code = fingerprint.settled(before, _checksums(task.source.users_code()))
    return cloudpickle.dumps((task, _registrations(task), actions, digest, code))


@functools.lru_cache(maxsize=256)
def unpack(packed: bytes) -> Task:
    task, registrations, actions, digest, code = pickle.loads(packed)
    gymnasium.registry.update(registrations)
    before = _checksums(task.source.users_code())
    is_same = task.replay(actions).digest == digest
    here = fingerprint.settled(before, _checksums(task.source.users_code()))
    # Only the main process has a notebook's source, and its code has come along anyway.
    for item in (each for each in fingerprint.changed(code, here) if "__main__." not in each):
        raise Unfit(f"{item} is different in a new process")
    if not is_same:
        raise Unfit("it gives other numbers in a new process")
    return task


def _registrations(task: Task) -> dict[str, Any]:
    """A function may make its environment from an id that only this process knows."""
    batch = task.batch([0])
    batch.close()
    spec = gymnasium.registry.get(getattr(batch.simulators[0].env.unwrapped.spec, "id", ""))
    return {spec.id: resolved(spec)} if spec else {}


def _as_bytes(value: Any) -> bytes:
    if isinstance(value, dict | list | tuple):
        return b",".join(map(_as_bytes, value.values() if isinstance(value, dict) else value))
    return value.tobytes() if isinstance(value, np.ndarray) else repr(value).encode()
