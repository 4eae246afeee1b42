"""Steps per second of Python simulators, with and without worker processes.

python experiments/benchmarks/simulators.py [--runs N] [--seconds S]

Each task is plain Python whose step takes about the time in the first column. A sweep is timed
between its first and its last row, so compiling is left out.
"""

import argparse
import os
import tempfile
import timeit

import gymnasium
import pandas as pd

import ecjax
from ecjax.planning.hardware import usable_cores
from ecjax.simulators.dispatch import SWITCH

STEP_SECONDS = (3e-5, 3e-4, 1e-3, 1e-2)
ROWS = 5


def work(turns: int) -> int:
    return sum(turn * turn for turn in range(turns))


class Busy(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 1, (4,)), gymnasium.spaces.Discrete(2)

    def __init__(self, turns: int = 0) -> None:
        self.turns = turns

    def reset(self, seed: int | None = None, options: None = None) -> tuple:
        super().reset(seed=seed)
        return self.np_random.random(4, "float32"), {}

    def step(self, action: int) -> tuple:
        work(self.turns)
        return self.np_random.random(4, "float32"), float(action), False, False, {}


def sweep(turns: int, runs: int, steps: int) -> pd.DataFrame:
    with tempfile.TemporaryDirectory() as folder:
        task = {"env": Busy, "env_params": {"turns": turns}, "time_limit": 20}
        agent = {"criterion": "expected", "hidden": [16], "learning_starts": 20}
        length = {"seeds": runs, "steps": steps, "log_every": steps // ROWS, "test_episodes": 0}
        return ecjax.train(out=f"{folder}/out", progress=False, **task, **agent, **length).metrics


def speed(metrics: pd.DataFrame) -> float:
    began = metrics.groupby("run")["seconds"].min().max()
    late = metrics[metrics["seconds"] >= began].groupby("run")["step"]
    return (late.max() - late.min()).sum() / (metrics["seconds"].max() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=4 * usable_cores())
    parser.add_argument("--seconds", type=float, default=8, help="of each sweep, roughly")
    given = parser.parse_args()
    turn_seconds = min(timeit.repeat(lambda: work(10**5), number=1)) / 10**5
    print(f"{given.runs} runs on {usable_cores()} cores")
    print("step (ms)  one process  by default   gain  same numbers")
    for seconds in STEP_SECONDS:
        steps = ROWS * max(int(given.seconds / (seconds + 1e-4) / given.runs / ROWS), 20)
        found = []
        for switch in ("0", ""):
            os.environ[SWITCH] = switch
            found.append(sweep(int(seconds / turn_seconds), given.runs, steps))
        alone, shared = map(speed, found)
        is_same = found[0].drop(columns="seconds").equals(found[1].drop(columns="seconds"))
        print(f"{seconds * 1e3:9g} {alone:12,.0f} {shared:11,.0f} {shared / alone:6.2f}  {is_same}")


if __name__ == "__main__":
    main()
