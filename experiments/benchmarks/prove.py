"""Prove a GPU or TPU, with no network: python experiments/benchmarks/prove.py

It checks that the device computes what the CPU does, and times ecjax beside the peers that need
only JAX. Install those ahead with `python experiments/benchmarks/environments.py rejax plain`.
"""

import argparse
import contextlib
import functools
import os
import statistics
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

# All sides share the device, and multiply in float32.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "float32"

import agreement
import environments
import jax
from sides import PEERS, FailedError, Side

from ecjax import platforms

REPEATS = 3


class Case(NamedTuple):
    workload: str
    runs: tuple[int, ...]
    changes: dict[str, Any]
    toy_changes: dict[str, Any]
    ours: str = "ecjax_block"


# Replay is small, so that all sides fit on the device at once. Its size costs neither side time.
CASES = {
    "small": Case("small", (1, 64, 4096), {"replay_size": 2000, "log_every": 2048}, {}),
    "minatar": Case(
        "minatar", (1, 64, 2048), {"replay_size": 500, "log_every": 512}, {"hidden": [8]}
    ),
    "tabular": Case("tabular", (1, 64, 2048), {}, {"log_every": 640}),
    "Atari learner": Case(
        "atari", (1, 16, 256), {}, {"hidden": [8], "batch_size": 2}, "atari_learner"
    ),
    "default MJX": Case(
        "mjx",
        (1, 32, 2048),
        {"num_envs": 50, "rollout": 2, "replay_size": 2000},
        {"env": "brax/inverted_pendulum", "hidden": [8, 8]},
    ),
}


class Proof:
    def __init__(self, toy: bool, minutes: float, out: Path) -> None:
        self.toy, self.out, self.failed = toy, out, False
        self.deadline = time.monotonic() + 60 * minutes
        self.checks: list[str] = []
        self.rows: list[str] = []

    @contextlib.contextmanager
    def on_device(self) -> Iterator[Any]:
        pretending = mock.patch.object(platforms, "is_accelerator", lambda device: True)
        with pretending if self.toy else contextlib.nullcontext():
            yield jax.local_devices()[0]

    def check_agreement(self) -> None:
        task = "brax/inverted_pendulum" if self.toy else "brax/hopper"
        checks = [functools.partial(agreement.one_update, name) for name in agreement.ONE_UPDATE]
        checks += [functools.partial(agreement.one_physics_step, task), agreement.stop_and_resume]
        for check in checks:
            try:
                self.checks.append(f"- {check(self.on_device)}.")
            except Exception as error:
                traceback.print_exc()
                self.checks.append(f"- **Failed:** {error!r:.300}")
                self.failed = True
            self.write()

    def time_case(self, name: str, meanwhile: Callable[[], None] = lambda: None) -> None:
        """All sides compile at once, and are then timed one at a time, turn about."""
        case = CASES[name]
        changes = (
            case.changes
            | {"seconds": 1}
            | (case.toy_changes | {"seconds": 0.1} if self.toy else {})
        )
        home, script = PEERS[case.workload] if case.ours == "ecjax_block" else ("plain", case.ours)
        sides: dict[tuple[int, str], Side] = {}
        for runs in (2,) if self.toy else case.runs:
            sides[runs, "ecjax"] = Side("plain", case.ours, case.workload, runs, changes)
            if environments.is_installed(home):
                theirs = changes | {"plain": True}
                sides[runs, "peer"] = Side(home, script, case.workload, runs, theirs)

        def stop() -> None:
            for side in sides.values():
                side.process.kill()

        alarm = threading.Timer(self.deadline - time.monotonic(), stop)
        alarm.start()
        try:
            meanwhile()
            rates = self._rates(sides)
        finally:
            alarm.cancel()
            for side in sides.values():
                side.close()
        for runs in dict.fromkeys(runs for runs, _ in sides):
            ours, theirs = (rates.get((runs, who), "not installed") for who in ("ecjax", "peer"))
            both = isinstance(ours, float) and isinstance(theirs, float)
            cells = [f"{rate:,.0f}" if isinstance(rate, float) else rate for rate in (ours, theirs)]
            # The tabular workload has three learners for each seed.
            count = runs * (3 if case.workload == "tabular" else 1)
            ratio = f"{ours / theirs:.2f}×" if both else ""
            self.rows.append(f"| {name} | {count:,} | {cells[0]} | {home} | {cells[1]} | {ratio} |")
        self.write()

    def _rates(self, sides: dict[Any, Side]) -> dict[Any, float | str]:
        readings: dict[Any, list[float]] = {key: [] for key in sides}
        troubles: dict[Any, str] = {}
        for turn in range(1 + REPEATS):
            for key in [key for key in sides if key not in troubles]:
                try:
                    if turn:
                        sides[key].begin_timing()
                    answer = sides[key].answer()
                    readings[key] += [answer["steps/s"]] if turn else []
                except (FailedError, BrokenPipeError) as error:
                    print(error, file=sys.stderr)
                    troubles[key] = "out of time" if time.monotonic() > self.deadline else "failed"
                    self.failed = True
        return {k: troubles.get(k) or statistics.median(found) for k, found in readings.items()}

    def write(self) -> None:
        """After every result, so that an interrupted proof keeps what it has."""
        device = "a CPU at toy size" if self.toy else jax.local_devices()[0].device_kind
        lines = [f"On {device}, with jax {jax.__version__}:", "", *self.checks, ""]
        lines += ["| Workload | Runs | ecjax, steps/s | Peer | Peer, steps/s | Ratio |"]
        lines += ["|---|--:|--:|---|--:|--:|", *self.rows]
        self.out.write_text("\n".join(lines) + "\n", encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/proof.md"), metavar="FILE")
    parser.add_argument("--minutes", type=float, default=9.5, help="Timings stop after this long.")
    parser.add_argument("--toy", action="store_true", help="Try the script itself on a CPU.")
    args = parser.parse_args()
    if jax.default_backend() == "cpu" and not args.toy:
        parser.error("JAX has started no accelerator; add --toy to try the script on the CPU")
    args.out.parent.mkdir(parents=True, exist_ok=True)
    proof = Proof(args.toy, args.minutes, args.out)
    # MJX compiles for minutes, in which the checks can run.
    *others, slowest = CASES
    proof.time_case(slowest, meanwhile=proof.check_agreement)
    for name in others:
        proof.time_case(name)
    print(args.out.read_text(encoding="utf-8"))
    sys.exit(proof.failed)


if __name__ == "__main__":
    main()
