"""Stretches of replay, each in a compressed file that is named after its checksum.

Successive checkpoints share the pieces that have not changed, so each has a spare copy.
"""

import collections
import io
from collections.abc import Iterable
from concurrent import futures
from typing import NamedTuple

import numpy as np
import zstandard

from ecjax.errors import StorageError
from ecjax.messages import say
from ecjax.store import files
from ecjax.store.files import Location
from ecjax.store.outputs import checksum, remove_matching

# Each holds a few times a piece's size in memory.
WRITERS = 4
# Negative levels find repeats but skip entropy coding, which is slow and gains little on floats.
LEVEL = -1


class Piece(NamedTuple):
    block: int
    column: int
    first: np.ndarray
    """The slot at which it begins in each ring: `[runs]`, or `[runs, envs]`. It may wrap round."""
    slots: np.ndarray
    """`[runs, count, ...]`."""
    advance: int = 0
    """How many of those slots are new in every ring."""
    has_spare: bool = True


class Entry(NamedTuple):
    """How a checkpoint refers to a piece."""

    checksum: str
    block: int
    column: int
    length: int
    advance: int


class PieceStore:
    def __init__(self, part: Location) -> None:
        self._folders = part / "replay", part / "replay-spare"
        self._damaged: set[Location] = set()

    def write(self, pieces: Iterable[Piece]) -> list[Entry]:
        """Take a few pieces at a time, so that memory is needed only for those."""
        entries: list[Entry] = []
        with futures.ThreadPoolExecutor(WRITERS) as threads:
            under_way: collections.deque[futures.Future[Entry]] = collections.deque()
            for piece in pieces:
                under_way.append(threads.submit(self._write, piece))
                if len(under_way) == WRITERS:
                    entries.append(under_way.popleft().result())
            return entries + [each.result() for each in under_way]

    def read(self, entry: Entry) -> Piece:
        if (content := self._sound_content(entry)) is None:
            raise StorageError(
                f"{self._copies(entry)[0]} has just been damaged; repeat the command"
            )
        stream = io.BytesIO(zstandard.decompress(content))
        return Piece(entry.block, entry.column, np.load(stream), np.load(stream), entry.advance)

    def are_sound(self, entries: list[Entry]) -> bool:
        """Whether each has a sound copy. Damaged ones are noted, for `secure` to replace."""

        def is_sound(entry: Entry) -> bool:
            first, spare = (self._checked(copy, entry) is not None for copy in self._copies(entry))
            if spare and not first:
                say(f"{self._copies(entry)[0]} is damaged or missing; using its spare.")
            return first or spare

        with futures.ThreadPoolExecutor(WRITERS) as threads:
            return all(list(threads.map(is_sound, entries)))

    def secure(self, entries: list[Entry]) -> bool:
        """Give each piece two copies, before it is shared. False if some piece has none left."""
        there = {folder / name for folder in self._folders for name in folder.names()}
        there -= self._damaged
        for entry in entries:
            for copy in (copy for copy in self._copies(entry) if copy not in there):
                if (content := self._sound_content(entry)) is None:
                    return False
                copy.write(content)
                self._damaged.discard(copy)
        return True

    def keep_only(self, entries: Iterable[Entry]) -> None:
        names = [self._copies(entry)[0].name for entry in entries]
        files.each(lambda at: remove_matching(at, r"[0-9a-f]{64}\.zst", names), list(self._folders))

    def _write(self, piece: Piece) -> Entry:
        stream = io.BytesIO()
        for array in (piece.first, piece.slots):
            np.save(stream, array)
        content = zstandard.compress(stream.getbuffer(), LEVEL)
        place = piece.block, piece.column, piece.slots.shape[1], piece.advance
        entry = Entry(checksum(content), *place)
        for copy in self._copies(entry)[: 1 + piece.has_spare]:
            copy.write(content)
        return entry

    def _copies(self, entry: Entry) -> list[Location]:
        return [folder / f"{entry.checksum}.zst" for folder in self._folders]

    def _sound_content(self, entry: Entry) -> bytes | None:
        return next(filter(None, (self._checked(c, entry) for c in self._copies(entry))), None)

    def _checked(self, copy: Location, entry: Entry) -> bytes | None:
        content = copy.read()
        if content is not None and checksum(content) != entry.checksum:
            self._damaged.add(copy)
            return None
        return content
