"""Batches of simulators in worker processes, which all pools share.

Workers are new interpreters: a fork would inherit JAX's threads, and `multiprocessing` would run
the user's script again. An executor such as loky's cannot keep a simulator in a chosen process.
"""

import atexit
import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from ecjax.errors import HostError
from ecjax.simulators import worker
from ecjax.simulators.batch import Step

# One for a block's training and one for its tests. More pools than that share workers.
WORKERS_PER_CORE = 2
IDLE_SECONDS = 60.0
ONE_THREAD = {f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "MKL")}
PROGRAM = """
import sys
sys.path[:] = sys.argv[3:]
from ecjax.simulators import worker
worker.main(*map(int, sys.argv[1:3]))
"""


class _Worker:
    def __init__(self) -> None:
        self.batches, self.is_retired = 0, False
        self._control, theirs = socket.socketpair()
        inputs = map(str, (theirs.fileno(), os.getpid(), *sys.path))
        # It inherits the mask, and so is safe until it has handlers of its own.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, worker.parents_signals())
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-c", PROGRAM, *inputs],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                # A task that uses JAX must not claim the accelerator.
                env=ONE_THREAD | os.environ | {"JAX_PLATFORMS": "cpu"},
                start_new_session=True,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            theirs.close()

    def connect(self) -> Connection:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            # A default timeout, which any library may set, would make them non-blocking.
            ours.setblocking(True)
            theirs.setblocking(True)
            socket.send_fds(self._control, [b"."], [theirs.fileno()])
            return Connection(ours.detach())

    def dismiss(self) -> None:
        self._control.close()

    def wait(self) -> int:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self.process.wait(worker.CLOSING_SECONDS + 1)
        self.process.kill()
        return self.process.wait()


class _Crew:
    def __init__(self) -> None:
        self.workers: list[_Worker] = []
        self._lock = threading.RLock()
        self._timer: threading.Timer | None = None

    def take(self, count: int) -> list[_Worker]:
        """Up to `count` workers: idle ones, then new ones, then the least busy."""
        has_mask = hasattr(os, "sched_getaffinity")
        cores = len(os.sched_getaffinity(0)) if has_mask else os.cpu_count() or 1
        with self._lock:
            if self._timer is not None:
                self._timer.cancel()
            self.workers = [each for each in self.workers if each.process.poll() is None]
            ready = [each for each in self.workers if not each.is_retired]
            lacking = count - sum(not each.batches for each in ready)
            for _ in range(min(lacking, WORKERS_PER_CORE * cores - len(ready))):
                self.workers.append(_Worker())
                ready.append(self.workers[-1])
            taken = sorted(ready, key=lambda each: each.batches)[:count]
            for each in taken:
                each.batches += 1
            return taken

    def give_back(self, taken: Sequence[_Worker]) -> None:
        with self._lock:
            for each in taken:
                each.batches -= 1
            self._stop([each for each in taken if each.is_retired and not each.batches])
            if taken and not any(each.batches for each in self.workers):
                self._timer = threading.Timer(IDLE_SECONDS, self.retire)
                self._timer.daemon = True
                # Python starts no threads while it exits.
                with contextlib.suppress(RuntimeError):
                    self._timer.start()

    def retire(self) -> None:
        """Give the present workers no more batches. Each stops once it has none."""
        with self._lock:
            for each in self.workers:
                each.is_retired = True
            self._stop([each for each in self.workers if not each.batches])

    def stop_all(self) -> None:
        self._stop(self.workers)

    def _stop(self, some: Sequence[_Worker]) -> None:
        for each in some:
            each.dismiss()
        for each in some:
            each.wait()


crew = _Crew()
atexit.register(crew.stop_all)


class RemoteBatch:
    """A `Batch` whose simulators are dealt out to workers in turn."""

    def __init__(self, name: str, packed: bytes, seeds: Sequence[int], workers: int) -> None:
        self._name, self._size = name, len(seeds)
        self._workers = crew.take(workers)
        self._connections: list[Connection] = []
        count = len(self._workers)
        try:
            for each in self._workers:
                self._connections.append(each.connect())
            for place in range(count):
                self._ask(place, "open", packed, seeds[place::count])
            for place in range(count):
                self._answer(place)
        except BaseException:
            self.close()
            raise

    def reset(self) -> list[Any]:
        for place in self._deal(range(self._size)):
            self._ask(place, "reset")
        return self.receive()

    def send(self, rows: Sequence[int], actions: np.ndarray) -> None:
        count = len(self._workers)
        for place, share in self._deal(rows).items():
            self._ask(place, "step", [rows[i] // count for i in share], actions[share])

    def receive(self) -> list[Step]:
        found: dict[int, Any] = {}
        for place, share in self._shares.items():
            found.update(zip(share, self._answer(place), strict=True))
        return [found[i] for i in range(len(found))]

    def close(self) -> None:
        for connection in self._connections:
            connection.close()
        taken, self._workers = self._workers, []
        crew.give_back(taken)

    def _deal(self, rows: Sequence[int]) -> dict[int, list[int]]:
        """For each worker, where its simulators are among `rows`."""
        self._shares: dict[int, list[int]] = {}
        for i, row in enumerate(rows):
            self._shares.setdefault(row % len(self._workers), []).append(i)
        return self._shares

    def _ask(self, place: int, *request: Any) -> None:
        with self._watching(place):
            self._connections[place].send_bytes(pickle.dumps(request))

    def _answer(self, place: int) -> Any:
        with self._watching(place):
            result, error = pickle.loads(self._connections[place].recv_bytes())
        if error is not None:
            raise error
        return result

    @contextlib.contextmanager
    def _watching(self, place: int) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError):
            status = self._workers[place].wait()
            how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise HostError(
                f"a worker process that simulates {self._name} has died ({how}); look for a crash "
                "in the task or a lack of memory, then resume"
            ) from None
