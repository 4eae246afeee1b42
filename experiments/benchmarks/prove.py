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

    @property
    def peer(self) -> tuple[str, str]:
        """Where the peer is installed, and its script."""
        return PEERS[self.workload] if self.ours == "ecjax_block" else ("plain", self.ours)


# Replay is small, so that all sides fit on the device at once. Its size costs neither side time.
CASES = {
    "small": Case("small", (1, 64, 4096), {"replay_size": 2000, "log_every": 2048}, {}),
    "minatar": Case(
        "minatar", (1, 64, 2048), {"replay_size": 500, "log_every": 512}, {"hidden": [8]}
    ),
    "tabular": Case("tabular", (1, 64, 2048), {}, {"log_every": 640}),
    "atari-learner": Case(
        "atari", (1, 16, 256), {}, {"hidden": [8], "batch_size": 2}, "atari_learner"
    ),
    "mjx-default": Case(
        "mjx",
        (1, 32, 2048),
        {"num_envs": 50, "rollout": 2, "replay_size": 2000},
        {"env": "brax/inverted_pendulum", "hidden": [8, 8]},
    ),
}
# The cases of a wave share the device. The quick ones come first, in case time runs out.
WAVES = (("small", "minatar", "tabular"), ("atari-learner", "mjx-default", "checks"))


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

    def time_cases(self, names: list[str], meanwhile: Callable[[], None]) -> None:
        """All sides compile at once, and are then timed one at a time, turn about."""
        started = {name: self._start(CASES[name]) for name in names}
        sides = [side for own in started.values() for side in own.values()]

        def stop() -> None:
            for side in sides:
                side.process.kill()

        alarm = threading.Timer(self.deadline - time.monotonic(), stop)
        alarm.start()
        try:
            meanwhile()
            # A side that is still compiling would disturb the others' timings.
            troubles = {side: self._trouble(side.answer) for side in sides}
            for name, own in started.items():
                self._add_rows(name, self._rates(own, troubles))
        finally:
            alarm.cancel()
            for side in sides:
                side.close()

    def _start(self, case: Case) -> dict[tuple[int, str], Side]:
        changes = case.changes | (case.toy_changes | {"seconds": 0.1} if self.toy else {})
        changes = {"seconds": 1} | changes
        home, script = case.peer
        sides: dict[tuple[int, str], Side] = {}
        for runs in (2,) if self.toy else case.runs:
            sides[runs, "ecjax"] = Side("plain", case.ours, case.workload, runs, changes)
            if environments.is_installed(home):
                theirs = changes | {"plain": True}
                sides[runs, "peer"] = Side(home, script, case.workload, runs, theirs)
        return sides

    def _trouble(self, action: Callable[[], Any]) -> str | None:
        try:
            action()
        except (FailedError, BrokenPipeError) as error:
            print(error, file=sys.stderr)
            self.failed = True
            return "out of time" if time.monotonic() > self.deadline else "failed"
        return None

    def _rates(
        self, sides: dict[Any, Side], troubles: dict[Side, str | None]
    ) -> dict[Any, float | str]:
        readings: dict[Side, list[float]] = {side: [] for side in sides.values()}

        def read(side: Side) -> None:
            side.begin_timing()
            readings[side].append(side.answer()["steps/s"])

        for side in REPEATS * list(readings):
            troubles[side] = troubles[side] or self._trouble(functools.partial(read, side))
        return {k: troubles[side] or statistics.median(readings[side]) for k, side in sides.items()}

    def _add_rows(self, name: str, rates: dict[Any, float | str]) -> None:
        case = CASES[name]
        for runs in dict.fromkeys(runs for runs, _ in rates):
            ours, theirs = (rates.get((runs, who), "not installed") for who in ("ecjax", "peer"))
            both = isinstance(ours, float) and isinstance(theirs, float)
            cells = [f"{rate:,.0f}" if isinstance(rate, float) else rate for rate in (ours, theirs)]
            # The tabular workload has three learners for each seed.
            count = runs * (3 if case.workload == "tabular" else 1)
            ratio = f"{ours / theirs:.2f}×" if both else ""
            row = name, f"{count:,}", cells[0], case.peer[0], cells[1], ratio
            self.rows.append(f"| {' | '.join(row)} |")
        self.write()

    def write(self) -> None:
        """After every result, so that an interrupted proof keeps what it has."""
        device = "a CPU at toy size" if self.toy else jax.local_devices()[0].device_kind
        lines = [f"On {device}, with jax {jax.__version__}:", "", *self.checks, ""]
        lines += ["| Workload | Runs | ecjax, steps/s | Peer | Peer, steps/s | Ratio |"]
        lines += ["|---|--:|--:|---|--:|--:|", *self.rows]
        self.out.write_text("\n".join(lines) + "\n", encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = [name for wave in WAVES for name in wave]
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"Any of {', '.join(names)}.")
    parser.add_argument("--out", type=Path, default=Path("runs/proof.md"), metavar="FILE")
    parser.add_argument("--minutes", type=float, default=9.5, help="Timings stop after this long.")
    parser.add_argument("--toy", action="store_true", help="Try the script itself on a CPU.")
    args = parser.parse_args()
    if unknown := sorted(set(args.names) - set(names)):
        parser.error(f"{unknown[0]} is not one of {', '.join(names)}")
    if jax.default_backend() == "cpu" and not args.toy:
        parser.error("JAX has started no accelerator; add --toy to try the script on the CPU")
    args.out.parent.mkdir(parents=True, exist_ok=True)
    proof = Proof(args.toy, args.minutes, args.out)
    for wave in WAVES:
        chosen = [name for name in wave if name in (args.names or names)]
        # MJX compiles for minutes, in which the checks can run.
        meanwhile = proof.check_agreement if "checks" in chosen else lambda: None
        proof.time_cases([name for name in chosen if name in CASES], meanwhile)
    print(args.out.read_text(encoding="utf-8"))
    sys.exit(proof.failed)


if __name__ == "__main__":
    main()
