"""What the peers share: their arguments, and how they are timed and report."""

import functools
import json
import sys
import time
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

# The workload's file, the runs that this process takes, and changes to the settings as JSON.
_FILE, _RUNS, _CHANGES = sys.argv[1:]
_settings = tomllib.loads(Path(_FILE).read_text(encoding="utf-8")) | json.loads(_CHANGES)
SECONDS = _settings.pop("seconds", 5.0)
CARD = _settings.pop("card", None)


def workload() -> tuple[dict[str, Any], int]:
    return _settings, int(_RUNS)


def report(advance: Callable[[], Any], steps_per_call: int) -> None:
    """Make a call that compiles and passes the start of learning; then time once per input line."""
    began = time.perf_counter()
    advance()
    first_call = time.perf_counter() - began
    print("{}", flush=True)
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

    if CARD:
        _count_launches(advance, state, steps_per_call)
        return

    # Compiled ahead, so that a changed weak type cannot put a compilation inside the timing.
    executable = functools.cache(lambda: jax.jit(advance, donate_argnums=0).lower(state).compile())

    def call() -> None:
        nonlocal state
        state = jax.block_until_ready(executable()(state))

    report(call, steps_per_call)


def _count_launches(advance: Callable[[Any], Any], state: Any, steps_per_call: int) -> None:
    """Kernels and host waits per environment step of one run."""
    import jax

    from ecjax.planning import cards, kernels

    there = jax.sharding.SingleDeviceSharding(cards.open_card(CARD)[0])
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=there), state)
    counts = kernels.count(jax.jit(advance, donate_argnums=0).lower(shapes).compile().as_text())
    steps = steps_per_call / int(_RUNS)
    print(json.dumps({name: each.total() / steps for name, each in counts._asdict().items()}))
