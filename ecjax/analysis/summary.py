"""Final scores per variant, and the table at the end of a sweep."""

import textwrap
from collections.abc import Iterable

import pandas as pd

from ecjax.analysis import captions
from ecjax.analysis.statistics import mean_and_interval
from ecjax.analysis.study import Design, Study
from ecjax.store import metrics

PHASES = ("train", "test")
SCORES = {
    "train_return": "train",
    "train_gain": "train − baseline",
    "test_return": "test",
    "gap_mixture": "gap, mixture",
    "gap_greedy": "gap, greedy",
}


def with_gains(study: Study) -> pd.DataFrame:
    """Each run's final row, with its gains over its baseline of the same seed and length."""
    design, final = study.design, study.final
    final = final.assign(task=design.keys(design.task_axes)[final["variant"]])
    wanted = final[["seed", "step"]].assign(
        variant=final["variant"].map(design.baselines).fillna(-1)
    )
    partner = wanted.astype({"variant": int}).merge(final, "left")
    return final.assign(
        **{f"{p}_gain": final[f"{p}_return"] - partner[f"{p}_return"] for p in PHASES}
    )


def by_variant(study: Study) -> pd.DataFrame:
    """Indexed by variant, with each task's criteria together. `*_ci` is a half-width."""
    design, runs = study.design, with_gains(study).groupby("variant")
    table = metrics.variant_table(design.variants, design.axes).loc[list(runs.groups)]
    table = table.assign(
        seeds=runs.size(), failed=runs["failed_step"].count(), step=runs["step"].max()
    )
    for score in (*SCORES, "test_gain"):
        if score in runs.obj:
            found = mean_and_interval(runs[score])
            table[score], table[f"{score}_ci"] = found["mean"], found["half_width"]
            table[f"{score}_n"] = found["count"]
    return table.loc[runs["task"].first().sort_values(kind="stable").index]


def summarize(study: Study) -> pd.DataFrame:
    table = by_variant(study).reset_index(drop=True)
    numeric = ("integer", "floating", "mixed-integer-float")
    axes = [axis for axis in study.design.axes if pd.api.types.infer_dtype(table[axis]) in numeric]
    return table.assign(**{axis: pd.to_numeric(table[axis]) for axis in axes})


def cells(table: pd.DataFrame, score: str) -> pd.Series:
    """One score of `by_variant`'s table as text."""
    columns = (table[name] for name in (score, f"{score}_ci", f"{score}_n", "seeds"))
    return pd.Series(
        [captions.score(*values) for values in zip(*columns, strict=True)], table.index
    )


def render(study: Study) -> str:
    table = by_variant(study)
    columns = {name: table[name] for name in ("step", "seeds", "failed")}
    if table["step"].nunique() == 1:
        del columns["step"]
    if not table["failed"].any():
        del columns["failed"]
    for score, heading in SCORES.items():
        if score in table and table[f"{score}_n"].any():
            columns[heading] = cells(table, score)
    notes = [captions.caption(study), *captions.warnings(study)]
    return as_text(study.design, pd.DataFrame(columns), notes)


def as_text(design: Design, columns: pd.DataFrame, notes: Iterable[str]) -> str:
    """A table for the terminal. `columns` is indexed by variant."""
    named = [variant | {"criterion": captions.criterion(variant)} for variant in design.variants]
    axes = metrics.variant_table(named, design.task_axes + design.line_axes).loc[columns.index]
    shown = axes.map(lambda value: "" if value is None else str(value)).reset_index(drop=True)
    shown = pd.concat([shown, columns.reset_index(drop=True)], axis=1)
    title = []
    if shown["env"].nunique() == 1:
        title = [f"{shown.pop('env')[0]}, {captions.values_of(design, 'agent')}"]
    widths = {name: max(len(name), *shown[name].astype(str).str.len()) + 2 for name in shown}
    wrapped = [textwrap.fill(note, 100) for note in notes]
    return "\n".join([*title, shown.to_string(index=False, col_space=widths), "", *wrapped])
