import numpy as np
import pandas as pd
import pytest
from scipy import stats

from ecjax.analysis.statistics import mean_and_interval
from tests.helpers import train_small


def test_intervals_cover_the_mean_at_five_seeds():
    values = pd.Series(np.random.default_rng(0).normal(size=5 * 20_000))
    found = mean_and_interval(values.groupby(values.index // 5))
    assert np.mean(found["mean"].abs() < found["half_width"]) == pytest.approx(0.95, abs=0.005)


def test_the_table_holds_final_scores_with_paired_student_intervals():
    results = train_small("out", criterion=["baseline", "surrogate"], alpha=[0.1, 0.5])
    final = results.metrics.query("step == 1200")
    summary = results.summary().set_index(["alpha", "criterion"])
    for alpha, rows in final.groupby("alpha"):
        scores = rows.pivot(index="seed", columns="criterion", values="train_return")
        got = summary.loc[alpha, "surrogate"]
        alone = stats.ttest_1samp(scores["surrogate"], 0).confidence_interval()
        paired = stats.ttest_rel(scores["surrogate"], scores["baseline"]).confidence_interval()
        for name, wanted in [("train_return", alone), ("train_gain", paired)]:
            np.testing.assert_allclose(got[name] + np.array([-1, 1]) * got[f"{name}_ci"], wanted)


def test_one_seed_gets_no_interval_and_no_update_gets_a_note():
    results = train_small("out", seeds=1, alpha=[0.1, 0.2], steps=20)
    assert results.summary()["test_return_ci"].isna().all()
    table, _, notes = str(results).partition("\n\n")
    assert "±" not in table
    assert "made no update" in notes
