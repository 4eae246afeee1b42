"""Writing to a terminal or a pipe that may have gone away."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import TextIO

from tqdm import tqdm


def say(message: str) -> None:
    """Write a line to standard error, above any progress bar."""
    with dispensable(sys.stderr):
        tqdm.write(message, file=sys.stderr)


@contextlib.contextmanager
def dispensable(stream: TextIO, error: type[OSError] = OSError) -> Iterator[None]:
    """If writing fails, as after `| head` or a dropped ssh session, discard all later output."""
    try:
        yield
        stream.flush()
    except error:
        with contextlib.suppress(OSError), open(os.devnull, "w") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), stream.fileno())
