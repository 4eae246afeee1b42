"""Named arrays as an Orbax checkpoint that each host writes by itself."""

import asyncio
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore

from ecjax.store.files import Location

Arrays = dict[str, np.ndarray]


def write(folder: Location, arrays: Arrays) -> None:
    def write_and_verify(path: Path) -> None:
        _checkpointer().save(path, arrays)
        # Orbax takes a folder that it fails to list for an empty one, and leaves its index out.
        index = set(tensorstore.KvStore.open(_database(path)).result().list().result())
        if not index.issuperset(f"{name}/.zarray".encode() for name in arrays):
            raise OSError("its index lacks some of the arrays")

    folder.write_with(write_and_verify)


def read(folder: Location) -> Arrays:
    return folder.read_with(lambda path: _checkpointer().restore(path))


class _OnEveryHost(ocp.type_handlers.NumpyHandler):
    """Orbax writes NumPy arrays on the first host only, and refuses one host's JAX arrays."""

    async def serialize(
        self, values: Sequence[np.ndarray], infos: Sequence[Any], args: Any = None
    ) -> list[Any]:
        await infos[0].await_path_creation()
        # Orbax merges the databases in folders of this name.
        database = _database(infos[0].parent_dir / "ocdbt.process_0")
        # One transaction makes one data file, where a bucket would be slow to take dozens.
        context, together = tensorstore.Context(), tensorstore.Transaction(atomic=True)

        async def write_one(value: np.ndarray, name: str) -> None:
            spec = {"driver": "zarr", "kvstore": database | {"path": name}}
            array = await tensorstore.open(
                spec | {"metadata": {"compressor": {"id": "zstd"}}},
                create=True,
                dtype=tensorstore.dtype(value.dtype),
                shape=value.shape,
                context=context,
                transaction=together,
            )
            await array.write(value)

        await asyncio.gather(*map(write_one, values, (info.name for info in infos)))
        await together.commit_async()
        return []


def _database(folder: Path) -> dict[str, Any]:
    return {"driver": "ocdbt", "base": {"driver": "file", "path": f"{folder}/"}}


def _checkpointer() -> Any:
    """One that waits for its writes, and for no other host."""
    host = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host})
    handlers = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, _OnEveryHost()), (jax.Array, ocp.type_handlers.get_type_handler(jax.Array))
    )
    handler = ocp.PyTreeCheckpointHandler(
        multiprocessing_options=alone, type_handler_registry=handlers
    )
    return ocp.Checkpointer(handler, multiprocessing_options=alone)
