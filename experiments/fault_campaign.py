"""Kill a sweep at random moments, and check that nothing was lost.

python experiments/fault_campaign.py --kills 50          # must end bit-identical
python experiments/fault_campaign.py --kills 5 --atari   # must keep its replay and networks
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ecjax.store.checkpoints import CHECKSUMS, PartCheckpoints
from ecjax.store.folder import Folder

Settings = dict[str, Any]
COMMON = {"criterion": "expected", "hidden": [16], "learning_starts": 40, "checkpoint_seconds": 0.2}
CARTPOLE = {
    "env": "gymnax/CartPole-v1",
    "seeds": 4,
    "replay_size": 500,
    "test_episodes": 2,
    "block_size": 2,
}
ATARI = {"env": "envpool/Breakout-v5", "seeds": 1, "conv": [[4, 8, 8]], "test_episodes": 0}


def start(folder: Path, settings: Settings) -> subprocess.Popen:
    assignments = [f"{name}={value}" for name, value in (COMMON | settings).items()]
    command = [sys.executable, "-m", "ecjax", "train", "--out", folder, "--set", *assignments]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def run_to_the_end(folder: Path, settings: Settings) -> pd.DataFrame:
    if start(folder, settings).wait():
        raise SystemExit(f"the {folder.name} sweep did not finish")
    return pd.read_csv(folder / "metrics.csv", dtype=str).drop(columns="seconds")


def checkpoints(folder: Path) -> set[Path]:
    return set(folder.glob("checkpoints/part-0000/*"))


def kill_once(folder: Path, settings: Settings, rng: random.Random) -> bool:
    """Returns whether the kill fell inside a save."""
    before, process = checkpoints(folder), start(folder, settings)
    if rng.random() < 0.15:
        # During start-up or restoring.
        time.sleep(rng.uniform(0, 4))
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


def saved_arrays(folder: Path) -> dict[str, np.ndarray]:
    checkpoint = PartCheckpoints(Folder(folder), 0).newest_complete()
    items = checkpoint.item_names() if checkpoint else []
    return {name: array for item in items for name, array in checkpoint.read(item).items()}


def cartpole(scratch: Path, kills: int, rng: random.Random) -> str:
    settings = CARTPOLE | {"steps": 40_000 * kills + 1_000_000}
    unbroken, broken = scratch / "unbroken", scratch / "broken"
    inside = sum(kill_once(broken, settings, rng) for _ in range(kills))
    rows = run_to_the_end(broken, settings)
    pd.testing.assert_frame_equal(rows, run_to_the_end(unbroken, settings))
    arrays = saved_arrays(broken)
    np.testing.assert_equal(arrays, saved_arrays(unbroken))
    return f"{inside} inside a save: {len(rows)} rows and {len(arrays)} arrays are identical"


def atari(scratch: Path, kills: int, rng: random.Random) -> str:
    steps = 2000 * (kills + 2)
    settings, folder = ATARI | {"steps": steps, "replay_size": 2 * steps}, scratch / "atari"
    after_kills = []
    for _ in range(kills):
        kill_once(folder, settings, rng)
        after_kills += [arrays] if (arrays := saved_arrays(folder)) else []
    rows, final = run_to_the_end(folder, settings), saved_arrays(folder)
    assert after_kills
    for earlier in after_kills:
        filled = earlier["memory.replay.size"].min()
        np.testing.assert_array_equal(final["0_0_0"][:, :filled], earlier["0_0_0"][:, :filled])
    # Adam's count travels with the weights, so it is whole only if they were never started anew.
    assert final["learner.agent.opt_state.1.0.count"] == (steps - 40) // 4
    assert rows["step"].astype(int).tolist() == list(range(steps // 50, steps + 1, steps // 50))
    return f"the frames of {len(after_kills)} checkpoints, every update and every row were kept"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--atari", action="store_true")
    args = parser.parse_args()
    campaign = atari if args.atari else cartpole
    with tempfile.TemporaryDirectory() as scratch:
        outcome = campaign(Path(scratch), args.kills, random.Random(args.seed))
    print(f"{args.kills} kills, {outcome}.")


if __name__ == "__main__":
    main()
