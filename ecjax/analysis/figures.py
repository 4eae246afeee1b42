"""Pictures with one panel per task, one line per criterion, and intervals over seeds."""

import io
import itertools
import math
import textwrap
from collections.abc import Sequence
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from ecjax.analysis import captions
from ecjax.analysis.statistics import mean_and_interval
from ecjax.analysis.study import Design, Study

MAX_PANELS = 12
COLUMNS = 3
# Okabe and Ito's colours, which stay apart under colour blindness.
COLOURS = {"baseline": "#555555", "expected": "#0072B2", "surrogate": "#D55E00"}
MEASURES = {
    "train_return": "train return",
    "test_return": "test return",
    "gap_mixture": "gap to v*, mixture",
    "gap_greedy": "gap to v*, greedy",
}
STEPS = "environment steps"


def curves(study: Study) -> Figure:
    points = study.rows.assign(x=study.rows["step"])
    return draw(study.design, points, study.design.task_axes, STEPS, captions.caption(study))


def against_noise(study: Study) -> Figure | None:
    """Final returns against α or σ, for the tasks that have several levels."""
    design = study.design
    panel_axes = [axis for axis in design.task_axes if axis not in captions.SYMBOLS]
    levels = [variant.get("alpha", variant.get("sigma")) for variant in design.variants]
    numbers = pd.Series([level if isinstance(level, float) else math.nan for level in levels])
    points = study.final.assign(x=study.final["variant"].map(numbers)).dropna(subset="x")
    count = points.groupby(design.keys(panel_axes)[points["variant"]])["x"].transform("nunique")
    if not (count > 1).any():
        return None
    return draw(design, points[count > 1], panel_axes, "training noise", captions.caption(study))


def draw(
    design: Design, points: pd.DataFrame, panel_axes: Sequence[str], across: str, caption: str
) -> Figure:
    """`points` holds a `variant`, a `seed`, an `x` and some measures in each row."""
    panels = points.groupby(design.keys(panel_axes)[points["variant"]])
    shown = min(len(panels), MAX_PANELS)
    measures = [m for m in MEASURES if m in points and points[m].notna().any()]
    measures = measures or [next(m for m in MEASURES if m in points)]
    # A lone panel's measures stand side by side, and several panels' in columns.
    width = min(shown, COLUMNS + (shown % COLUMNS != 0)) if shown > 1 else min(len(measures), 2)
    height = math.ceil(shown / width) * len(measures) if shown > 1 else math.ceil(len(measures) / 2)
    figure = Figure(figsize=(max(4.2 * width, 6.4), 2.9 * height + 0.8), layout="constrained")
    grid = figure.add_gridspec(height, width)
    for (place, (_, panel)), (depth, measure) in itertools.product(
        enumerate(itertools.islice(panels, shown)), enumerate(measures)
    ):
        cell = (place // width * len(measures) + depth, place % width) if shown > 1 else depth
        axes = figure.add_subplot(grid[cell])
        _draw_lines(axes, design, panel, measure, is_curve=across == STEPS)
        variant = design.variants[panel["variant"].iloc[0]]
        symbol = "" if across == STEPS else " α" if "alpha" in variant else " σ"
        axes.set(xlabel=across + symbol, ylabel=MEASURES[measure])
        if depth == 0:
            title = textwrap.fill(captions.label(variant, panel_axes), 48)
            axes.set_title(title, fontsize=10, parse_math=False)
            for text in axes.legend(frameon=False, fontsize=8).get_texts():
                text.set_parse_math(False)

    if shown < len(panels):
        caption += f" Shown: the first {shown} of {len(panels)} panels."
    footnote = textwrap.fill(caption, int(16 * figure.get_figwidth()))
    figure.supxlabel(footnote, fontsize=7.5, parse_math=False)
    return figure


def save(figure: Figure, kind: str) -> bytes:
    picture = io.BytesIO()
    figure.savefig(picture, format=kind, dpi=110)
    # Laying out takes as long as drawing, and once is enough.
    figure.set_layout_engine("none")
    return picture.getvalue()


def _draw_lines(
    axes: Any, design: Design, panel: pd.DataFrame, measure: str, is_curve: bool
) -> None:
    styles = {name: itertools.cycle(["-", "--", ":", "-."]) for name in COLOURS}
    for _, line in panel.groupby(design.keys(design.line_axes)[panel["variant"]]):
        variant = design.variants[line["variant"].iloc[0]]
        label = captions.label(variant, design.line_axes)
        if failed := len(line.dropna(subset="failed_step").drop_duplicates(["variant", "seed"])):
            label += f" ({failed} failed)"
        curve = mean_and_interval(line.groupby("x")[measure]).dropna(subset="mean")
        colour, mean, spread = COLOURS[variant["criterion"]], curve["mean"], curve["half_width"]
        marker = "o" if len(curve) <= 12 else None
        style = next(styles[variant["criterion"]])
        axes.plot(mean, style, color=colour, label=label, marker=marker, markersize=3)
        if len(curve) > 1:
            axes.fill_between(
                curve.index, mean - spread, mean + spread, color=colour, alpha=0.15, lw=0
            )
        else:
            axes.vlines(curve.index, mean - spread, mean + spread, color=colour, alpha=0.4)
    if is_curve:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.set_xlim(0, 1.03 * panel["x"].max())
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2)
