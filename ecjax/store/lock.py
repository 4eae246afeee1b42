"""One sweep per folder at a time, across hosts.

The kernel's file lock settles it on one host. Not every shared file system has one or passes it on,
and a bucket has none, so the holder also keeps rewriting a lease. One that stops changing was left
by a dead process.
"""

import contextlib
import errno
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock

from ecjax.errors import InputError, StorageError
from ecjax.store.files import Location
from ecjax.store.folder import Folder

RENEWAL_SECONDS = 2.0
PATIENCE_SECONDS = 15.0
NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
WRONG_PLACE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOENT, errno.ENOTDIR, errno.EEXIST)


@contextlib.contextmanager
def hold(folder: Folder) -> Iterator[Callable[[], None]]:
    """Make the folder and hold it. The function given raises if the hold may have been lost."""
    path = folder.path / ".lease"
    with contextlib.ExitStack() as stack:
        is_locked = not folder.path.is_remote and _lock(folder, path, stack)
        found = _read(path)
        if found and not (is_locked and found.get("host") == socket.gethostname()):
            _outwait(folder, path, found)
        lease = _Lease(path)
        stack.callback(lease.release)
        yield lease.check


def _lock(folder: Folder, lease: Location, stack: contextlib.ExitStack) -> bool:
    """Take the kernel's lock, if the file system has one."""

    def take() -> bool:
        try:
            Path(folder.path).mkdir(parents=True, exist_ok=True)
            # A soft lock would outlive a crash.
            lock = filelock.FileLock(Path(folder.path, ".lock"), timeout=0, fallback_to_soft=False)
            stack.enter_context(lock)
        except filelock.Timeout:
            raise _in_use(folder, _read(lease)) from None
        except OSError as error:
            if error.errno in NO_LOCKS:
                return False
            if error.errno not in WRONG_PLACE:
                raise
            raise InputError(
                f"cannot write to {folder.name}: {error.strerror}; choose another folder"
            ) from None
        return True

    return folder.path.attempt("write", take)


def _outwait(folder: Folder, path: Location, found: dict[str, Any]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline and (now := _read(path)):
        if now != found:
            raise _in_use(folder, now)
        time.sleep(RENEWAL_SECONDS / 4)


class _Lease:
    def __init__(self, path: Location) -> None:
        self._path, self._token = path, uuid.uuid4().hex
        self._released = threading.Event()
        self._write()
        self._renewer = threading.Thread(target=self._renew, daemon=True)
        self._renewer.start()

    def check(self) -> None:
        if not self._is_mine():
            raise StorageError(f"another process has taken over {self._path.parent}; let it finish")

    def release(self) -> None:
        self._released.set()
        self._renewer.join()
        with contextlib.suppress(StorageError):
            if self._is_mine():
                self._path.remove()

    def _is_mine(self) -> bool:
        if found := _read(self._path):
            return found.get("token") == self._token
        # After a long pause, another process may have come and gone.
        return time.time() - self._renewed < PATIENCE_SECONDS

    def _renew(self) -> None:
        while not self._released.wait(RENEWAL_SECONDS):
            # The sweep's own reads and writes report a fault that lasts.
            with contextlib.suppress(StorageError):
                if self._is_mine():
                    self._write()

    def _write(self) -> None:
        now = time.time()
        holder = {"host": socket.gethostname(), "pid": os.getpid(), "token": self._token}
        self._path.write(json.dumps(holder | {"time": now}).encode())
        self._renewed = now


def _read(path: Location) -> dict[str, Any]:
    try:
        return json.loads(path.read() or b"{}")
    except ValueError:
        return {}


def _in_use(folder: Folder, lease: dict[str, Any]) -> InputError:
    holder = f"process {lease.get('pid')} on {lease.get('host')}" if lease else "another process"
    return InputError(f"{folder.name} is in use by {holder}; wait for it or stop it")
