"""What the peers share: their arguments, and how they are timed and report."""

import json
import sys
import time
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

SECONDS = 10.0


def workload() -> tuple[dict[str, Any], int]:
    """The benchmark's settings, and how many of its runs this process takes."""
    return tomllib.loads(Path(sys.argv[1]).read_text()), int(sys.argv[2])


def report(advance: Callable[[Any], Any], state: Any, steps_per_call: int, warm_calls: int) -> None:
    """Compile, pass the start of learning, wait for the other processes, and time."""
    began = time.perf_counter()
    advance = jax.jit(advance, donate_argnums=0).lower(state).compile()
    compiling = time.perf_counter() - began
    for _ in range(warm_calls):
        state = jax.block_until_ready(advance(state))
    print("ready", flush=True)
    sys.stdin.readline()

    began, calls = time.perf_counter(), 0
    while time.perf_counter() - began < SECONDS:
        state, calls = jax.block_until_ready(advance(state)), calls + 1
    rate = calls * steps_per_call / (time.perf_counter() - began)
    print(json.dumps({"steps_per_second": rate, "compile_seconds": compiling}))
