"""Progress on standard error: a bar on a terminal, plain lines elsewhere."""

import sys
import time

from tqdm import tqdm

from ecjax.messages import dispensable, say

LINE_SECONDS = 15.0
_UNITS = {"unit": " steps", "unit_scale": True}
_LINE = "{percentage:3.0f}%  {n_fmt}/{total_fmt} steps  {rate_noinv_fmt}  {remaining} left"


class Progress:
    """Counts environment steps, summed over the runs."""

    def __init__(self, total: int, done: int, shown: bool) -> None:
        self._total, self._at_start, self._shown = total, done, shown
        self._bar = tqdm(
            total=total, initial=done, disable=not (shown and sys.stderr.isatty()), **_UNITS
        )
        self._last_line = (time.monotonic(), done)

    def update(self, done: int) -> None:
        if done == self._at_start:
            # Time spent compiling says nothing about the time left.
            self._last_line = (time.monotonic(), done)
        if not self._bar.disable:
            with dispensable(sys.stderr):
                self._bar.update(done - self._bar.n)
            return
        then, done_then = self._last_line
        elapsed = time.monotonic() - then
        if self._shown and elapsed >= LINE_SECONDS:
            meter = {"initial": done_then, "bar_format": _LINE, **_UNITS}
            say(tqdm.format_meter(done, self._total, elapsed, **meter))
            self._last_line = (time.monotonic(), done)

    def close(self) -> None:
        with dispensable(sys.stderr):
            self._bar.close()
