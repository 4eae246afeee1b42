"""How the hosts of one sweep talk. They pass only small notes, through `jax.distributed`."""

import itertools
import json
from collections.abc import Callable
from typing import Any

import jax
import orbax.checkpoint as ocp

from ecjax.errors import InputError, StorageError

_sweep_numbers = itertools.count()
_WAIT_MS = 3_600_000
_ERRORS = {error.__name__: error for error in (InputError, StorageError)}


class Team:
    """The processes that run a sweep together. The first one leads."""

    def __init__(self) -> None:
        self.rank, self.size = jax.process_index(), jax.process_count()
        self.leads = self.rank == 0
        self._client = ocp.multihost.get_jax_distributed_client() if self.size > 1 else None
        self._prefix = f"ecjax/{next(_sweep_numbers)}"
        self._own_notes: dict[str, Any] = {}

    def post(self, topic: str, note: Any) -> None:
        if self._own_notes.get(topic) != note and self._client:
            key = f"{self._prefix}/{topic}/{self.rank}"
            self._client.key_value_set(key, json.dumps(note), allow_overwrite=True)
        self._own_notes[topic] = note

    def notes(self, topic: str) -> list[Any]:
        """The latest note of each process that has posted one."""
        if self._client is None:
            return [self._own_notes[topic]] if topic in self._own_notes else []
        posted = self._client.key_value_dir_get(f"{self._prefix}/{topic}/")
        return [json.loads(note) for _, note in posted]

    def gather(self, topic: str, note: Any) -> list[Any]:
        """Post a note and wait for everyone's."""
        self.post(topic, note)
        if self._client is None:
            return [note]
        keys = (f"{self._prefix}/{topic}/{rank}" for rank in range(self.size))
        return [json.loads(self._client.blocking_key_value_get(key, _WAIT_MS)) for key in keys]

    def pool(self, topic: str, notes: list[Any]) -> list[Any]:
        """Everyone's lists as one."""
        return list(itertools.chain(*self.gather(topic, notes)))

    def decide(self, topic: str, decision: Callable[[], Any]) -> Any:
        """Have the leader call a function. Everyone gets its result, or its refusal."""
        try:
            note = {"result": decision() if self.leads else None}
        except (InputError, StorageError) as error:
            self.gather(topic, {"error": type(error).__name__, "message": str(error)})
            raise
        note = self.gather(topic, note)[0]
        if "error" in note:
            raise _ERRORS[note["error"]](note["message"])
        return note["result"]
