"""Time ecjax beside its peers, turn about: python experiments/benchmarks/run.py [NAME...]

Each peer is installed on first use. It is timed as shipped, in one process, and split, with one
pinned process per core. Linux only.
"""

import argparse
import contextlib
import functools
import os
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Callable, Iterator
from pathlib import Path

import environments
import measures
import pandas as pd
from sides import HERE, PEERS, FailedError, Side

Reading = dict[str, float]
# All sides share an accelerator, if there is one.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


def time_ecjax(file: Path, seeds: int, cache: str) -> Reading:
    """The real command. Only its first call with a `cache` compiles."""
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, "-m", "ecjax", "train", file, f"--seeds={seeds}", "--out=out"]
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": cache}
        process = subprocess.Popen(command, cwd=scratch, env=environment, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            raise FailedError(f"{command} failed:\n{log.read()}")
        rows = pd.read_csv(f"{scratch}/out/metrics.csv")
    rate, first = measures.steady_rate(rows), rows[rows["step"] == rows["step"].min()]
    compiling = first["seconds"].max() - first["step"].sum() / rate
    return {"steps/s": rate, "compile s": compiling, "peak MB": usage.ru_maxrss / 1000}


@contextlib.contextmanager
def peer(name: str, seeds: int, split: bool) -> Iterator[Callable[[], Reading]]:
    """Start a peer's processes, which then idle between timings."""
    environments.install(PEERS[name][0])
    cores = sorted(os.sched_getaffinity(0))
    pins = [["taskset", "-c", str(core)] for core in cores[:seeds]] if split else [[]]
    with contextlib.ExitStack() as stack:
        sides = []
        for index, pin in enumerate(pins):
            sides.append(Side(*PEERS[name], name, len(range(index, seeds, len(pins))), prefix=pin))
            stack.callback(sides[-1].close)

        def time_once() -> Reading:
            for side in sides:
                side.begin_timing()
            found = pd.DataFrame(side.answer() for side in sides)
            states = (Path(f"/proc/{side.process.pid}/status").read_text() for side in sides)
            return {
                "steps/s": found["steps/s"].sum(),
                "compile s": found["compile s"].max(),
                "peak MB": sum(int(text.split("VmHWM:")[1].split()[0]) for text in states) / 1000,
            }

        for side in sides:
            side.answer()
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
