"""Kill a sweep at random moments, and check that it still ends bit-identical to an unbroken one.

python experiments/fault_campaign.py --kills 50
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from ecjax.store.checkpoints import CHECKSUMS, PartCheckpoints
from ecjax.store.folder import Folder

STEPS_PER_KILL = 40_000
SETTINGS = {
    "env": "gymnax/CartPole-v1",
    "criterion": "expected",
    "seeds": 4,
    "hidden": [16],
    "replay_size": 500,
    "learning_starts": 40,
    "test_episodes": 2,
    "block_size": 2,
    "checkpoint_seconds": 0.2,
}


def start(folder: Path, steps: int) -> subprocess.Popen:
    settings = [f"{name}={value}" for name, value in (SETTINGS | {"steps": steps}).items()]
    command = [sys.executable, "-m", "ecjax", "train", "--out", folder, "--set", *settings]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def checkpoints(folder: Path) -> set[Path]:
    return set(folder.glob("checkpoints/part-0000/*"))


def kill_once(folder: Path, steps: int, rng: random.Random) -> bool:
    """Returns whether the kill fell inside a save."""
    before, process = checkpoints(folder), start(folder, steps)
    if rng.random() < 0.15:
        # During start-up or restoring.
        time.sleep(rng.uniform(0, 5))
    else:
        # From the start of a save, over about two more.
        while not checkpoints(folder) - before and process.poll() is None:
            time.sleep(0.005)
        time.sleep(rng.uniform(0, 1) ** 2)
    if process.poll() is not None:
        raise SystemExit(f"the sweep ended with status {process.returncode} before it was killed")
    process.kill()
    process.wait()
    return any(not (path / CHECKSUMS).exists() for path in checkpoints(folder) - before)


def outcome(folder: Path) -> tuple[pd.DataFrame, dict[str, np.ndarray]]:
    checkpoint = PartCheckpoints(Folder(folder), 0).newest_complete()
    arrays = {k: v for item in checkpoint.item_names() for k, v in checkpoint.read(item).items()}
    return pd.read_csv(folder / "metrics.csv", dtype=str).drop(columns="seconds"), arrays


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng, steps = random.Random(args.seed), STEPS_PER_KILL * (args.kills + 3)
    with tempfile.TemporaryDirectory() as scratch:
        unbroken, broken = Path(scratch, "unbroken"), Path(scratch, "broken")
        inside = sum(kill_once(broken, steps, rng) for _ in range(args.kills))
        for folder in (broken, unbroken):
            if start(folder, steps).wait():
                raise SystemExit(f"the {folder.name} sweep did not finish")
        (rows, arrays), (wanted_rows, wanted_arrays) = outcome(broken), outcome(unbroken)
    pd.testing.assert_frame_equal(rows, wanted_rows)
    np.testing.assert_equal(arrays, wanted_arrays)
    print(
        f"{args.kills} kills, {inside} inside a save: {len(rows)} rows of metrics and "
        f"{len(arrays)} saved arrays are identical."
    )


if __name__ == "__main__":
    main()
