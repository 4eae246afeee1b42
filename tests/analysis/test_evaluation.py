"""The tables and files of `ecjax eval`, from chosen returns."""

import io
import itertools
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

from ecjax.analysis import evaluation_files, figures
from ecjax.analysis.evaluation import Evaluation
from tests.analysis.made_up import sweep


def test_gains_are_paired_by_seed_within_a_trained_value_a_tested_value_and_a_level(monkeypatch):
    settings = {"env": "gymnax/CartPole-v1", "criterion": ["baseline", "expected"], "seeds": 3}
    manifest = sweep("out", env_params={"length": [1, 2]}, **settings).read_manifest()
    cells = list(itertools.product(range(12), range(2), [0.0, 0.5]))
    rows = pd.DataFrame(cells, columns=["run", "condition", "test_noise"])
    rows = rows.assign(time_limit=500, step=400, episodes=7)
    rows["test_return"] = np.random.default_rng(0).normal(size=len(rows))
    rows["test_length"] = 5.0
    found = Evaluation(manifest, rows, [{"env_params.length": 2}, {"env_params.length": 9}], [])
    drawn = []
    monkeypatch.setattr(figures, "save", lambda figure, kind: drawn.append(figure) or b"")
    table = pd.read_csv(io.BytesIO(found.files()["table.csv"]))

    keys = ["env_params.length", "tested_env_params.length", "test_noise"]
    table = table[table["criterion"] == "expected"].set_index(keys)
    assert len(table) == 8
    for key, own in found.returns().groupby(keys):
        baseline, expected = (runs for _, runs in own.groupby("criterion"))
        pair = expected["test_return"].to_numpy(), baseline["test_return"].to_numpy()
        np.testing.assert_allclose(expected["gain"], pair[0] - pair[1])
        gain, spread = table.loc[key, ["test_gain", "test_gain_ci"]]
        wanted = stats.ttest_rel(*pair).confidence_interval()
        np.testing.assert_allclose([gain - spread, gain + spread], wanted, atol=1e-7)
    line = drawn[0].axes[0].lines[0]
    wanted = rows.query("run < 3 and test_noise == 0").groupby("condition")["test_return"].mean()
    np.testing.assert_allclose(line.get_data(), [[2, 9], wanted])
    assert max(map(len, found.text().splitlines())) <= 100


def test_no_evaluation_replaces_another():
    folder = sweep("out", seeds=1)
    folder.outputs("test").write({"eval/returns.csv": b"of an older ecjax"})
    tests = [(True, b"a"), (True, b"b"), (False, b"other task"), (True, b"a"), (False, b"more")]
    places = [evaluation_files.write(folder, own, {"returns.csv": rows}) for own, rows in tests]
    assert places == ["eval/001", "eval/002", "eval/003", "eval/001", "eval/004"]
    for place, (_, rows) in zip(places, tests, strict=True):
        assert Path("out", place, "returns.csv").read_bytes() == rows
    assert Path("out/eval/returns.csv").read_bytes() == b"a"
    assert [f.read_bytes() for f in Path("out/replaced/eval").iterdir()] == [b"of an older ecjax"]
