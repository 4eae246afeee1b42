"""Files on a disk or in a bucket. Every read and write of a sweep's folder goes through here.

A file is there, or it is absent, or `StorageError` says that this could not be found out. Errors
that may pass are tried again first.
"""

import contextlib
import errno
import functools
import os
import posixpath
import shutil
import stat
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from ecjax.errors import InputError, StorageError

T = TypeVar("T")

RETRY_SECONDS = (0.05, 0.2, 1.0, 4.0)
LASTING = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EPERM, errno.EROFS)
TRANSFERS_AT_ONCE = 16
_ADVICE = {
    "read": "nothing was deleted, so repeat the command once it can be read",
    "write": "make room or grant access, then repeat the command",
}


@dataclass(frozen=True)
class Location:
    """A file or a folder: an absolute local path, or a gs:// one."""

    text: str

    @staticmethod
    def of(path: str | os.PathLike[str]) -> "Location":
        text = os.fspath(path)
        if text.startswith("gs://"):
            return Location(text.rstrip("/"))
        if "://" in text:
            raise InputError(f"cannot use {text}; give a local folder or a gs:// path")
        return Location(Path(text).expanduser().resolve().as_posix())

    def __fspath__(self) -> str:
        return self.text

    def __str__(self) -> str:
        return self.text

    def __truediv__(self, name: str) -> "Location":
        return Location(posixpath.join(self.text, name))

    @property
    def name(self) -> str:
        return posixpath.basename(self.text)

    @property
    def parent(self) -> "Location":
        return Location(posixpath.dirname(self.text))

    @property
    def is_remote(self) -> bool:
        return self.text.startswith("gs://")

    def exists(self) -> bool:
        return self._look(self._system.is_folder, None) is not None

    def is_file(self) -> bool:
        return self._look(self._system.is_folder, None) is False

    def names(self) -> list[str]:
        """What a folder holds directly."""
        return sorted(self._look(self._system.names, []))

    def files(self) -> list[str]:
        """The relative paths of all files below a folder."""
        return sorted(self._look(self._system.files, []))

    def read(self) -> bytes | None:
        """None if there is no such file."""
        return self._look(self._system.read, None)

    def write(self, content: bytes) -> None:
        """Replace the file in one step, so that readers and crashes never see half of it."""
        self.attempt("write", lambda: self._system.write(self.text, content))

    def remove(self) -> None:
        """Remove a file or a whole folder, if it is there."""

        def remove() -> None:
            with contextlib.suppress(FileNotFoundError):
                self._system.remove(self.text)

        self.attempt("write", remove)

    def write_with(self, writer: Callable[[Path], None]) -> None:
        """Have a library make this folder. It is given a local path."""

        def write_afresh(path: Path) -> None:
            shutil.rmtree(path, ignore_errors=True)
            writer(path)

        with self._local_stand_in() as local:
            self.attempt("write", lambda: write_afresh(Path(local)))
            local._copy_to(self)

    def read_with(self, reader: Callable[[Path], T]) -> T:
        """Have a library read this folder. It is given a local path."""
        with self._local_stand_in() as local:
            self._copy_to(local)
            return self.attempt("read", lambda: reader(Path(local)))

    @contextlib.contextmanager
    def _local_stand_in(self) -> Iterator["Location"]:
        if not self.is_remote:
            yield self
            return
        with tempfile.TemporaryDirectory() as scratch:
            yield Location.of(scratch) / self.name

    def _copy_to(self, target: "Location") -> None:
        if target != self:
            each(lambda name: (target / name).write((self / name).read() or b""), self.files())

    @property
    def _system(self) -> "type[_Disk] | _Bucket":
        return _bucket() if self.is_remote else _Disk

    def _look(self, function: Callable[[str], Any], if_absent: Any) -> Any:
        def look() -> Any:
            try:
                return function(self.text)
            except (FileNotFoundError, NotADirectoryError):
                return if_absent

        return self.attempt("read", look)

    def attempt(self, verb: str, action: Callable[[], T]) -> T:
        """Do something here, and again after each error that may pass."""
        for wait in RETRY_SECONDS:
            try:
                with reporting_failure(self, verb):
                    return action()
            except StorageError as error:
                if not may_pass(error):
                    raise
            time.sleep(wait)
        with reporting_failure(self, verb):
            return action()


def may_pass(error: StorageError) -> bool:
    cause = error.__cause__
    return cause is not None and getattr(cause, "errno", None) not in LASTING


def each(function: Callable[[Any], T], items: list[Any]) -> list[T]:
    """Map a function that waits for storage."""
    with futures.ThreadPoolExecutor(TRANSFERS_AT_ONCE) as threads:
        return list(threads.map(function, items))


@contextlib.contextmanager
def reporting_failure(where: Location, verb: str = "write") -> Iterator[None]:
    try:
        yield
    except (StorageError, InputError):
        raise
    # TensorStore raises ValueError, and gcsfs errors of its own and of its HTTP clients.
    except Exception as error:
        cause = getattr(error, "strerror", None) or str(error).split(" [")[0] or repr(error)
        raise StorageError(f"cannot {verb} {where}: {cause}; {_ADVICE[verb]}") from error


class _Disk:
    """`Path.exists` and `os.walk` take any error for absence, so neither is used."""

    @staticmethod
    def is_folder(path: str) -> bool:
        return stat.S_ISDIR(Path(path).stat().st_mode)

    @staticmethod
    def names(path: str) -> list[str]:
        return [child.name for child in Path(path).iterdir()]

    @staticmethod
    def files(path: str) -> list[str]:
        found = []
        for entry in list(os.scandir(path)):
            below = _Disk.files(entry.path) if entry.is_dir() else None
            found += [entry.name] if below is None else [f"{entry.name}/{name}" for name in below]
        return found

    @staticmethod
    def read(path: str) -> bytes:
        return Path(path).read_bytes()

    @staticmethod
    def write(path: str, content: bytes) -> None:
        target = Path(path)
        draft = target.with_name(f".{target.name}.draft")
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)

    @staticmethod
    def remove(path: str) -> None:
        (shutil.rmtree if _Disk.is_folder(path) else os.unlink)(path)


class _Bucket:
    def __init__(self) -> None:
        import gcsfs

        # Other hosts write here too, so no listing may be remembered.
        self._fs = gcsfs.GCSFileSystem(use_listings_cache=False, skip_instance_cache=True)
        self.read = self._fs.cat_file

    def write(self, path: str, content: bytes) -> None:
        """An upload replaces an object in one step."""
        # A multipart upload, as for small files, takes a last carriage return for its own.
        in_one_chunk = {"chunksize": len(content)} if content.endswith(b"\r") else {}
        self._fs.pipe_file(path, content, consistency="size", **in_one_chunk)

    def is_folder(self, path: str) -> bool:
        return self._fs.info(path)["type"] == "directory"

    def names(self, path: str) -> list[str]:
        return list({name.partition("/")[0] for name in self._below(path, self._fs.ls(path))})

    def files(self, path: str) -> list[str]:
        return self._below(path, self._fs.find(path))

    def remove(self, path: str) -> None:
        each(self._fs.rm_file, [f"{path}/{name}" for name in self.files(path)] or [path])

    @staticmethod
    def _below(path: str, found: list[str]) -> list[str]:
        prefix = path.removeprefix("gs://") + "/"
        return [rest for name in found if name.startswith(prefix) and (rest := name[len(prefix) :])]


_bucket = functools.cache(_Bucket)
