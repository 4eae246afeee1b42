"""Numbered checkpoints of one part of a sweep, with checksums.

A checkpoint is a folder with the Orbax item `state`, the part's metrics so far, a list of its
pieces of replay, and `checksums.json`. That file is written last: without it the checkpoint does
not count. Damage means a file that is absent or differs. One that cannot be read is an error.
"""

import contextlib
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ecjax.errors import StorageError
from ecjax.store import files, migrations, rows
from ecjax.store.files import Location
from ecjax.store.folder import Folder
from ecjax.store.outputs import checksum, remove_matching
from ecjax.store.pieces import Entry, Piece, PieceStore

CHECKSUMS, HISTORY, REPLAY, STATE = "checksums.json", "history.npy", "replay.json", "state"
NUMBERED = r"\d{6,}"


class Checkpoint:
    def __init__(self, path: Location, pieces: PieceStore) -> None:
        self.path, self._pieces = path, pieces

    def is_complete(self) -> bool:
        return (self.path / CHECKSUMS).exists()

    def is_sound(self, with_replay: bool = True) -> bool:
        if not self._matches(("",) if with_replay else (STATE, HISTORY)):
            return False
        return not with_replay or self._pieces.are_sound(self.entries() or [])

    def history(self) -> np.ndarray | None:
        """None if it is damaged."""
        content = (self.path / HISTORY).read()
        if content is None or checksum(content) != self._sums().get(HISTORY):
            return None
        return rows.joined([np.load(io.BytesIO(content))])

    def state(self) -> dict[str, np.ndarray]:
        # Loading Orbax takes a second, which a report need not pay.
        from ecjax.store import arrays

        saved = arrays.read(self.path / STATE)
        return migrations.arrays(saved)

    def entries(self) -> list[Entry] | None:
        """Its pieces, oldest first. None in format 1, where a checkpoint held its own replay."""
        if REPLAY not in self._sums() or not self._matches([REPLAY]):
            return None
        return [Entry(**entry) for entry in json.loads((self.path / REPLAY).read() or b"")]

    def replay(self) -> Iterator[Piece]:
        """Later pieces overwrite earlier ones."""
        from ecjax.store import arrays

        if (entries := self.entries()) is not None:
            yield from map(self._pieces.read, entries)
            return
        if not self._sums() or REPLAY in self._sums():
            raise StorageError(f"{self.path} has just been damaged; repeat the command")
        for item in sorted({name.partition("/")[0] for name in self._sums()} - {STATE, HISTORY}):
            for name, slots in arrays.read(self.path / item).items():
                block, column, start = map(int, name.split("_"))
                yield Piece(block, column, np.full(len(slots), start), slots)

    def _sums(self) -> dict[str, str]:
        try:
            return json.loads((self.path / CHECKSUMS).read() or b"{}")
        except ValueError:
            return {}

    def _matches(self, prefixes: Sequence[str]) -> bool:
        sums = self._sums()
        names = [name for name in sums if name.startswith(tuple(prefixes))]

        def matches(name: str) -> bool:
            content = (self.path / name).read()
            return content is not None and checksum(content) == sums[name]

        return bool(names) and all(files.each(matches, names))


class PartCheckpoints:
    """Keeps the newest checkpoint and the good one before it."""

    def __init__(self, folder: Folder, part: int) -> None:
        self.path = folder.checkpoints / f"part-{part:04d}"
        self.pieces = PieceStore(self.path)
        self.latest: Checkpoint | None = None
        self._mark = folder.saved_marks / self.path.name
        self.passed_over: list[Checkpoint] = []
        """Newer than the latest, but damaged or incomplete."""

    def newest_first(self) -> list[Checkpoint]:
        numbers = (name for name in self.path.names() if re.fullmatch(NUMBERED, name))
        ordered = sorted(numbers, key=int, reverse=True)
        return [Checkpoint(self.path / name, self.pieces) for name in ordered]

    def newest_complete(self) -> Checkpoint | None:
        return next((each for each in self.newest_first() if each.is_complete()), None)

    def newest_history(self) -> np.ndarray | None:
        found = (checkpoint.history() for checkpoint in self.newest_first())
        return next((history for history in found if history is not None), None)

    def was_saved(self) -> bool:
        return self._mark.exists() or self.newest_complete() is not None

    def find_latest(self, with_replay: bool = True) -> Checkpoint | None:
        """Settle on the newest checkpoint that is whole."""
        found = self.newest_first()
        self.latest = next((each for each in found if each.is_sound(with_replay)), None)
        self.passed_over = found[: found.index(self.latest)] if self.latest else found
        return self.latest

    def remove(self) -> None:
        self._mark.remove()
        self._keep_only([])
        if not self.path.files():
            self.path.remove()

    def save(
        self,
        state: dict[str, np.ndarray],
        history: np.ndarray,
        shared: list[Entry],
        new: Iterable[Piece],
    ) -> list[Entry]:
        """Write a checkpoint whose replay is some earlier pieces and some new ones."""
        from ecjax.store import arrays

        older = self.newest_first()
        path = self.path / f"{int(older[0].path.name) + 1 if older else 1:06d}"
        try:
            arrays.write(path / STATE, state)
            entries = shared + self.pieces.write(new)
            _finish(path, history, entries)
        except BaseException:
            self._tidy([each for each in older if each.is_complete()])
            raise
        # What is damaged may still hold the best policies, until training has come as far again.
        self.passed_over = [c for c in self.passed_over if _rows_in(c) > len(history)]
        before, self.latest = self.latest, Checkpoint(path, self.pieces)
        if not self._mark.exists():
            self._mark.write(b"")
        self._tidy([self.latest, *filter(None, [before]), *self.passed_over])
        return entries

    def _tidy(self, kept: list[Checkpoint]) -> None:
        # The next save clears away what this one could not.
        with contextlib.suppress(StorageError):
            self._keep_only(kept)

    def _keep_only(self, kept: list[Checkpoint]) -> None:
        names = [each.path.name for each in kept]
        for checkpoint in self.newest_first():
            if checkpoint.path.name not in names:
                (checkpoint.path / CHECKSUMS).remove()
        remove_matching(self.path, NUMBERED, but=names)
        self.pieces.keep_only([entry for each in kept for entry in each.entries() or []])


def _finish(path: Location, history: np.ndarray, entries: list[Entry]) -> None:
    stream = io.BytesIO()
    np.save(stream, history)
    own = {HISTORY: stream.getvalue(), REPLAY: json.dumps([e._asdict() for e in entries]).encode()}
    for name, content in own.items():
        (path / name).write(content)
    names = [f"{STATE}/{name}" for name in (path / STATE).files()]
    sums = files.each(lambda name: checksum((path / name).read() or b""), names)
    listed = dict(zip(names, sums, strict=True)) | {k: checksum(v) for k, v in own.items()}
    (path / CHECKSUMS).write(json.dumps(listed, indent=1).encode())


def _rows_in(checkpoint: Checkpoint) -> int:
    return 0 if (history := checkpoint.history()) is None else len(history)
