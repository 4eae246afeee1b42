"""The table at the end of a sweep."""

import math
import textwrap
from typing import Any

import pandas as pd

from ecjax.analysis.statistics import LEVEL, mean_and_interval
from ecjax.config.settings import SETTINGS
from ecjax.store import metrics
from ecjax.store.folder import Manifest

SCORES = {
    "train_return": "train",
    "train_gain": "train − baseline",
    "test_return": "test",
    "gap_mixture": "gap, mixture",
    "gap_greedy": "gap, greedy",
}


def with_variants(manifest: Manifest, rows: pd.DataFrame) -> pd.DataFrame:
    return rows.assign(variant=rows["run"] // manifest.config["seeds"])


def task_axes(manifest: Manifest) -> list[str]:
    """The axes that say what is compared on, as against which criterion it is."""
    return [a for a in manifest.axes if a != "criterion" and "criterion" not in SETTINGS[a].only]


def summarize(manifest: Manifest, rows: pd.DataFrame) -> pd.DataFrame:
    """One row per variant, from each run's last row. `*_ci` is an interval's half-width."""
    final = with_variants(manifest, rows).groupby("run").tail(1)
    table = metrics.variant_table(manifest)
    task = table[task_axes(manifest)].map(repr).agg("|".join, axis=1)
    final = final.assign(task=final["variant"].map(task))
    pair = ["task", "seed", "step"]
    is_baseline = final["criterion"] == "baseline"
    baseline = final.loc[is_baseline, [*pair, "train_return"]]
    final = final.merge(baseline, "left", on=pair, suffixes=("", "_baseline"))
    gain = final["train_return"] - final["train_return_baseline"]
    final = final.assign(train_gain=gain.where(final["criterion"] != "baseline"))

    by_variant = final.groupby("variant")
    table = table.loc[list(by_variant.groups)].assign(
        seeds=by_variant.size(), failed=by_variant["failed_step"].count()
    )
    for score in SCORES:
        if score in final:
            found = mean_and_interval(by_variant[score])
            table[score], table[f"{score}_ci"] = found["mean"], found["half_width"]
            table[f"{score}_n"] = found["count"]
    # The criteria of one task stand together.
    order = pd.Series(pd.factorize(task)[0])
    return table.loc[order[table.index].sort_values(kind="stable").index].reset_index(drop=True)


def render(manifest: Manifest, rows: pd.DataFrame) -> str:
    summary = summarize(manifest, rows)
    axes = task_axes(manifest) + [a for a in manifest.axes if a not in task_axes(manifest)]
    shown = summary[axes].map(lambda value: "" if value is None else str(value))
    title = []
    if shown["env"].nunique() == 1:
        title = [f"{shown.pop('env')[0]}, {values_of(manifest, 'agent')}"]
    shown["seeds"] = summary["seeds"]
    if summary["failed"].any():
        shown["failed"] = summary["failed"]
    for score, heading in SCORES.items():
        if score in summary and summary[f"{score}_n"].any():
            columns = (summary[name] for name in (score, f"{score}_ci", f"{score}_n", "seeds"))
            shown[heading] = [_cell(*values) for values in zip(*columns, strict=True)]
    widths = {name: max(len(name), *shown[name].astype(str).str.len()) + 2 for name in shown}
    notes = [
        textwrap.fill(note, 100) for note in (caption(manifest, rows), *_warnings(manifest, rows))
    ]
    return "\n".join([*title, shown.to_string(index=False, col_space=widths), "", *notes])


def caption(manifest: Manifest, rows: pd.DataFrame) -> str:
    """How the scores were measured."""
    lengths = sorted(set(rows.groupby("run")["step"].max()))
    low, high = rows["seed"].min(), rows["seed"].max()
    after = f"after {' or '.join(f'{length:,}' for length in lengths)} steps"
    text = f"Seed {low} {after}; one seed gives no interval."
    if low < high:
        text = (
            f"Means over seeds {low} to {high} {after}, ± {LEVEL:.0%} Student-t intervals; "
            "differences are paired by seed."
        )
    window = values_of(manifest, "train_episodes")
    text += f" Train: the last {window} whole episodes at most, with the noise."
    if any(variant["test_episodes"] for variant in manifest.variants):
        levels = {"α": values_of(manifest, "test_alpha"), "σ": values_of(manifest, "test_sigma")}
        noise = " or ".join(f"{symbol} = {level}" for symbol, level in levels.items() if level)
        text += f" Test: {values_of(manifest, 'test_episodes')} episodes at {noise}."
    text += f" Episodes are cut at {values_of(manifest, 'time_limit')} steps."
    if any(task["spec"]["family"] == "atari" for task in manifest.environments):
        text += " An Atari episode is a whole game, scored unclipped; a step is 4 frames."
    libraries = (
        " ".join(
            str(task["details"][key])
            for key in ("library", "version", "backend")
            if key in task["details"]
        )
        for task in manifest.environments
    )
    return f"{text} Tasks: {', '.join(dict.fromkeys(libraries))}."


def values_of(manifest: Manifest, name: str) -> str:
    found = dict.fromkeys(variant[name] for variant in manifest.variants if name in variant)
    return " or ".join(f"{value:g}" if isinstance(value, float) else str(value) for value in found)


def _warnings(manifest: Manifest, rows: pd.DataFrame) -> list[str]:
    final = rows.groupby("run").tail(1)
    failed = final.dropna(subset="failed_step")
    notes = []
    if len(failed):
        named = [
            f"{run.run} at step {run.failed_step:,.0f}" for run in failed.head(10).itertuples()
        ]
        notes.append(
            f"{len(failed)} run(s) diverged and have no score: {', '.join(named)}"
            f"{' and others' * (len(failed) > 10)}. (n=…) counts the seeds that a mean holds."
        )
    if unscored := (final["train_return"].isna() & final["failed_step"].isna()).sum():
        notes.append(f"{unscored} run(s) finished no training episode, so have no train score.")
    if untrained := (final["updates"] == 0).sum():
        notes.append(f"{untrained} run(s) made no update; raise steps or lower learning_starts.")
    if invalid := final["invalid_steps"].sum():
        notes.append(
            f"The simulator broke down in {invalid:,} training step(s), which ended their "
            "episodes and were kept out of learning."
        )
    if any(sitting["simulators_restarted"] for sitting in manifest.sittings):
        notes.append(
            "The sweep was resumed, and its simulators could not be saved: open episodes were "
            "cut as time-outs and not scored, and new environment seeds were used."
        )
    if not manifest.finished:
        notes.append("The sweep is not finished: these are each run's latest scores.")
    return notes


def _cell(mean: Any, half_width: Any, count: int, seeds: int) -> str:
    if not count:
        return ""
    # Two digits of the interval, or four of a mean that has none.
    scale = half_width if half_width > abs(mean) * 1e-5 else abs(mean) / 100
    digits = min(max(1 - math.floor(math.log10(scale)), 0), 6) if scale else 0
    text = f"{mean:.{digits}f}" + (f" ± {half_width:.{digits}f}" if count > 1 else "")
    return text + (f" (n={count})" if count < seeds else "")
