"""Rows of metrics as the host holds them. They are saved by name, so a column can be added."""

import numpy as np

MEASURES = ("train_return", "test_return", "gap_mixture", "gap_greedy", "loss", "mean_q")
COUNTS = ("episodes", "updates", "invalid_steps", "failed_step")
COLUMNS = ("run", "step", *MEASURES, *COUNTS, "seconds")
ROW = np.dtype([(name, np.float64) for name in COLUMNS])
"""NaN stands for "not measured". Counts stay exact, being far below 2⁵³."""


def by_name(saved: np.ndarray) -> np.ndarray:
    """Saved rows with today's columns. One that they lack was not measured."""
    rows = np.full(len(saved), np.nan, ROW)
    for name in set(saved.dtype.names or ()).intersection(ROW.names or ()):
        rows[name] = saved[name]
    return rows
