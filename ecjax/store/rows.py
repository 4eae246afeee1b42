"""Rows of metrics as the host holds them. They are saved by name, so a column can be added."""

import functools
from collections.abc import Iterable

import numpy as np

PLAYED = ("train", "test", "noisy")
"""The episodes that means are taken over. The last are tests at the training noise."""
MEASURES = (
    *(f"{episodes}_{summed}" for summed in ("return", "length") for episodes in PLAYED),
    *("gap_mixture", "gap_greedy", "loss", "mean_q"),
)
COUNTS = ("episodes", "terminations", "noisy_episodes", "updates", "invalid_steps", "failed_step")
COLUMNS = ("run", "step", *MEASURES, *COUNTS, "seconds")


@functools.cache
def row_type(*metrics: str) -> np.dtype:
    """The usual columns and any others. NaN is "not measured", and counts stay exact."""
    names = "run", "step", *measures(metrics), *COUNTS, "seconds"
    return np.dtype([(name, np.float64) for name in names])


def tracked_columns(track: Iterable[str]) -> list[str]:
    return [f"{kind}_{key}" for key in track for kind in (*PLAYED, "total")]


def measures(columns: Iterable[str]) -> tuple[str, ...]:
    return (*MEASURES, *sorted(set(columns).difference(COLUMNS)))


def joined(pieces: Iterable[np.ndarray] = ()) -> np.ndarray:
    """One array with all their columns. Where a piece lacks one, it was not measured."""
    pieces = list(pieces)
    whole = row_type(
        *sorted({name for kind in {p.dtype for p in pieces} for name in kind.names or ()})
    )

    def widened(piece: np.ndarray) -> np.ndarray:
        rows = np.full(len(piece), np.nan, whole)
        for name in piece.dtype.names or ():
            rows[name] = piece[name]
        return rows

    return np.concatenate(
        [np.empty(0, whole), *(p if p.dtype == whole else widened(p) for p in pieces)]
    )
