"""Numbered checkpoints of one part of a sweep, with checksums.

A checkpoint is a folder of Orbax items, the part's metrics so far, and `checksums.json`. That file
is written last: without it the checkpoint does not count.
"""

import asyncio
import hashlib
import io
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from orbax.checkpoint._src.serialization import tensorstore_utils

from ecjax.store.folder import Folder, reporting_failure, write_whole
from ecjax.store.metrics import ROW

Arrays = dict[str, np.ndarray]
CHECKSUMS = "checksums.json"
HISTORY = "history.npy"


class Checkpoint:
    def __init__(self, path: epath.Path) -> None:
        self.path = path

    def is_sound(self, only: Sequence[str] = ("",)) -> bool:
        """Whether the files that start with one of these names are as they were written."""
        try:
            sums = json.loads((self.path / CHECKSUMS).read_bytes())
            wanted = [name for name in sums if name.startswith(tuple(only))]
            return bool(wanted) and all(_digest(self.path / name) == sums[name] for name in wanted)
        except (OSError, ValueError):
            return False

    def history(self) -> np.ndarray:
        return np.load(io.BytesIO((self.path / HISTORY).read_bytes())).astype(ROW)

    def item_names(self) -> list[str]:
        return sorted(child.name for child in self.path.iterdir() if child.is_dir())

    def read(self, item: str) -> Arrays:
        return _checkpointer().restore(self.path / item)


class PartCheckpoints:
    """Keeps the newest checkpoint and the good one before it."""

    def __init__(self, folder: Folder, part: int) -> None:
        self.path = folder.checkpoints / f"part-{part:04d}"
        self.latest: Checkpoint | None = None

    def newest_first(self) -> list[Checkpoint]:
        children = self.path.iterdir() if self.path.exists() else ()
        numbered = sorted((c for c in children if c.name.isdigit()), key=lambda c: -int(c.name))
        return [Checkpoint(path) for path in numbered]

    def newest_complete(self) -> Checkpoint | None:
        return next((c for c in self.newest_first() if (c.path / CHECKSUMS).exists()), None)

    def find_latest(self, warn: Callable[[str], None]) -> Checkpoint | None:
        """Settle on the newest checkpoint that is whole."""
        skipped = []
        for checkpoint in self.newest_first():
            if checkpoint.is_sound():
                self.latest = checkpoint
                break
            skipped.append(checkpoint.path.name)
        if skipped:
            instead = f"checkpoint {self.latest.path.name}" if self.latest else "its start"
            warn(
                f"Checkpoint {', '.join(skipped)} of {self.path.name} is damaged or incomplete; "
                f"going on from {instead}."
            )
        return self.latest

    def remove(self) -> None:
        with reporting_failure(self.path):
            if self.path.exists():
                self.path.rmtree()

    def save(self, items: Iterable[tuple[str, Arrays]], history: np.ndarray) -> None:
        """Write items one at a time, so that memory is needed for only one of them."""
        with reporting_failure(self.path):
            older = self.newest_first()
            path = self.path / f"{int(older[0].path.name) + 1 if older else 1:06d}"
            path.mkdir(parents=True)
            try:
                _write(path, items, history)
            except (OSError, ValueError):
                path.rmtree()
                raise
            for checkpoint in older:
                if self.latest is None or checkpoint.path != self.latest.path:
                    checkpoint.path.rmtree()
            self.latest = Checkpoint(path)


def _write(path: epath.Path, items: Iterable[tuple[str, Arrays]], history: np.ndarray) -> None:
    for name, arrays in items:
        _checkpointer().save(path / name, arrays)
    rows = io.BytesIO()
    np.save(rows, history)
    write_whole(path / HISTORY, rows.getvalue())
    sums = {file.relative_to(path).as_posix(): _digest(file) for file in _files(path)}
    write_whole(path / CHECKSUMS, json.dumps(sums, indent=1).encode())


def _files(path: epath.Path) -> Iterator[epath.Path]:
    for child in path.iterdir():
        yield from _files(child) if child.is_dir() else [child]


def _digest(path: epath.Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class _OwnArrays(ocp.type_handlers.NumpyHandler):
    """Orbax takes NumPy arrays to be the same on all hosts, and writes them on the first only."""

    async def _background_serialize(self, values: Any, infos: Any, args: Any = None) -> None:
        async def write(value: np.ndarray, info: Any, arg: Any) -> None:
            await info.await_path_creation()
            spec = tensorstore_utils.build_array_write_spec(
                info=info,
                arg=arg,
                global_shape=value.shape,
                local_shape=value.shape,
                dtype=value.dtype,
                use_ocdbt=True,
                process_index=jax.process_index(),
            )
            await self._open_and_write(value, spec.json, info.ts_context)

        # After a failure the other writes must end too, before the folder is cleared away.
        for error in await asyncio.gather(*map(write, values, infos, args), return_exceptions=True):
            if error is not None:
                raise error


def _checkpointer() -> Any:
    """One that waits for its writes, and for no other host."""
    host = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host})
    handlers = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, _OwnArrays(deepcopy_host_arrays=False)),
        (jax.Array, ocp.type_handlers.get_type_handler(jax.Array)),
    )
    handler = ocp.PyTreeCheckpointHandler(
        multiprocessing_options=alone, type_handler_registry=handlers
    )
    return ocp.Checkpointer(handler, multiprocessing_options=alone)
