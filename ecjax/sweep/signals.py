"""Hearing the signals that ask a sweep to stop."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

from ecjax.errors import Stopped


@contextlib.contextmanager
def hearing(hear: Callable[[int], None]) -> Iterator[None]:
    # Python delivers signals to the main thread alone.
    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    before = {number: signal.signal(number, lambda got, _: hear(got)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def stop_at_once(number: int) -> None:
    """For times when nothing is unsaved, such as while a sweep compiles."""
    raise Stopped(number)
