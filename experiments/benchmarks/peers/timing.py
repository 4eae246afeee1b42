"""What the peers share: their arguments, and how they are timed and report."""

import functools
import json
import sys
import time
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

SECONDS = 5.0


def workload() -> tuple[dict[str, Any], int]:
    """The benchmark's settings, and how many of its runs this process takes."""
    return tomllib.loads(Path(sys.argv[1]).read_text()), int(sys.argv[2])


def report(advance: Callable[[], Any], steps_per_call: int) -> None:
    """Make a call that compiles and passes the start of learning; then time once per input line."""
    began = time.perf_counter()
    advance()
    first_call = time.perf_counter() - began
    print("ready", flush=True)
    for _ in sys.stdin:
        began, calls = time.perf_counter(), 0
        while time.perf_counter() - began < SECONDS:
            advance()
            calls += 1
        per_call = (time.perf_counter() - began) / calls
        reading = {"steps/s": steps_per_call / per_call, "compile s": max(first_call - per_call, 0)}
        print(json.dumps(reading), flush=True)


def report_jitted(advance: Callable[[Any], Any], state: Any, steps_per_call: int) -> None:
    import jax

    # Compiled ahead, so that a changed weak type cannot put a compilation inside the timing.
    executable = functools.cache(lambda: jax.jit(advance, donate_argnums=0).lower(state).compile())

    def call() -> None:
        nonlocal state
        state = jax.block_until_ready(executable()(state))

    report(call, steps_per_call)
