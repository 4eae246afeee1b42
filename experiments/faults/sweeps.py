"""Starting real sweeps, and reading what they have saved."""

import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

import ecjax
from ecjax.store.checkpoints import PartCheckpoints
from ecjax.store.folder import Folder

ECJAX = [sys.executable, "-m", "ecjax"]
# Two groups, and so two parts: one for each of two hosts.
SWEEP = {
    "env": "gymnax/CartPole-v1",
    "criterion": "expected",
    "n_step": [1, 3],
    "seeds": 3,
    "block_size": 2,
    "hidden": [16],
    "learning_starts": 40,
    "replay_size": 60_000,
    "explore_steps": 10_000,
    "test_episodes": 2,
    "log_every": 10_000,
    "test_every": 50_000,
}


def flags(settings: dict[str, Any]) -> list[str]:
    return ["--set", *(f"{name}={value}" for name, value in settings.items())]


def start(command: Sequence[Any], hosts: int = 1) -> list[subprocess.Popen]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        cluster = ["--coordinator", f"127.0.0.1:{probe.getsockname()[1]}", "--processes", hosts]
    more = [[*cluster, "--process-id", rank] for rank in range(hosts)] if hosts > 1 else [[]]
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return [subprocess.Popen(list(map(str, [*command, *own])), **pipes) for own in more]


def finish(process: subprocess.Popen, *statuses: int) -> str:
    output = process.communicate(timeout=1800)[0]
    if process.returncode not in (statuses or (0,)):
        raise SystemExit(f"{process.args} ended with {process.returncode}:\n{output}")
    return output


def run(command: Sequence[Any], hosts: int = 1) -> None:
    for process in start(command, hosts):
        finish(process)


def wait_for(condition: Callable[[], Any], processes: Sequence[subprocess.Popen] = ()) -> None:
    deadline = time.monotonic() + 600
    while not condition():
        for ended in (process for process in processes if process.poll() is not None):
            raise SystemExit(f"ended early with {ended.returncode}:\n{ended.communicate()[0]}")
        if time.monotonic() > deadline:
            raise SystemExit("waited in vain for ten minutes")
        time.sleep(0.01)


def parts(folder: Any) -> list[PartCheckpoints]:
    """The first two. Laid out for two hosts, the sweep has four."""
    return [PartCheckpoints(Folder(folder), number) for number in range(2)]


def newest_numbers(folder: Any) -> np.ndarray:
    found = (part.newest_complete() for part in parts(folder))
    return np.array([int(each.path.name) if each else 0 for each in found])


def saved_arrays(folder: Any) -> dict[Any, np.ndarray]:
    """The state and the replay in every part's newest checkpoint."""
    arrays: dict[Any, np.ndarray] = {}
    manifest = Folder(folder).read_manifest()
    for number in range(len(manifest.parts)):
        if (checkpoint := PartCheckpoints(Folder(folder), number).newest_complete()) is None:
            continue
        state = checkpoint.state()
        arrays |= {(number, name): array for name, array in state.items()}
        length = manifest.config["replay_size"] // state["memory.replay.size"][0, 0].size
        for block, column, first, slots, *_ in checkpoint.replay():
            empty = np.zeros((len(slots), length, *slots.shape[2:]), slots.dtype)
            whole = arrays.setdefault((number, block, column), empty)
            for run, *env in np.ndindex(first.shape):
                places = (first[run, *env] + np.arange(slots.shape[1])) % length
                whole[run, places, *env] = slots[run, :, *env]
    return arrays


def rows(folder: Any) -> pd.DataFrame:
    return ecjax.Results(folder).metrics.drop(columns="seconds")


def assert_same(folder: Any, unbroken: Any) -> str:
    pd.testing.assert_frame_equal(rows(folder), rows(unbroken), check_exact=True)
    arrays = saved_arrays(folder)
    np.testing.assert_equal(arrays, saved_arrays(unbroken))
    return f"{len(rows(folder))} rows and {len(arrays)} arrays are identical"
