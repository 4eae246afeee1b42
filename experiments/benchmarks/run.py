"""Time ecjax beside its peers, turn about: python experiments/benchmarks/run.py [NAME...]

Each peer is installed into a virtual environment of its own on first use. It is timed as shipped,
in one process, and split, with one pinned process per core. Linux only.
"""

import argparse
import functools
import json
import os
import subprocess
import sys
import tempfile
import tomllib
import venv
from importlib.metadata import version
from pathlib import Path
from typing import IO

import pandas as pd

HERE = Path(__file__).resolve().parent
JAX = [f"{name}=={version(name)}" for name in ("jax", "jaxlib", "flax", "optax")]
PEERS = {
    # rejax 0.1.3 samples in time proportional to the replay's size, so it is the slower peer.
    "small": ("rejax_dqn", ["rejax==0.1.2", "gymnax==0.0.9", "distrax", "evosax"]),
    "minatar": ("flashbax_dqn", ["flashbax==0.1.3", "gymnax==1.1.0"]),
}
Reading = dict[str, float]


def peer_python(name: str) -> Path:
    script, requirements = PEERS[name]
    home = HERE / ".peers" / script
    python, installed = home / "bin/python", home / "installed.txt"
    wanted = " ".join(requirements + JAX)
    if not installed.exists() or installed.read_text() != wanted:
        venv.create(home, with_pip=True, clear=True)
        subprocess.run([python, "-m", "pip", "install", "-q", *wanted.split()], check=True)
        installed.write_text(wanted)
    return python


def peak_megabytes(process: subprocess.Popen, errors: IO[str]) -> float:
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        errors.seek(0)
        raise SystemExit(f"{process.args} failed:\n{errors.read()}")
    return usage.ru_maxrss / 1000


def time_ecjax(name: str) -> Reading:
    """The real command, with an empty compilation cache. The first row's stretch is left out."""
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, "-m", "ecjax", "train", HERE / f"{name}.toml", "--out", "out"]
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{scratch}/cache"}
        process = subprocess.Popen(command, cwd=scratch, env=environment, stdout=log, stderr=log)
        memory = peak_megabytes(process, log)
        rows = pd.read_csv(f"{scratch}/out/metrics.csv")
    # From the moment the first run logs its first row, at which no run is any further.
    start, runs = rows["seconds"].min(), rows["run"].nunique()
    first, last = rows["step"].min(), rows["step"].max()
    rate = runs * (last - first) / (rows["seconds"].max() - start)
    return {"steps/s": rate, "compile s": start - runs * first / rate, "peak MB": memory}


def time_peer(name: str, split: bool) -> Reading:
    file = HERE / f"{name}.toml"
    runs = tomllib.loads(file.read_text())["seeds"]
    cores = sorted(os.sched_getaffinity(0))
    shares = [[core] for core in cores[:runs]] if split else [cores]
    with tempfile.TemporaryFile("w+") as log:
        processes = [
            subprocess.Popen(
                [
                    peer_python(name),
                    HERE / f"peers/{PEERS[name][0]}.py",
                    file,
                    str(len(range(i, runs, len(shares)))),
                ],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                preexec_fn=functools.partial(os.sched_setaffinity, 0, share),
            )
            for i, share in enumerate(shares)
        ]
        # The clocks start together, once all have compiled.
        for process in processes:
            process.stdout.readline()
        for process in processes:
            process.stdin.close()
        outputs = [process.stdout.read() for process in processes]
        memory = sum(peak_megabytes(process, log) for process in processes)
    results = [json.loads(output) for output in outputs]
    return {
        "steps/s": sum(result["steps_per_second"] for result in results),
        "compile s": max(result["compile_seconds"] for result in results),
        "peak MB": memory,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"Of {', '.join(PEERS)}.")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    if unknown := set(args.names) - set(PEERS):
        parser.error(f"no benchmark is called {', '.join(unknown)}")
    sides = {
        "ecjax": time_ecjax,
        "peer as shipped": functools.partial(time_peer, split=False),
        "peer split": functools.partial(time_peer, split=True),
    }
    for name in args.names or PEERS:
        peer_python(name)
        rounds = [{side: timer(name) for side, timer in sides.items()} for _ in range(args.repeats)]
        table = pd.DataFrame(
            {side: pd.DataFrame(each[side] for each in rounds).median() for side in sides}
        ).T
        table["ecjax ÷ this"] = table["steps/s"]["ecjax"] / table["steps/s"]
        print(f"\n{name}, median of {args.repeats}\n{table.round(2).to_string()}", flush=True)


if __name__ == "__main__":
    main()
