"""The learning-curve picture."""

import io
import itertools
import math
import textwrap
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from ecjax.analysis import summary
from ecjax.analysis.statistics import mean_and_interval
from ecjax.store.folder import Manifest

MAX_PANELS = 12
COLUMNS = 4
# Okabe and Ito's colours, which stay apart under colour blindness.
COLOURS = {"baseline": "#555555", "expected": "#0072B2", "surrogate": "#D55E00"}
MEASURES = {
    "train_return": "train return",
    "test_return": "test return",
    "gap_mixture": "gap to v*, mixture",
    "gap_greedy": "gap to v*, greedy",
}
SYMBOLS = {"alpha": "α", "sigma": "σ"}


def draw(manifest: Manifest, rows: pd.DataFrame) -> bytes:
    """A PNG with one panel per task and noise level, and one line per criterion."""
    rows = summary.with_variants(manifest, rows)
    task_axes = summary.task_axes(manifest)
    line_axes = [axis for axis in manifest.axes if axis not in task_axes]
    panels: dict[str, list[int]] = {}
    for variant in rows["variant"].unique():
        panels.setdefault(_label(manifest.variants[variant], task_axes), []).append(variant)
    shown = dict(itertools.islice(panels.items(), MAX_PANELS))
    measures = [m for m in MEASURES if m in rows and rows[m].notna().any()] or ["train_return"]

    width = min(len(shown), COLUMNS)
    height = math.ceil(len(shown) / width) * len(measures)
    figure = Figure(figsize=(max(4.2 * width, 6.4), 2.9 * height + 0.8), layout="constrained")
    grid = figure.add_gridspec(height, width)
    for (place, (title, variants)), (depth, measure) in itertools.product(
        enumerate(shown.items()), enumerate(measures)
    ):
        axes = figure.add_subplot(grid[place // width * len(measures) + depth, place % width])
        styles = {name: itertools.cycle(["-", "--", ":", "-."]) for name in COLOURS}
        for variant in variants:
            settings, own = manifest.variants[variant], rows[rows["variant"] == variant]
            failed = own.dropna(subset="failed_step")["run"].nunique()
            label = _label(settings, line_axes) + (f" ({failed} failed)" if failed else "")
            criterion = settings["criterion"]
            _draw_line(axes, own, measure, label, COLOURS[criterion], next(styles[criterion]))
        axes.set(xlabel="environment steps", ylabel=MEASURES[measure])
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.2)
        if depth == 0:
            axes.set_title(textwrap.fill(title, 48), fontsize=10, parse_math=False)
            for text in axes.legend(frameon=False, fontsize=8).get_texts():
                text.set_parse_math(False)

    caption = summary.caption(manifest, rows)
    if len(shown) < len(panels):
        caption += f" Shown: the first {len(shown)} of {len(panels)} panels."
    figure.supxlabel(textwrap.fill(caption, int(16 * figure.get_figwidth())), fontsize=7.5)
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=110)
    return picture.getvalue()


def _draw_line(
    axes: Any, rows: pd.DataFrame, measure: str, label: str, colour: str, style: str
) -> None:
    curve = mean_and_interval(rows.groupby("step")[measure]).dropna(subset="mean")
    marker = "o" if len(curve) <= 12 else None
    axes.plot(curve["mean"], style, color=colour, label=label, marker=marker, markersize=3)
    low, high = curve["mean"] - curve["half_width"], curve["mean"] + curve["half_width"]
    axes.fill_between(curve.index, low, high, color=colour, alpha=0.15, linewidth=0)


def _label(settings: dict[str, Any], axes: list[str]) -> str:
    return ", ".join(
        settings[axis]
        if axis in ("env", "criterion")
        else f"{SYMBOLS.get(axis, axis)} = {settings[axis]}"
        for axis in axes
        if axis in settings
    )
