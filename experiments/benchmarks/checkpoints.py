"""What checkpoints cost with large replays, and whether memory stays flat. Linux only.

python experiments/benchmarks/checkpoints.py
"""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
import psutil

HERE = Path(__file__).parent


def start(*args: object) -> psutil.Popen:
    command = [sys.executable, "-m", "ecjax", *map(str, args)]
    return psutil.Popen(command, cwd=HERE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def peak_gigabytes(process: psutil.Popen, status: int = 0) -> float:
    _, code, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(code) != status:
        raise SystemExit(f"{process.args} ended with {os.waitstatus_to_exitcode(code)}")
    return usage.ru_maxrss / 1e6


def steps_logged(folder: Path) -> int:
    if not (folder / "metrics.csv").exists():
        return 0
    last = pd.read_csv(folder / "metrics.csv").groupby("run")["step"].max()
    return int(last.min()) if len(last) else 0


def wait_until(folder: Path, steps: int, process: psutil.Popen) -> None:
    while steps_logged(folder) < steps:
        if process.status() == psutil.STATUS_ZOMBIE:
            raise SystemExit(f"{process.args} ended early")
        time.sleep(0.5)


def atari(folder: Path, slots: int) -> None:
    # Learning starts late, since it would only slow the filling of the replay.
    sweep = ["train", "--env", "envpool/Breakout-v5", "--criterion", "surrogate", "--seeds", 2]
    sweep += ["--out", folder, "--set", f"replay_size={slots}", f"learning_starts={slots}"]
    sweep += ["num_envs=16", "log_every=160", "test_episodes=0", "conv=[[8,8,4]]", "hidden=[16]"]
    process = start(*sweep)
    wait_until(folder, slots, process)
    before, began = process.memory_info().rss / 1e9, time.perf_counter()
    process.send_signal(signal.SIGTERM)
    peak = peak_gigabytes(process, 128 + signal.SIGTERM)
    seconds = time.perf_counter() - began
    disk = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) / 1e9
    print(f"Replay: {2 * slots * 7080 / 1e9:.1f} GB, and {disk:.2f} GB on disk")
    print(f"SIGTERM to exit: {seconds:.1f} s")
    print(f"Memory: {before:.2f} GB before the save, {peak:.2f} GB at the peak")

    for ending, status in [(signal.SIGKILL, -signal.SIGKILL), (signal.SIGTERM, 143)]:
        (folder / "metrics.csv").unlink()
        process, began = start(*sweep), time.perf_counter()
        wait_until(folder, slots, process)
        seconds = time.perf_counter() - began
        process.send_signal(ending)
        peak = peak_gigabytes(process, status)
        print(f"Resumed in {seconds:.0f} s with a peak of {peak:.2f} GB, then {ending.name}")


def noise(folder: Path, gigabytes: float) -> None:
    """Stop a sweep again and again, at any point of its saves, while its replay fills and turns."""
    slots = int(gigabytes * 1e9 / 2 / 8000)
    sweep = ["train", "--env", "noise_task:Noise", "--criterion", "surrogate", "--seeds", 2]
    sweep += ["--out", folder, "--steps", 10**8, "--set", f"replay_size={slots}", "hidden=[8]"]
    sweep += ["log_every=2000", "test_episodes=0", "update_every=1"]
    rng = random.Random(0)
    while steps_logged(folder) < 1.5 * slots:
        before, process = steps_logged(folder), start(*sweep)
        wait_until(folder, before + 1, process)
        time.sleep(rng.uniform(0, 10))
        began = time.perf_counter()
        process.send_signal(signal.SIGTERM)
        peak_gigabytes(process, 128 + signal.SIGTERM)
        seconds, filled = time.perf_counter() - began, min(steps_logged(folder) / slots, 1)
        print(f"Noise, {filled * gigabytes:.1f} GB: SIGTERM to exit {seconds:.1f} s", flush=True)


def flat_memory(folder: Path) -> None:
    sweep = ["train", "--env", "gymnax/CartPole-v1", "--seeds", 4, "--set", "replay_size=5000"]
    sweep += ["log_every=1000", "test_every=5000", "checkpoint_seconds=2"]
    # The first fills the compilation cache.
    for name, steps in [("warm", 1000), ("short", 30_000), ("long", 300_000)]:
        peak = peak_gigabytes(start(*sweep, "--steps", steps, "--out", folder / name))
        print(f"CartPole, {name}, {steps:,} steps: peak {peak:.3f} GB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slots", type=int, default=220_000, help="Per run, of which there are 2.")
    slots = parser.parse_args().slots
    with tempfile.TemporaryDirectory() as scratch:
        atari(Path(scratch, "atari"), slots)
        noise(Path(scratch, "noise"), gigabytes=6)
        flat_memory(Path(scratch))


if __name__ == "__main__":
    main()
