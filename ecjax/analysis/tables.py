"""The report's tables, as text that any format can carry."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from ecjax.analysis import captions, paper, statistics, summary
from ecjax.analysis.study import Study
from ecjax.analysis.summary import PHASES

NAMING = ("agent", "alpha", "sigma")


@dataclass(frozen=True)
class Table:
    headings: list[str]
    rows: list[list[str]]
    notes: list[str]
    groups: list[tuple[str, int]] = field(default_factory=list)
    """Headings above the headings, each with the columns that it spans."""


def figures_by_variant(study: Study) -> pd.DataFrame:
    """The summary, with interquartile means and the paired probabilities of improvement."""
    table, runs = summary.by_variant(study), summary.with_gains(study)
    for phase in PHASES:
        scores = runs.dropna(subset=f"{phase}_return").groupby("variant")[f"{phase}_return"]
        table[f"{phase}_iqm"] = scores.agg(lambda s: statistics.interquartile_mean(s.to_numpy()))
        wins = statistics.wins(runs[f"{phase}_gain"])
        table[f"{phase}_improvement"] = wins.groupby(runs["variant"]).mean()
    return table


def paper_layout(study: Study, figures: pd.DataFrame) -> Table:
    """One row per task, with each criterion's train and test score, and the paper's below ours."""
    design = study.design
    lines = [captions.label(design.variants[v], design.line_axes) for v in figures.index]
    criteria = {
        line: design.variants[v]["criterion"] for line, v in zip(lines, figures.index, strict=True)
    }
    order = sorted(criteria, key=lambda line: paper.CRITERIA.index(criteria[line]))
    phases = _measured_phases(figures)
    cells = figures.assign(line=lines, **{p: summary.cells(figures, f"{p}_return") for p in phases})

    rows, deviations = [], []
    for _, own in cells.groupby(design.keys(design.task_axes)[figures.index], sort=False):
        variants = [design.variants[v] for v in own.index]
        name = captions.label(variants[0], design.task_axes)
        by_line = own.set_index("line")
        counts = [" or ".join(f"{n:,}" for n in sorted(set(own[c]))) for c in ("step", "seeds")]
        rows.append([name, *counts, *(by_line[p].get(line, "") for p in phases for line in order)])
        if task := paper.task_of(variants[0]):
            theirs = (task.score(p, criteria[line]) for p in phases for line in order)
            rows.append([f"the paper's {task.name}", "", "", *theirs])
            each = zip(variants, own["step"], own["seeds"], strict=True)
            found = dict.fromkeys(
                text for run in each for text in paper.deviations(task, design.declared, *run)
            )
            deviations.append(f"{name} differs from the paper in: {'; '.join(found)}.")

    notes = [captions.caption(study), *captions.warnings(study)]
    notes += [paper.CREDIT, *deviations] if deviations else []
    groups = [("", 3), *((phase.title(), len(order)) for phase in phases)]
    return Table(["Task", "Steps", "Seeds", *order * len(phases)], rows, notes, groups)


def comparison(study: Study, figures: pd.DataFrame) -> Table:
    design, phases = study.design, _measured_phases(figures)
    axes = design.task_axes + design.line_axes
    columns = [[captions.label(design.variants[variant], axes) for variant in figures.index]]
    for phase in phases:
        columns += [
            [
                _number(value, ".4g" if abs(value) < 1000 else ".0f")
                for value in figures[f"{phase}_iqm"]
            ],
            list(summary.cells(figures, f"{phase}_gain")),
            [_number(value, ".2f") for value in figures[f"{phase}_improvement"]],
        ]
    note = (
        "IQM is the mean of the middle half of the seeds. A gain is the difference from the "
        "baseline with the same seed; it is clear where its interval leaves out zero. P(better) is "
        "the share of seeds on which the criterion beat that baseline, with ties as half."
    )
    headings = ["Variant", *["IQM", "Gain", "P(better)"] * len(phases)]
    groups = [("", 1), *((phase.title(), 3) for phase in phases)]
    return Table(headings, [list(row) for row in zip(*columns, strict=True)], [note], groups)


def across_tasks(study: Study) -> Table | None:
    """Aggregates over environments, for each setting that several of them share."""
    design, runs = study.design, summary.with_gains(study)
    other_axes = [axis for axis in design.task_axes if axis != "env"]
    # A value that is particular to each task must not keep the tasks apart.
    other_axes = [a for a in other_axes if a in NAMING or not design.follows_the_task(a)]
    runs["env"] = np.array([variant["env"] for variant in design.variants])[runs["variant"]]
    runs["line"] = design.keys(design.line_axes)[runs["variant"]]
    is_atari = runs["env"].isin(paper.RANDOM_AND_HUMAN).all()
    rows = []
    for phase in PHASES:
        scored = runs.dropna(subset=f"{phase}_return")
        scored = scored.assign(
            score=_normalized(scored[f"{phase}_return"], scored["env"], is_atari),
            win=statistics.wins(scored[f"{phase}_gain"]),
        )
        for _, own in scored.groupby(design.keys(other_axes)[scored["variant"]]):
            # Criteria are compared on the same environments only.
            own = own[own.groupby("env")["line"].transform("nunique") == own["line"].nunique()]
            if own["env"].nunique() > 1:
                for _, line in own.groupby("line"):
                    variant = design.variants[line["variant"].iloc[0]]
                    name = captions.label(variant, other_axes + design.line_axes)
                    rows.append([name, phase, *_aggregates(line)])
    scale = (
        "0 is random play and 1 a human tester (scores from DeepMind's dqn_zoo)"
        if is_atari
        else "0 and 1 are each environment's lowest and highest final score in this report"
    )
    note = (
        f"Scores are normalised: {scale}. IQM pools all runs; the mean and the median are over "
        f"environments. Brackets hold {statistics.LEVEL:.0%} percentile intervals from a bootstrap "
        "stratified by environment (Agarwal et al., 2021), which are too narrow with few seeds."
    )
    headings = ["Variant", "Score", "Tasks", "Runs", "IQM", "Mean", "Median", "P(better)"]
    return Table(headings, rows, [note]) if rows else None


def _aggregates(runs: pd.DataFrame) -> list[str]:
    def estimate(column: str, statistic: statistics.Statistic) -> str:
        tasks = [own.dropna().to_numpy() for _, own in runs.groupby("env")[column]]
        if not all(map(len, tasks)):
            return ""
        value, low, high = statistics.stratified_bootstrap(tasks, statistic)
        return f"{value:z.2f}" + ("" if np.isnan(low) else f" [{low:z.2f}, {high:z.2f}]")

    return [
        str(runs["env"].nunique()),
        str(len(runs)),
        estimate("score", statistics.interquartile_mean),
        estimate("score", statistics.mean_of_tasks),
        estimate("score", statistics.median_of_tasks),
        estimate("win", statistics.mean_of_tasks),
    ]


def _normalized(scores: pd.Series, envs: pd.Series, is_atari: bool) -> pd.Series:
    if is_atari:
        low, high = (
            envs.map({e: ends[i] for e, ends in paper.RANDOM_AND_HUMAN.items()}) for i in (0, 1)
        )
    else:
        low, high = (scores.groupby(envs).transform(end) for end in ("min", "max"))
    # Where all runs score the same, none is better or worse.
    return ((scores - low) / (high - low)).where(high > low, 0.5)


def _measured_phases(figures: pd.DataFrame) -> list[str]:
    return [phase for phase in PHASES if phase == "train" or figures[f"{phase}_return_n"].any()]


def _number(value: float, style: str) -> str:
    return "" if pd.isna(value) else format(value, style)
