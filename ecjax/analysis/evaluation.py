"""The tables and the picture of `ecjax eval`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from ecjax.analysis import captions, figures, formats, study
from ecjax.analysis.study import Design
from ecjax.analysis.summary import Finals
from ecjax.config.settings import ENV_PARAMS
from ecjax.store import metrics
from ecjax.store.folder import Manifest

TESTED, NOISE = "tested_", "test_noise"


class Evaluation:
    """Each trained variant counts as one variant for each condition and noise level."""

    def __init__(
        self,
        manifest: Manifest,
        rows: pd.DataFrame,
        conditions: Sequence[dict[str, Any]],
        notes: Sequence[str],
    ) -> None:
        """`rows` are those of `ecjax.policies.evaluation.evaluate`."""
        self._manifest, self._rows = manifest, rows
        self._conditions = [{TESTED + n: value for n, value in c.items()} for c in conditions]
        self._tested = list(self._conditions[0])
        self._measures = [name for name in rows.columns.drop(NOISE) if name.startswith("test_")]
        self._trained, (place,) = study.design_of([manifest])
        seeds, is_failed = manifest.seeds, rows["test_return"].isna()
        points = rows.assign(
            trained=place[seeds.variant_of(rows["run"])],
            seed=seeds.seed_of(rows["run"]),
            failed_step=rows["step"].where(is_failed),
        )
        # Checkpoints of an unfinished sweep differ in age, and only equal lengths may be pooled.
        kept = points[points["step"] == points.groupby("trained")["step"].transform("max")]
        kept = kept.drop_duplicates(["trained", "seed", "condition", NOISE])
        variant, cells = pd.MultiIndex.from_frame(kept[["trained", "condition", NOISE]]).factorize()
        self._finals = Finals(self._design(list(cells)), kept.assign(variant=variant))
        self._notes = [self._caption(), *captions.origins([manifest]), *notes, *self._warnings()]

    def returns(self) -> pd.DataFrame:
        """One row per run, condition and level."""
        rows = self._rows
        tested = metrics.variant_table(self._conditions, self._tested).infer_objects()
        tested = tested.iloc[rows["condition"]].reset_index(drop=True)
        if self._tested:
            tested[f"{TESTED}time_limit"] = rows["time_limit"]
        measured = rows.drop(columns=["condition", "time_limit"])
        measured["gain"] = self._finals.differences("test_return")
        return metrics.with_settings(self._manifest, pd.concat([tested, measured], axis=1))

    def text(self) -> str:
        finals = Finals(self._for_reading(), self._finals.rows)
        text = finals.as_text(self._measures, (), self._notes)
        has_title = len({variant["env"] for variant in finals.design.variants}) == 1
        return "Trained on " * (has_title and bool(self._tested)) + text

    def files(self) -> dict[str, bytes]:
        name, figure = self._figure()
        return {
            "returns.csv": formats.csv(self.returns()),
            "table.csv": formats.csv(self._finals.table(self._measures)),
            "table.txt": f"{self.text()}\n".encode(),
        } | {f"{name}.{kind}": figures.save(figure, kind) for kind in ("png", "pdf")}

    def _design(self, cells: list[tuple[int, int, float]]) -> Design:
        trained, places = self._trained, {cell: place for place, cell in enumerate(cells)}
        partners = ((trained.baselines.get(v, -1), c, level) for v, c, level in cells)
        return dataclasses.replace(
            trained,
            variants=[
                trained.variants[v] | self._conditions[c] | {NOISE: level} for v, c, level in cells
            ],
            families=[trained.families[v] for v, _, _ in cells],
            axes=[*trained.axes, *self._tested, NOISE],
            baselines={v: places[cell] for v, cell in enumerate(partners) if cell in places},
        )

    def _for_reading(self) -> Design:
        """With short names that say which values were trained with, and which tested with."""
        design = self._finals.design
        names = {axis: self._short_name(axis) for axis in design.axes}
        return dataclasses.replace(
            design,
            variants=[v | {names[n]: v[n] for n in names if n in v} for v in design.variants],
            axes=[names[axis] for axis in design.axes],
            line_axes=[names[axis] for axis in design.line_axes],
        )

    def _short_name(self, axis: str) -> str:
        if axis in self._tested:
            return "tested " + axis.removeprefix(TESTED).removeprefix(ENV_PARAMS)
        if self._tested and axis.startswith(ENV_PARAMS):
            return "trained " + axis.removeprefix(ENV_PARAMS)
        return figures.TEST_NOISE if axis == NOISE else axis

    def _figure(self) -> tuple[str, Figure]:
        """Against the parameter that has the most numbers as values, or else the noise."""
        design, points = self._for_reading(), self._finals.rows
        sizes = {name: _count_numbers(self._conditions, name) for name in self._tested}
        axis = max(
            (name for name in sizes if sizes[name] > 1), key=sizes.__getitem__, default=NOISE
        )
        across = self._short_name(axis)
        values = [design.variants[variant][axis] for variant in points["variant"]]
        panels = [name for name in design.task_axes if name != across]
        points, caption = points.assign(**{figures.X: values}), " ".join(self._notes)
        figure = figures.draw(design, points, panels, across, self._measures, caption)
        return "noise" if axis == NOISE else "parameter", figure

    def _caption(self) -> str:
        kept, design = self._finals.rows, self._trained
        episodes = " or ".join(map(str, sorted(set(kept["episodes"]))))
        text = f"{captions.paired_sample(design, kept)} Each is of {episodes} episodes."
        text += " test_length: steps per episode."
        for name in self._measures[2:]:
            text += f" {name}: the sum of {name.removeprefix('test_')} per episode."
        if not self._tested:
            return f"{text} {captions.tasks(design)}"
        limits = " or ".join(map(str, sorted(set(kept["time_limit"]))))
        text += f" Test episodes are truncated at {limits} steps."
        text += " A parameter that is not shown is as in training"
        text += ", or on another task its default." if f"{TESTED}env" in self._tested else "."
        return f"{text} In training: {captions.tasks(design)}"

    def _warnings(self) -> list[str]:
        kept, notes = self._finals.rows, []
        if not self._manifest.finished:
            notes.append(
                "The sweep is not finished: each mean holds only the runs of its variant that were "
                f"saved at the latest step, {kept['run'].nunique()} runs in all."
            )
        if failed := kept.dropna(subset="failed_step")["run"].nunique():
            notes.append(f"{failed} run(s) diverged and have no score.")
        return [*notes, *captions.unlike_baselines(self._trained, kept["trained"].unique())]


def _count_numbers(conditions: Sequence[Mapping[str, Any]], name: str) -> int:
    values = {condition[name] for condition in conditions}
    return len(values) * all(type(value) in (int, float) for value in values)
