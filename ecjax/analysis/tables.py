"""The report's tables, as text that any format can carry."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from ecjax.analysis import captions, paper, statistics, summary
from ecjax.analysis.study import Study, scores
from ecjax.analysis.summary import Finals

PHASES = ("train", "test", "noisy")
NOISY_GAIN = "noisy − baseline"
NAMING = ("agent", "alpha", "sigma")


@dataclass(frozen=True)
class Table:
    headings: list[str]
    rows: list[list[str]]
    notes: list[str]
    groups: list[tuple[str, int]] = field(default_factory=list)
    """Headings above the headings, each with the columns that it spans."""
    title: str = "Final returns"


def figures_by_variant(study: Study, chosen: Sequence[str] = ()) -> pd.DataFrame:
    """The summary, with interquartile means and the paired probabilities of improvement."""
    table, finals = summary.by_variant(study, chosen), Finals.of(study)
    more, variants = {}, study.final["variant"]
    for phase in PHASES:
        returns = finals.values(f"{phase}_return").dropna().groupby(variants)
        more[f"{phase}_iqm"] = returns.agg(lambda s: statistics.interquartile_mean(s.to_numpy()))
        wins = statistics.wins(finals.differences(f"{phase}_return"))
        more[f"{phase}_improvement"] = wins.groupby(variants).mean()
    return table.rename(columns={name: f"{name}_measured" for name in more}).assign(**more)


def paper_layout(study: Study) -> Table:
    """One row per task, with each criterion's returns, and the paper's below ours."""
    design, finals, phases = study.design, Finals.of(study), _measured_phases(study)
    counts = finals.counts
    lines = {v: captions.label(design.variants[v], design.line_axes) for v in counts.index}
    criteria = {line: design.variants[v]["criterion"] for v, line in lines.items()}
    order = sorted(criteria, key=lambda line: paper.CRITERIA.index(criteria[line]))
    cells = {phase: finals.cells(finals.values(f"{phase}_return")) for phase in phases}
    spans = dict.fromkeys(phases, order)
    if "noisy" in phases and design.baselines:
        cells[NOISY_GAIN] = finals.cells(finals.differences("noisy_return"))
        spans[NOISY_GAIN] = [line for line in order if criteria[line] != "baseline"]
    columns = [(group, line) for group, span in spans.items() for line in span]

    rows, deviations = [], []
    for _, own in counts.groupby(design.keys(design.task_axes)[counts.index], sort=False):
        variants = [design.variants[v] for v in own.index]
        name = captions.label(variants[0], design.task_axes)
        by_line = {lines[v]: v for v in own.index}
        sizes = [" or ".join(f"{n:,}" for n in sorted(set(own[c]))) for c in ("step", "seeds")]
        ours = (cells[group][by_line[line]] if line in by_line else "" for group, line in columns)
        rows.append([name, *sizes, *ours])
        if task := paper.task_of(variants[0]):
            theirs = (task.score(group, criteria[line]) for group, line in columns)
            rows.append([f"the paper's {task.name}", "", "", *theirs])
            each = zip(variants, own["step"], own["seeds"], strict=True)
            found = dict.fromkeys(
                text for run in each for text in paper.deviations(task, design.declared, *run)
            )
            deviations.append(f"{name} differs from the paper in: {'; '.join(found)}.")

    stated = captions.stated_returns(study)
    notes = [captions.caption(study, stated), *captions.warnings(study, stated)]
    notes += [paper.CREDIT, *deviations] if deviations else []
    groups = [("", 3), *((group.capitalize(), len(span)) for group, span in spans.items())]
    return Table(["Task", "Steps", "Seeds", *(line for _, line in columns)], rows, notes, groups)


def of_measures(study: Study, names: Sequence[str]) -> Table:
    """One row per variant, with each measure and its paired difference. Neither sign is better."""
    finals = Finals.of(study)
    columns = [_names(finals), finals.counts["seeds"].astype(str)]
    for name in names:
        columns += [finals.cells(finals.values(name)), finals.cells(finals.differences(name))]
    return Table(
        ["Variant", "Seeds", *["Mean", "− baseline"] * len(names)],
        [list(row) for row in zip(*columns, strict=True)],
        [captions.caption(study, names), *captions.warnings(study, names)],
        [("", 2), *((name, 2) for name in names)],
        title="Final measures",
    )


def comparison(study: Study, figures: pd.DataFrame) -> Table:
    finals, phases = Finals.of(study), _measured_phases(study)
    columns = [_names(finals)]
    for phase in phases:
        columns += [
            [
                _number(value, ".4g" if abs(value) < 1000 else ".0f")
                for value in figures[f"{phase}_iqm"]
            ],
            list(finals.cells(finals.differences(f"{phase}_return"))),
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
    design, finals, runs = study.design, Finals.of(study), study.final[["variant"]].copy()
    other_axes = [axis for axis in design.task_axes if axis != "env"]
    # A value that is particular to each task must not keep the tasks apart.
    other_axes = [a for a in other_axes if a in NAMING or not design.follows_the_task(a)]
    runs["env"] = np.array([variant["env"] for variant in design.variants])[runs["variant"]]
    runs["line"] = design.keys(design.line_axes)[runs["variant"]]
    is_atari = runs["env"].isin(paper.RANDOM_AND_HUMAN).all()
    rows = []
    for phase in PHASES:
        returns = finals.values(f"{phase}_return")
        scored = runs.assign(
            score=_normalized(returns, runs["env"], is_atari),
            win=statistics.wins(finals.differences(f"{phase}_return")),
        )[returns.notna()]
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


def _normalized(returns: pd.Series, envs: pd.Series, is_atari: bool) -> pd.Series:
    if is_atari:
        low, high = (
            envs.map({e: ends[i] for e, ends in paper.RANDOM_AND_HUMAN.items()}) for i in (0, 1)
        )
    else:
        low, high = (returns.groupby(envs).transform(end) for end in ("min", "max"))
    # Where all runs score the same, none is better or worse.
    return ((returns - low) / (high - low)).where(high > low, 0.5)


def _measured_phases(study: Study) -> list[str]:
    return [p for p in PHASES if p == "train" or scores(study.final, f"{p}_return").notna().any()]


def _names(finals: Finals) -> list[str]:
    design = finals.design
    axes = design.task_axes + design.line_axes
    return [captions.label(design.variants[variant], axes) for variant in finals.counts.index]


def _number(value: float, style: str) -> str:
    return "" if pd.isna(value) else format(value, style)
