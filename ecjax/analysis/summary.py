"""Final scores per variant, and the table at the end of a sweep."""

from collections.abc import Iterable, Sequence

import pandas as pd

from ecjax.analysis import captions, measures, terminal
from ecjax.analysis.measures import GAPS, RETURNS
from ecjax.analysis.statistics import mean_and_interval
from ecjax.analysis.study import Design, Study, scores
from ecjax.store import metrics


class Finals:
    """Runs' final rows, each with a `variant`, a `seed`, a `step` and a `failed_step`."""

    def __init__(self, design: Design, rows: pd.DataFrame) -> None:
        self.design, self.rows = design, rows
        runs = rows.groupby("variant")
        counts = {"seeds": runs.size(), "failed": runs["failed_step"].count()}
        table = pd.DataFrame(counts | {"step": runs["step"].max()})
        self.counts = table.iloc[design.keys(design.task_axes)[table.index].argsort(kind="stable")]
        """Indexed by variant, with each task's criteria together."""

    @staticmethod
    def of(study: Study) -> "Finals":
        return Finals(study.design, study.final)

    def values(self, measure: str) -> pd.Series:
        return scores(self.rows, measure)

    def differences(self, measure: str) -> pd.Series:
        """Each run's value, less that of its baseline of the same seed and length."""
        runs = self.rows[["variant", "seed", "step"]]
        wanted = runs.assign(variant=runs["variant"].map(self.design.baselines).fillna(-1))
        values = self.values(measure)
        partner = wanted.astype({"variant": int}).merge(runs.assign(value=values), "left")
        return values - partner["value"].to_numpy()

    def pooled(self, values: pd.Series) -> pd.DataFrame:
        """Each variant's `mean`, `half_width` and `count`."""
        return mean_and_interval(values.groupby(self.rows["variant"])).loc[self.counts.index]

    def cells(self, values: pd.Series) -> pd.Series:
        """The same, as text."""
        found = self.pooled(values)
        columns = found["mean"], found["half_width"], found["count"], self.counts["seeds"]
        return pd.Series([captions.score(*row) for row in zip(*columns, strict=True)], found.index)

    def table(self, names: Iterable[str], unpaired: Iterable[str] = ()) -> pd.DataFrame:
        """Means, half-widths (`_ci`) and counts (`_n`) of measures and their differences."""
        table = metrics.variant_table(self.design.variants, self.design.axes)
        table = table.loc[self.counts.index].assign(**self.counts)
        for name in names:
            found = {name: self.values(name)}
            if name not in unpaired:
                found[measures.difference_column(name)] = self.differences(name)
            for column, values in found.items():
                # Such as `loss`, which is also a setting.
                while {column, f"{column}_ci", f"{column}_n"} & {*table}:
                    column += "_measured"
                pooled = self.pooled(values)[["mean", "half_width", "count"]]
                table = table.join(pooled.set_axis([column, f"{column}_ci", f"{column}_n"], axis=1))
        return table

    def as_text(self, names: Iterable[str], unpaired: Iterable[str], notes: Iterable[str]) -> str:
        counts = self.counts[["step", "seeds", "failed"]]
        if counts["step"].nunique() == 1:
            counts = counts.drop(columns="step")
        if not counts["failed"].any():
            counts = counts.drop(columns="failed")
        groups = []
        for name in names:
            heading = measures.heading(name)
            columns = {heading: self.cells(self.values(name))}
            if name not in unpaired:
                # The user's names may be long.
                difference = f"{heading} " * (name in RETURNS) + "− baseline"
                columns[difference] = self.cells(self.differences(name))
            groups.append(pd.DataFrame({k: v for k, v in columns.items() if (v != "").any()}))
        return terminal.as_text(self.design, counts, groups, notes)


def by_variant(study: Study, chosen: Sequence[str] = ()) -> pd.DataFrame:
    """The usual measures and the chosen ones, indexed by variant."""
    gaps = [name for name in GAPS if name in study.measures]
    usual = ["train_return", "test_return", *gaps, "noisy_return", *measures.totals(study)]
    return Finals.of(study).table(dict.fromkeys([*usual, *chosen]), set(gaps) - set(chosen))


def summarize(study: Study, chosen: Sequence[str] = ()) -> pd.DataFrame:
    table = by_variant(study, chosen).reset_index(drop=True)
    numeric = ("integer", "floating", "mixed-integer-float")
    axes = [axis for axis in study.design.axes if pd.api.types.infer_dtype(table[axis]) in numeric]
    return table.assign(**{axis: pd.to_numeric(table[axis]) for axis in axes})


def render(study: Study, chosen: Sequence[str] = ()) -> str:
    """The main table, or that of the chosen measures."""
    stated = chosen or [*captions.stated_returns(study), *measures.totals(study)]
    notes = [captions.caption(study, stated), *captions.warnings(study, stated)]
    shown = chosen or measures.having_values(study, [*RETURNS, *measures.totals(study), *GAPS])
    return Finals.of(study).as_text(shown, () if chosen else ("test_return", *GAPS), notes)
