"""Agents side by side, per step and per second: python experiments/compare_agents.py PNG DIR...

Each folder holds one variant, trained alone on the same hardware, and gives its line its name.
Seconds are the whole sweep's, compiling and testing included.
"""

import argparse
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

import ecjax
from ecjax.analysis import captions
from ecjax.analysis.statistics import mean_and_interval

ACROSS = {"step": "environment steps per run", "seconds": "seconds for all seeds"}


def curve(folder: Path) -> pd.DataFrame:
    rows = ecjax.Results(folder).metrics
    if rows["run"].nunique() != rows["seed"].nunique():
        raise SystemExit(f"{folder} holds several variants; train one per folder")
    by_step = rows.groupby("step")
    found = mean_and_interval(by_step["train_return"])
    found = found.assign(seconds=by_step["seconds"].max(), env=rows["env"][0], name=folder.name)
    return found.reset_index()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture")
    parser.add_argument("folders", nargs="+", type=Path)
    args = parser.parse_args()
    tasks = pd.concat(map(curve, args.folders)).groupby("env", sort=False)
    figure = Figure(figsize=(8.4, 2.9 * len(tasks)), layout="constrained")
    grid = figure.subplots(len(tasks), len(ACROSS), squeeze=False)
    for panels, (env, task) in zip(grid, tasks, strict=True):
        sweeps = task.groupby("name", sort=False)
        for axes, (across, label) in zip(panels, ACROSS.items(), strict=True):
            print(f"{env}, at equal {label}")
            for name, own in sweeps:
                x, mean, spread = own[across], own["mean"], own["half_width"]
                axes.plot(x, mean, label=name)
                axes.fill_between(x, mean - spread, mean + spread, alpha=0.15, lw=0)
                at = own.loc[(x - sweeps[across].max().min()).abs().idxmin()]
                score = captions.score(at["mean"], at["half_width"], at["count"], at["count"])
                print(f"  {name}: {score} after {at['step']:,} steps and {at['seconds']:.0f} s")
            axes.set(title=env, xlabel=label, ylabel="train return")
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            axes.spines[["top", "right"]].set_visible(False)
            axes.legend(frameon=False)
    figure.savefig(args.picture, dpi=110)


if __name__ == "__main__":
    main()
