"""A worker process. It serves each batch on a connection and a thread of its own."""

import contextlib
import os
import pickle
import signal
import socket
import threading
import time
import traceback
from multiprocessing.connection import Connection, wait
from typing import Any

from ecjax.errors import describe
from ecjax.simulators import shipment

# Schedulers send these to all processes of a job. The parent needs its workers until it has saved.
LEFT_TO_THE_PARENT = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU")
WATCH_SECONDS = 0.5
CLOSING_SECONDS = 2.0
_unpacking = threading.Lock()


def parents_signals() -> list[signal.Signals]:
    return [signal.Signals[name] for name in LEFT_TO_THE_PARENT]


def main(descriptor: int, parent: int) -> None:
    for number in parents_signals():
        # An ignored signal would stay ignored in the programs that a simulator starts.
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, parents_signals())
    control, threads = socket.socket(fileno=descriptor), list[threading.Thread]()
    control.set_inheritable(False)
    try:
        # A fork of the parent may hold the socket open after the parent has gone.
        while os.getppid() == parent:
            if wait([control], WATCH_SECONDS):
                if not (received := socket.recv_fds(control, 1, 1)[1]):
                    break
                os.set_inheritable(received[0], False)
                thread = threading.Thread(target=_serve, args=[Connection(received[0])])
                thread.start()
                threads = [thread, *filter(threading.Thread.is_alive, threads)]
        deadline = time.monotonic() + CLOSING_SECONDS
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))
    finally:
        # With any programs that simulators have started, and even if a step never returns.
        os.killpg(0, signal.SIGKILL)


def _serve(connection: Connection) -> None:
    """Each request gets a pair: a result, or else an exception."""
    batch: Any = None
    with connection, contextlib.suppress(EOFError, OSError):
        while True:
            command, *inputs = pickle.loads(connection.recv_bytes())
            try:
                if command == "open":
                    with _unpacking:
                        task = shipment.unpack(inputs[0])
                    batch, result = task.batch(inputs[1]), None
                elif command == "reset":
                    result = batch.reset()
                else:
                    batch.send(*inputs)
                    result = batch.receive()
                reply = pickle.dumps((result, None))
            except BaseException as error:
                reply = pickle.dumps((None, _portable(error)))
            connection.send_bytes(reply)
    if batch is not None:
        batch.close()


def _portable(error: BaseException) -> Exception:
    trace = "".join(traceback.format_exception(error)).rstrip()
    try:
        copy = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = None
    if not isinstance(copy, Exception):
        copy = RuntimeError(describe(error))
    copy.add_note(f"In a simulator's worker process:\n{trace}")
    return copy
