"""Intervals over seeds."""

import pandas as pd
from pandas.api.typing import SeriesGroupBy
from scipy import special

LEVEL = 0.95


def mean_and_interval(samples: SeriesGroupBy) -> pd.DataFrame:
    """Each group's `mean`, `count`, and the `half_width` of its Student-t interval.

    Missing values are not counted. A single value has no interval.
    """
    table = samples.agg(["mean", "sem", "count"])
    quantile = special.stdtrit(table["count"] - 1, (1 + LEVEL) / 2)
    return table.assign(half_width=quantile * table["sem"])
