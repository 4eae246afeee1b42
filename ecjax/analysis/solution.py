"""`ecjax solve`: what each noise level costs on a map, as a table and a picture."""

import io
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from jax import Array
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

from ecjax import mdp
from ecjax.errors import InputError
from ecjax.mdp.gridmap import CELL_COLOURS, MOVES, GridMap
from ecjax.platforms import host_device
from ecjax.store.files import Location
from ecjax.store.outputs import Outputs

MAX_LEVELS = 24
MAX_SIDE_WITH_ARROWS = 40


class Solution(NamedTuple):
    policy: Any
    with_noise: Any
    without_noise: Any
    blind: Any
    """The value of the optimal policy for no noise, played with the noise."""
    bias_bound: Any


def solve(grid: GridMap, levels: Sequence[Any], gamma: float) -> list[Solution]:
    """One solution per noise level, in float64. The level "map" is the map's own α."""
    model = grid.mdp(gamma)
    if "map" in levels and grid.alpha is None:
        raise InputError("the map has no α per cell; add an alpha: section, or give a number")
    states = len(model.rewards)
    alphas = [grid.alpha if level == "map" else np.full(states, float(level)) for level in levels]
    with jax.enable_x64(), jax.default_device(host_device()):
        return [jax.device_get(_solve(model, alpha)) for alpha in alphas]


def solve_and_draw(name: str, levels: Sequence[Any], gamma: float, out: Path | None) -> str:
    """Write the picture, and return the table."""
    out = out or Path("runs", f"solve-{Path(name).stem}.png")
    if out.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise InputError(f"cannot draw to {out}; end the name in .png, .pdf or .svg")
    if len(levels) > MAX_LEVELS:
        raise InputError(f"{len(levels)} noise levels are over {MAX_LEVELS}; give fewer")
    file = Location.of(out)
    outputs = Outputs(file.parent, "picture")
    outputs.check([file.name])
    grid = GridMap.load(name)
    solutions = solve(grid, levels, gamma)
    labels = [level if level == "map" else f"{level:g}" for level in levels]
    picture = io.BytesIO()
    _draw(grid, labels, solutions).savefig(picture, format=out.suffix[1:].lower(), dpi=120)
    outputs.write({file.name: picture.getvalue()})

    table = pd.DataFrame(
        {
            "alpha": label,
            "with noise": found.with_noise[grid.start],
            "without noise": found.without_noise[grid.start],
            "noise-blind, with noise": found.blind[grid.start],
            "bias bound": float(found.bias_bound),
        }
        for label, found in zip(labels, solutions, strict=True)
    )
    widths = {column: len(column) + 3 for column in table}
    return "\n".join(
        [
            f"{name}, γ = {gamma:g}: exact values at the start",
            table.to_string(index=False, float_format="{:z.6f}".format, col_space=widths),
            "",
            "The first two values are the α-optimal policy's. The noise-blind policy is optimal "
            "for α = 0.\nThe bound is Theorem 4's, on v* − v*_α in any state.",
            f"Picture: {out}",
        ]
    )


@jax.jit
def _solve(model: mdp.MDP, alpha: Array) -> Solution:
    v = mdp.value_iteration(model, alpha)
    policy = _best(mdp.q_values(model, v))
    blind = mdp.evaluate(model, _best(mdp.expected_q(model, 0.0)), alpha)
    return Solution(
        policy, v, mdp.evaluate(model, policy), blind, mdp.alpha_bias_bound(model, alpha)
    )


def _best(q: Array) -> Array:
    # Far from any reward all values are tiny, so ties are judged at each state's own scale.
    return mdp.greedy(q, 1e-9 * abs(q).max(axis=1, keepdims=True))


def _draw(grid: GridMap, labels: list[str], solutions: list[Solution]) -> Figure:
    height, width = grid.cells.shape
    columns = min(len(solutions), 4 if len(solutions) != 4 else 2)
    rows = math.ceil(len(solutions) / columns)
    size = (4.2 * columns + 1, rows * (4 * min(max(height / width, 0.2), 1.5) + 0.5) + 0.2)
    figure = Figure(figsize=size, layout="compressed")
    everything = np.concatenate([found.with_noise for found in solutions])
    for place, (label, found) in enumerate(zip(labels, solutions, strict=True)):
        axes = figure.add_subplot(rows, columns, place + 1, xticks=[], yticks=[])
        values = np.full(grid.cells.shape, np.nan)
        values[grid.free] = found.with_noise
        image = axes.imshow(
            values, "Blues", vmin=everything.min(), vmax=everything.max(), alpha=0.75
        )
        for symbol, colour in CELL_COLOURS.items():
            axes.imshow(np.where(grid.cells == symbol, 1, np.nan), ListedColormap([colour]))
        if max(height, width) <= MAX_SIDE_WITH_ARROWS:
            _draw_policy(axes, grid, found.policy)
        axes.set_title(f"α = {label}: start value {found.with_noise[grid.start]:z.3f}", fontsize=10)
    figure.colorbar(image, ax=figure.axes, label="value under the noise")
    return figure


def _draw_policy(axes: Any, grid: GridMap, policy: np.ndarray) -> None:
    state, action = np.nonzero(policy)
    y, x = np.argwhere(grid.free)[state].T
    down, right = 0.45 * np.array(MOVES)[action].T
    axes.quiver(x, y, right, down, angles="xy", scale_units="xy", scale=1, units="xy", width=0.05)
    for y, x in np.argwhere(np.isin(grid.cells, list("SGg"))):
        axes.text(x - 0.42, y + 0.42, grid.cells[y, x], fontsize=7)
