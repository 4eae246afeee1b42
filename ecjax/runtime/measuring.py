"""Rows of metrics, from what a block has counted and what its tests have found."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ecjax.config.settings import Schedule
from ecjax.store.rows import joined, measures, row_type, tracked_columns
from ecjax.training import counters

NOISY_EPISODES = 100

Columns = Mapping[str, Any]


def noisy_tests(schedule: Schedule, time_limit: int, episodes_per_test: int) -> int:
    """How many tests the final policy gets at its training noise."""
    affordable = max(schedule.steps // (4 * time_limit), 3 * episodes_per_test)
    return -(-(schedule.noisy_episodes or min(NOISY_EPISODES, affordable)) // episodes_per_test)


def counted(counts: counters.Counts, track: Sequence[str]) -> np.ndarray:
    """A row for each run. Its counts are those since the row before."""
    totals = counts.totals
    row = np.full(len(counts.filled), np.nan, row_type(*totals.metrics, *tracked_columns(track)))
    is_filled = np.arange(counts.recent_sums.shape[1]) < counts.filled[:, None]
    sums = counts.recent_sums.sum(axis=1, dtype=float, where=is_filled[..., None])
    with np.errstate(invalid="ignore"):
        for name, total in counters.per_episode(track, sums).items():
            row[f"train_{name}"] = total / counts.filled
        for name, total in totals.metrics.items():
            row[name] = total / totals.updates
    events = np.add(totals.sums, totals.lost, dtype=float).T[-len(_events(track)) :]
    for name, total in zip(_events(track), events, strict=True):
        row[name] = total
    for name in ("episodes", "updates", "invalid_steps"):
        row[name] = getattr(totals, name)
    return row


def carried_on(row: np.ndarray, previous: np.ndarray | None, track: Sequence[str]) -> np.ndarray:
    """With counts from the start. One that an older release did not keep stays unknown."""
    if previous is not None:
        previous = joined([previous, row[:0]])
        for name in ("episodes", "updates", "invalid_steps", *_events(track)):
            row[name] += previous[name]
        row["failed_step"] = np.fmin(row["failed_step"], previous["failed_step"])
    return row


def with_tests(row: np.ndarray, tests: Columns) -> np.ndarray:
    """With what the tests found, if any, and with no measurement of a run that has failed."""
    row = joined([row, np.empty(0, row_type(*tests))])
    for name, values in tests.items():
        row[name] = values[: len(row)]
    for name in {"test_return", "noisy_return"}.intersection(tests):
        failed = np.where(np.isfinite(row[name]), np.nan, row["step"])
        row["failed_step"] = np.fmin(row["failed_step"], failed)
    for name in measures(row.dtype.names or ()):
        row[name][~np.isnan(row["failed_step"])] = np.nan
    return row


def is_tested(rows: np.ndarray) -> bool:
    """Whether each of these rows has the tests of a last one, or its run has failed."""
    # Releases that did not measure lengths had no test at the training noise either.
    lacks_noisy = np.isnan(rows["noisy_return"]) & ~np.isnan(rows["test_length"])
    return not np.any((np.isnan(rows["test_return"]) | lacks_noisy) & np.isnan(rows["failed_step"]))


def _events(track: Sequence[str]) -> list[str]:
    return ["terminations", *(f"total_{key}" for key in track)]
