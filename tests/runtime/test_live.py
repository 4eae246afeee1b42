from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ecjax
from tests.helpers import assert_same_sweep, newest_checkpoint, train_small


def test_the_callback_gets_each_row_once_across_a_resume():
    rows = []
    train_small("out", steps=400, callback=rows.append)
    results = ecjax.resume("out", steps=800, progress=False, callback=rows.append)
    assert "test_return" not in rows[0]
    got = pd.DataFrame(rows).sort_values(["run", "step"], ignore_index=True)
    pd.testing.assert_frame_equal(got, results.metrics[got.columns], check_dtype=False)


def test_a_callback_that_raises_loses_nothing():
    with pytest.raises(ZeroDivisionError):
        train_small("out", callback=lambda row: 1 / 0)
    assert newest_checkpoint("out") == 1
    train_small("out")
    train_small("unbroken")
    assert_same_sweep("out", "unbroken")


def test_tensorboard_shows_one_whole_series_per_run():
    train_small("out", steps=400, tensorboard=True)
    results = ecjax.resume("out", steps=800, progress=False, tensorboard=True)
    series = sorted(Path("out/tensorboard").iterdir())
    assert series[3].name.endswith("criterion=expected,alpha=0.1,seed=3")
    for path, (_, rows) in zip(series, results.metrics.groupby("run"), strict=True):
        events = EventAccumulator(str(path)).Reload()
        for name in ("train_return", "test_return"):
            shown = [(event.step, event.value) for event in events.Scalars(name)]
            np.testing.assert_allclose(shown, rows[["step", name]].dropna(), rtol=1e-6)
