"""Grid worlds from text maps. docs/theory.md describes the format."""

import functools
import math
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from ecjax.errors import InputError, read_user_text, suggest
from ecjax.mdp.model import MDP

MAX_CELLS = 250_000
MAX_FILE_BYTES = 10_000_000
SYMBOLS = ".#SCGg"
MOVES = ((-1, 0), (0, 1), (1, 0), (0, -1))
"""Up, right, down, left."""
CELL_COLOURS = {"#": "#444444", "C": "#D55E00", "G": "#009E73"}
BUILT_IN = ("cliff", "t-cliff")
OPTIONS = {"step_reward": 0.0, "cliff_reward": -1.0, "goal_reward": 1.0, "cliff": "ends"}

Line = tuple[int, str]


@dataclass(frozen=True)
class GridMap:
    """A map. Its states are the cells that the agent can stand on, numbered row by row."""

    rows: tuple[str, ...]
    options: tuple[tuple[str, Any], ...]
    alpha_rows: tuple[tuple[float, ...], ...] | None

    @classmethod
    def load(cls, name: str | Path) -> "GridMap":
        """Read a built-in map or a file."""
        if name in BUILT_IN:
            return cls.parse(resources.files("ecjax.mdp").joinpath(f"maps/{name}.txt").read_text())
        if not Path(name).exists():
            fix = suggest(str(name), BUILT_IN, f"give a file, or one of {', '.join(BUILT_IN)}")
            raise InputError(f"there is no map {name}; {fix}")
        return cls.parse(read_user_text(Path(name), MAX_FILE_BYTES), str(name))

    @classmethod
    def parse(cls, text: str, origin: str = "the map") -> "GridMap":
        lines = [(n, line.rstrip()) for n, line in enumerate(text.splitlines(), 1) if line.strip()]
        split = next((i for i, (_, line) in enumerate(lines) if line.strip() == "alpha:"), None)
        head = lines[:split]
        try:
            options = OPTIONS | dict(_option(*line) for line in head if "=" in line[1])
            rows = _rows([line for line in head if "=" not in line[1]])
            alphas = None if split is None else _alphas(lines[split:], rows)
        except InputError as error:
            raise InputError(f"{origin}: {error}") from None
        return cls(rows, tuple(options.items()), alphas)

    @property
    def text(self) -> str:
        """The map in one fixed spelling, which `parse` reads."""
        lines = [*(f"{name} = {value}" for name, value in self.options), *self.rows]
        if self.alpha_rows:
            lines += ["alpha:", *(" ".join(map(str, row)) for row in self.alpha_rows)]
        return "\n".join(lines)

    @functools.cached_property
    def cells(self) -> np.ndarray:
        return np.array([list(row) for row in self.rows])

    @functools.cached_property
    def free(self) -> np.ndarray:
        """Which cells are states."""
        return np.isin(self.cells, list(".Sg"))

    @property
    def start(self) -> int:
        return int(np.argmax(self.cells[self.free] == "S"))

    @property
    def alpha(self) -> np.ndarray | None:
        """The map's own noise level per state, if it has one."""
        return None if self.alpha_rows is None else np.array(self.alpha_rows)[self.free]

    @property
    def falls(self) -> np.ndarray:
        """Whether each move goes over the cliff, `[S, 4]`."""
        aim = np.argwhere(self.free)[:, None] + 1 + MOVES
        return np.pad(self.cells, 1, constant_values="#")[aim[..., 0], aim[..., 1]] == "C"

    def moves(self, gamma: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The next state, the reward and whether the episode ends, each `[S, 4]`."""
        options = dict(self.options)
        cells = np.pad(self.cells, 1, constant_values="#")
        numbers = np.pad(np.cumsum(self.free).reshape(self.free.shape) - 1, 1)
        here = np.argwhere(self.free)[:, None] + 1
        aim = here + MOVES
        blocked = cells[aim[..., 0], aim[..., 1]] == "#"
        row, column = np.moveaxis(np.where(blocked[..., None], here, aim), -1, 0)
        falls, wins, rests = (cells[row, column] == symbol for symbol in "CGg")
        walking = options["step_reward"] + np.where(rests, 0.01 * (1 - gamma), 0)
        rewards = np.select(
            [falls, wins], [options["cliff_reward"], options["goal_reward"]], walking
        )
        reached = np.where(falls | wins, self.start, numbers[row, column]).astype(np.int32)
        return reached, rewards, wins | (falls & (options["cliff"] == "ends"))

    def mdp(self, gamma: float = 0.99) -> MDP:
        if not 0 <= gamma < 1:
            raise InputError(f"gamma = {gamma} cannot be solved exactly; keep it below 1")
        reached, rewards, ends = self.moves(gamma)
        return MDP(reached, np.eye(len(MOVES)) * ~ends[:, :, None], rewards, np.float64(gamma))


def _option(number: int, line: str) -> tuple[str, Any]:
    name, _, value = (part.strip() for part in line.partition("="))
    if name not in OPTIONS:
        fix = suggest(name, OPTIONS, f"the options are {', '.join(OPTIONS)}")
        raise InputError(f"line {number}, column 1: unknown option {name!r}; {fix}")
    place = f"line {number}, column {len(line) - len(value) + 1}"
    if name == "cliff":
        if value not in ("ends", "restarts"):
            raise InputError(f"{place}: cliff is {value!r}; write ends or restarts")
        return name, value
    if not math.isfinite(reward := _number(value)):
        raise InputError(f"{place}: {name} is {value!r}; write a number, such as -1 or 0.5")
    return name, reward


def _rows(lines: list[Line]) -> tuple[str, ...]:
    if not lines:
        raise InputError(f"line 1, column 1: there is no grid; draw one with {' '.join(SYMBOLS)}")
    first, width = lines[0][0], len(lines[0][1].strip())
    if width * len(lines) > MAX_CELLS:
        raise InputError(f"{len(lines)} × {width} cells are over {MAX_CELLS:,}; use a smaller map")
    starts = []
    for number, line in lines:
        indent = len(line) - len(line.lstrip())
        for column, symbol in enumerate(line[indent:], indent + 1):
            place = f"line {number}, column {column}"
            if symbol not in SYMBOLS:
                raise InputError(f"{place}: unknown symbol {symbol!r}; use {' '.join(SYMBOLS)}")
            starts += [place] * (symbol == "S")
        if len(line) - indent != width:
            raise InputError(
                f"line {number}, column {indent + min(len(line) - indent, width) + 1}: the row has "
                f"{len(line) - indent} cells but line {first} has {width}; make all rows as long"
            )
    if not starts:
        raise InputError(
            f"lines {first} to {lines[-1][0]}, columns 1 to {width}: there is no start; add one S"
        )
    if len(starts) > 1:
        raise InputError(f"{starts[1]}: a second start, after {starts[0]}; keep one S")
    return tuple(line.strip() for _, line in lines)


def _alphas(lines: list[Line], rows: tuple[str, ...]) -> tuple[tuple[float, ...], ...]:
    (heading, _), *lines = lines
    if len(lines) != len(rows):
        raise InputError(
            f"line {heading}, column 1: alpha has {len(lines)} rows; give {len(rows)}, as the grid"
        )
    for number, line in lines:
        column = 0
        for word in line.split():
            column = line.index(word, column) + len(word)
            if not 0 <= _number(word) <= 1:
                raise InputError(
                    f"line {number}, column {column - len(word) + 1}: alpha is {word!r}; "
                    "write numbers from 0 to 1, such as 0.3, with spaces between them"
                )
        if len(line.split()) != len(rows[0]):
            raise InputError(
                f"line {number}, column {len(line)}: the row has {len(line.split())} values; "
                f"give {len(rows[0])}, one per cell"
            )
    return tuple(tuple(map(float, line.split())) for _, line in lines)


def _number(word: str) -> float:
    try:
        return float(word)
    except ValueError:
        return math.nan
