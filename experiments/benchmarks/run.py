"""Time ecjax beside its peers, turn about: python experiments/benchmarks/run.py [NAME...]

Each peer is installed into a virtual environment of its own on first use. It is timed as shipped,
in one process, and split, with one pinned process per core. Linux only.
"""

import argparse
import contextlib
import functools
import json
import os
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

import measures
import pandas as pd
from environments import python_of

HERE = Path(__file__).resolve().parent
PEERS = {
    "small": ("rejax", "rejax_agents"),
    "minatar": ("plain", "flashbax_dqn"),
    "mujoco": ("sbx", "sbx_ddpg"),
    "atari": ("sb3", "sb3_dqn"),
    "mjx": ("plain", "flashbax_ddpg"),
    "td3": ("rejax", "rejax_agents"),
    "tabular": ("plain", "scan_tabular"),
}
Reading = dict[str, float]
# All sides share an accelerator, if there is one.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


def failure(process: subprocess.Popen, log: IO[str]) -> SystemExit:
    log.seek(0)
    return SystemExit(f"{process.args} failed:\n{log.read()}")


def time_ecjax(file: Path, seeds: int, cache: str) -> Reading:
    """The real command. Only its first call with a `cache` compiles."""
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, "-m", "ecjax", "train", file, f"--seeds={seeds}", "--out=out"]
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": cache}
        process = subprocess.Popen(command, cwd=scratch, env=environment, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise failure(process, log)
        rows = pd.read_csv(f"{scratch}/out/metrics.csv")
    rate, first = measures.steady_rate(rows), rows[rows["step"] == rows["step"].min()]
    compiling = first["seconds"].max() - first["step"].sum() / rate
    return {"steps/s": rate, "compile s": compiling, "peak MB": usage.ru_maxrss / 1000}


@contextlib.contextmanager
def peer(name: str, seeds: int, split: bool) -> Iterator[Callable[[], Reading]]:
    """Start a peer's processes, which then idle between timings."""
    home, script = PEERS[name]
    cores = sorted(os.sched_getaffinity(0))
    pins = [["taskset", "-c", str(core)] for core in cores[:seeds]] if split else [[]]
    command = [python_of(home), HERE / f"peers/{script}.py", HERE / f"{name}.toml"]
    with tempfile.TemporaryFile("w+") as log, contextlib.ExitStack() as stack:
        processes = [
            stack.enter_context(
                subprocess.Popen(
                    [*pin, *command, str(len(range(i, seeds, len(pins))))],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    text=True,
                )
            )
            for i, pin in enumerate(pins)
        ]

        def answers(start: str) -> Iterator[str]:
            for process in processes:
                # Libraries print lines of their own.
                if not (line := next((x for x in process.stdout if x.startswith(start)), "")):
                    raise failure(process, log)
                yield line

        def time_once() -> Reading:
            for process in processes:
                print(file=process.stdin, flush=True)
            found = pd.DataFrame(map(json.loads, answers("{")))
            peaks = (
                Path(f"/proc/{p.pid}/status").read_text().split("VmHWM:")[1] for p in processes
            )
            return {
                "steps/s": found["steps/s"].sum(),
                "compile s": found["compile s"].max(),
                "peak MB": sum(int(peak.split()[0]) for peak in peaks) / 1000,
            }

        list(answers("ready"))
        yield time_once


def compare(name: str, seeds: int | None, repeats: int, ceiling: float) -> pd.DataFrame:
    file = HERE / f"{name}.toml"
    seeds = seeds or tomllib.loads(file.read_text(encoding="utf-8"))["seeds"]
    with (
        tempfile.TemporaryDirectory() as cache,
        peer(name, seeds, split=False) as shipped,
        peer(name, seeds, split=True) as split,
    ):
        ours = functools.partial(time_ecjax, file, seeds, cache)
        sides = {"ecjax": ours, "peer as shipped": shipped, "peer split": split}
        rounds = [{side: timer() for side, timer in sides.items()} for _ in range(repeats)]
    ways = {"steps/s": "median", "compile s": "max", "peak MB": "max"}
    table = pd.DataFrame({s: pd.DataFrame(each[s] for each in rounds).agg(ways) for s in sides}).T
    table["ecjax ÷ this"] = table["steps/s"]["ecjax"] / table["steps/s"]
    table["% of ceiling"] = 100 * table["steps/s"] * measures.operations_per_step(file) / ceiling
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"Of {', '.join(PEERS)}.")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seeds", type=int, help="In place of each workload's own number.")
    args = parser.parse_args()
    if unknown := set(args.names) - set(PEERS):
        parser.error(f"no benchmark is called {', '.join(unknown)}")
    ceiling = measures.matrix_ceiling()
    print(f"Matrix ceiling: {ceiling / 1e9:.0f} GFLOP/s")
    for name in args.names or PEERS:
        table = compare(name, args.seeds, args.repeats, ceiling)
        print(f"\n{name}, median of {args.repeats}\n{table.round(2).to_string()}", flush=True)


if __name__ == "__main__":
    main()
