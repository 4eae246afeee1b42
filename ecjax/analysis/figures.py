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

from ecjax.analysis import captions, measures
from ecjax.analysis.measures import GAPS
from ecjax.analysis.statistics import mean_and_interval
from ecjax.analysis.study import Design, Study, scores

MAX_PANELS = 12
COLUMNS = 3
# Okabe and Ito's colours, which stay apart under colour blindness.
COLOURS = {"baseline": "#555555", "expected": "#0072B2", "surrogate": "#D55E00"}
MAX_MEASURES = 8
STEPS, TRAINING_NOISE, TEST_NOISE = "environment steps", "training noise", "test noise"
X = "the x"
"""A column that no measure can be called."""


def curves(study: Study, names: Sequence[str] = ()) -> Figure:
    """Of these measures, or else of the returns."""
    stated = names or [name for name in captions.stated_returns(study) if name != "noisy_return"]
    names = names or ["train_return", "test_return", *GAPS]
    points, design = study.rows.assign(**{X: study.rows["step"]}), study.design
    return draw(design, points, design.task_axes, STEPS, names, captions.caption(study, stated))


def against_noise(study: Study, chosen: Sequence[str] = ()) -> Figure | None:
    """Final returns and the chosen measures against α or σ, for tasks that have several levels."""
    design = study.design
    panel_axes = [axis for axis in design.task_axes if axis not in captions.SYMBOLS]
    levels = [variant.get("alpha", variant.get("sigma")) for variant in design.variants]
    numbers = pd.Series([level if isinstance(level, float) else math.nan for level in levels])
    points = study.final.assign(**{X: study.final["variant"].map(numbers)}).dropna(subset=X)
    count = points.groupby(design.keys(panel_axes)[points["variant"]])[X].transform("nunique")
    if not (count > 1).any():
        return None
    stated = list(dict.fromkeys([*captions.stated_returns(study), *chosen]))
    names, caption = list(dict.fromkeys([*stated, *GAPS])), captions.caption(study, stated)
    return draw(design, points[count > 1], panel_axes, TRAINING_NOISE, names, caption)


def draw(
    design: Design,
    points: pd.DataFrame,
    panel_axes: Sequence[str],
    across: str,
    names: Sequence[str],
    caption: str,
) -> Figure:
    """`points` holds a `variant`, a `seed`, an `X` and some of the named measures in each row."""
    panels = points.groupby(design.keys(panel_axes)[points["variant"]])
    shown = min(len(panels), MAX_PANELS)
    names = [name for name in names if name in points and points[name].notna().any()] or names[:1]
    if len(names) > MAX_MEASURES:
        caption += f" Shown: the first {MAX_MEASURES} of {len(names)} measures."
        names = names[:MAX_MEASURES]
    if shown < len(panels):
        caption += f" Shown: the first {shown} of {len(panels)} panels."
    # A lone panel's measures stand side by side, and several panels' in columns.
    width = min(shown, COLUMNS + (shown % COLUMNS != 0)) if shown > 1 else min(len(names), 2)
    height = math.ceil(shown / width) * len(names) if shown > 1 else math.ceil(len(names) / 2)
    figure = Figure(figsize=(max(4.2 * width, 6.4), 2.9 * height + 0.8), layout="constrained")
    grid = figure.add_gridspec(height, width)
    for (place, (_, panel)), (depth, name) in itertools.product(
        enumerate(itertools.islice(panels, shown)), enumerate(names)
    ):
        cell = (place // width * len(names) + depth, place % width) if shown > 1 else depth
        axes = figure.add_subplot(grid[cell])
        _draw_lines(axes, design, panel, name, is_curve=across == STEPS)
        variant = design.variants[panel["variant"].iloc[0]]
        symbol = " α" if "alpha" in variant else " σ"
        axes.set_xlabel(
            across + symbol * (across in (TRAINING_NOISE, TEST_NOISE)), parse_math=False
        )
        axes.set_ylabel(textwrap.fill(measures.label(name), 32), parse_math=False)
        if depth == 0:
            unbroken = captions.label(variant, panel_axes).replace(" = ", "\N{NBSP}=\N{NBSP}")
            title = textwrap.fill(unbroken, 44)
            axes.set_title(title, fontsize=10, parse_math=False)
            for text in axes.legend(frameon=False, fontsize=8).get_texts():
                text.set_parse_math(False)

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
        curve = mean_and_interval(scores(line, measure).groupby(line[X])).dropna(subset="mean")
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
        axes.set_xlim(0, 1.03 * panel[X].max())
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2)
