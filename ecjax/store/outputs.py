"""What ecjax may overwrite or delete. Every file that is meant for the user is written here.

Each is recorded, with its checksum, under `.ecjax/written/`. A file that still matches its record
is replaced. One that was edited since is first copied to `replaced/`. Any other is the user's.
"""

import hashlib
import itertools
import json
import re
from collections.abc import Callable, Iterable
from pathlib import PurePosixPath

from ecjax.errors import InputError
from ecjax.messages import say
from ecjax.store.files import Location

RECORDS = ".ecjax"


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


class Outputs:
    """One kind of output, such as reports, in one folder. Names are relative paths.

    `is_reserved` names files that count as edited, not as the user's, when they have no record.
    """

    def __init__(
        self, root: Location, kind: str, is_reserved: Callable[[str], bool] = lambda name: False
    ) -> None:
        self._root, self._kind, self._is_reserved = root, kind, is_reserved

    def is_intact(self, name: str) -> bool:
        """Whether the file is there, just as ecjax wrote it."""
        content = (self._root / name).read()
        return content is not None and checksum(content) in (self._record(name) or ())

    def may_write(self, name: str) -> bool:
        path = self._root / name
        if not path.exists():
            return True
        return path.is_file() and (self._is_reserved(name) or self._record(name) is not None)

    def check(self, names: Iterable[str]) -> None:
        """Refuse before anything is written, if one of these would take the place of the user's."""
        for name in names:
            for folder in PurePosixPath(name).parents:
                if (
                    path := self._root / folder.as_posix() if folder.name else self._root
                ).is_file():
                    raise InputError(f"{path} is a file, where a folder must go; move it away")
            if not self.may_write(name):
                raise InputError(
                    f"{self._root / name} is not a {self._kind} that ecjax has a record of, "
                    "so it is left alone; move it away, or write elsewhere"
                )

    def write(self, files: dict[str, bytes]) -> None:
        self.check(files)
        for name, content in files.items():
            found, known = (self._root / name).read(), self._record(name) or []
            if found == content and checksum(content) in known:
                continue
            if found not in (None, content) and checksum(found or b"") not in known:
                self._keep(name, found or b"")
            # Both are recorded, since a crash may leave either.
            sums = [checksum(content), *(s for s in known if found and s == checksum(found))]
            self._record_file(name).write(json.dumps({self._kind: sums}).encode())
            (self._root / name).write(content)

    def remove(self, name: str) -> None:
        """Remove a file that is out of date, unless it is the user's."""
        if self.may_write(name) and (found := (self._root / name).read()) is not None:
            if not self.is_intact(name):
                self._keep(name, found)
            (self._root / name).remove()

    def keep(self, name: str) -> None:
        """Copy a file to `replaced/`, since what will replace it holds less."""
        if (found := (self._root / name).read()) is not None:
            self._keep(name, found)

    def _keep(self, name: str, content: bytes) -> None:
        path = PurePosixPath("replaced", name)
        numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
        places = (self._root / str(each) for each in itertools.chain([path], numbered))
        place = next(place for place in places if place.read() in (None, content))
        place.write(content)
        say(f"The earlier {name} is kept as {place}.")

    def _record_file(self, name: str) -> Location:
        return self._root / RECORDS / "written" / f"{name}.json"

    def _record(self, name: str) -> list[str] | None:
        if (content := self._record_file(name).read()) is None:
            return None
        try:
            return json.loads(content).get(self._kind)
        except ValueError:
            return []


def remove_matching(folder: Location, pattern: str, but: Iterable[str] = ()) -> None:
    """Clear away files whose names only ecjax gives, such as checksums, and their drafts."""
    for name in set(folder.names()) - set(but):
        if re.fullmatch(rf"{pattern}|\.{pattern}\.draft", name):
            (folder / name).remove()
