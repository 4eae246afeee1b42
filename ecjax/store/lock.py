"""One sweep per folder at a time, across hosts.

The kernel's file lock settles it on one host. Not every shared file system passes that on, and a
bucket has none, so the holder also keeps rewriting a lease. One that stops changing was left by a
dead process.
"""

import contextlib
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import filelock
from etils import epath

from ecjax.errors import InputError, StorageError
from ecjax.store.folder import Folder, write_whole

RENEWAL_SECONDS = 2.0
PATIENCE_SECONDS = 15.0


@contextlib.contextmanager
def hold(folder: Folder) -> Iterator[Callable[[], None]]:
    """Make the folder and hold it. The function given raises if the hold has been lost."""
    path = folder.path / ".lease"
    with contextlib.ExitStack() as stack:
        try:
            folder.path.mkdir(parents=True, exist_ok=True)
            if not folder.is_remote:
                stack.enter_context(filelock.FileLock(folder.path / ".lock", timeout=0))
        except filelock.Timeout:
            raise _in_use(folder, _read(path)) from None
        except OSError as error:
            raise InputError(
                f"cannot write to {folder.name}: {error.strerror}; choose another folder"
            ) from None
        _outwait(folder, path)
        lease = _Lease(path)
        stack.callback(lease.release)
        yield lease.check


def _outwait(folder: Folder, path: epath.Path) -> None:
    found = _read(path)
    if not found or (found.get("host") == socket.gethostname() and not folder.is_remote):
        return
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline and (now := _read(path)):
        if now != found:
            raise _in_use(folder, now)
        time.sleep(RENEWAL_SECONDS / 4)


class _Lease:
    def __init__(self, path: epath.Path) -> None:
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
        if self._is_mine():
            with contextlib.suppress(OSError):
                self._path.unlink()

    def _is_mine(self) -> bool:
        return _read(self._path).get("token", self._token) == self._token

    def _renew(self) -> None:
        while not self._released.wait(RENEWAL_SECONDS) and self._is_mine():
            # A full disk is reported by the sweep's own writes.
            with contextlib.suppress(StorageError):
                self._write()

    def _write(self) -> None:
        holder = {"host": socket.gethostname(), "pid": os.getpid(), "token": self._token}
        write_whole(self._path, json.dumps(holder | {"time": time.time()}).encode())


def _read(path: epath.Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}


def _in_use(folder: Folder, lease: dict[str, Any]) -> InputError:
    holder = f"process {lease['pid']} on {lease['host']}" if lease else "another process"
    return InputError(f"{folder.name} is in use by {holder}; wait for it or stop it")
