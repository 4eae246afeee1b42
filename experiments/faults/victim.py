"""The `ecjax` command, with faults that are switched on by files.

python victim.py SWITCHES FAULT train ...
"""

import errno
import os
import random
import sys
from pathlib import Path
from typing import Any

from ecjax import cli

switches, fault = Path(sys.argv.pop(1)), sys.argv.pop(1)
folder = sys.argv[sys.argv.index("--out") + 1]


def is_on() -> bool:
    return os.access(switches / "on", os.F_OK)


def fail_in_the_folder(event: str, args: tuple[Any, ...]) -> None:
    """Python tells this hook of each file operation first."""
    if not event.startswith(("open", "os.")) or not args or not str(args[0]).startswith(folder):
        return
    is_read = event in ("os.listdir", "os.scandir") or (event == "open" and not args[2] & 3)
    if is_read == (fault == "read errors") and is_on() and random.random() < 0.7:
        (switches / "struck").touch()
        number = errno.ESTALE if is_read else errno.EIO
        raise OSError(number, os.strerror(number))


def fail_in_the_task() -> None:
    import jax
    from gymnax.environments.classic_control import CartPole

    step = CartPole.step_env

    def break_down() -> None:
        if is_on():
            # Once, so that the other blocks are sound.
            (switches / "on").unlink()
            raise RuntimeError("the task broke down")

    def step_or_break_down(*inputs: Any) -> Any:
        jax.debug.callback(break_down)
        return step(*inputs)

    CartPole.step_env = step_or_break_down


if fault in ("read errors", "write errors"):
    sys.addaudithook(fail_in_the_folder)
elif fault == "exception in the task":
    fail_in_the_task()
elif fault == "lost host":
    from ecjax.runtime import hosts

    hosts.SILENCE_SECONDS = 5
cli.main()
