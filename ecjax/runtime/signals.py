"""Hearing the signals that would end the process."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

ASKING = (signal.SIGINT, signal.SIGTERM)
# Left out are faults such as SIGSEGV, after which nothing can be trusted.
_NAMES = ("HUP", "QUIT", "USR1", "USR2", "XCPU", "ALRM", "VTALRM", "PROF", "IO", "PWR", "STKFLT")
_REAL_TIME = range(getattr(signal, "SIGRTMIN", 1), getattr(signal, "SIGRTMAX", 0) + 1)
OTHERS = (*filter(None, (getattr(signal, f"SIG{name}", None) for name in _NAMES)), *_REAL_TIME)


class _Handler:
    def __init__(self, hear: Callable[[int], Any]) -> None:
        self._hear = hear

    def __call__(self, number: int, frame: Any) -> None:
        self._hear(number)


@contextlib.contextmanager
def hearing(hear: Callable[[int], Any]) -> Iterator[None]:
    """Another signal that is ignored, as under nohup, or that a program handles, is left to it."""

    def is_free(number: int) -> bool:
        handler = signal.getsignal(number)
        return handler == signal.SIG_DFL or isinstance(handler, _Handler)

    # Python delivers signals to the main thread alone.
    is_main = threading.current_thread() is threading.main_thread()
    numbers = (*ASKING, *filter(is_free, OTHERS)) if is_main else ()
    before = {number: signal.signal(number, _Handler(hear)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
