"""Statistics over seeds and tasks. The aggregates follow Agarwal et al. (2021)."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from pandas.api.typing import SeriesGroupBy
from scipy import special

LEVEL = 0.95
RESAMPLES = 2000

Statistic = Callable[..., np.ndarray]
"""Takes one array of runs per task, and the `axis` along which the runs lie."""


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def mean_and_interval(samples: SeriesGroupBy) -> pd.DataFrame:
    """Each group's `mean`, `count`, and the `half_width` of its Student-t interval.

    Missing values are not counted. A single value has no interval.
    """
    table = samples.agg(["mean", "sem", "count"])
    quantile = special.stdtrit(table["count"] - 1, (1 + LEVEL) / 2)
    return table.assign(half_width=quantile * table["sem"])


def wins(gains: pd.Series) -> pd.Series:
    """1 for a gain over the baseline, 0 for a loss and ½ for a tie."""
    return (np.sign(gains) + 1) / 2


def interquartile_mean(*tasks: np.ndarray, axis: int = -1) -> np.ndarray:
    """The mean of the middle half of all runs."""
    # It takes a third of a second to import, which most sweeps' tables would wait for.
    from scipy import stats

    return stats.trim_mean(np.concatenate(tasks, axis=axis), 0.25, axis=axis)


def mean_of_tasks(*tasks: np.ndarray, axis: int = -1) -> np.ndarray:
    return np.mean([np.mean(runs, axis=axis) for runs in tasks], axis=0)


def median_of_tasks(*tasks: np.ndarray, axis: int = -1) -> np.ndarray:
    return np.median([np.mean(runs, axis=axis) for runs in tasks], axis=0)


def stratified_bootstrap(tasks: Sequence[np.ndarray], statistic: Statistic) -> Estimate:
    """A percentile interval, resampling each task's runs. It is NaN if a task has only one."""
    from scipy import stats

    value = float(statistic(*tasks))
    if min(map(len, tasks)) < 2:
        return Estimate(value, np.nan, np.nan)
    found = stats.bootstrap(
        tasks,
        statistic,
        n_resamples=RESAMPLES,
        batch=RESAMPLES // 4,
        confidence_level=LEVEL,
        method="percentile",
        rng=np.random.default_rng(0),
    )
    return Estimate(value, *map(float, found.confidence_interval))
