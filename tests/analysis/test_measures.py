"""Tables and curves of what is measured beside the returns."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import ecjax
from ecjax import InputError, cli
from ecjax.analysis import figures, formats, study, summary, tables
from tests.analysis.made_up import sweep
from tests.helpers import contents, refusal

CRASHES = {"baseline": [9, 14, 30], "expected": [2, 9, 11], "surrogate": [9, 15, 36]}


def crashes(settings, seed, step):
    return CRASHES[settings["criterion"]][seed % 3] * step / 400


def tracking(key):
    return {
        f"total_{key}": crashes,
        f"train_{key}": lambda *_: 0.5,
        f"test_{key}": lambda _, seed, step: np.where(step % 200, np.nan, seed + step),
        "noisy_return": lambda *run: np.where(run[2] == 400, -7 * crashes(*run), np.nan),
        "noisy_episodes": lambda _, seed, step: np.where(step == 400, 128, np.nan),
    }


def words(text):
    return " ".join(text.split())


def test_the_main_table_has_the_noisy_return_and_totals_with_paired_intervals():
    results = ecjax.Results(sweep("out", seeds=3, measured=tracking("crash")).name)
    row = results.summary().set_index("criterion").loc["expected"]
    paired = np.array(
        stats.ttest_rel(CRASHES["expected"], CRASHES["baseline"]).confidence_interval()
    )
    for name, wanted in [("total_crash_diff", paired), ("noisy_gain", -7 * paired[::-1])]:
        np.testing.assert_allclose(row[name] + np.array([-1, 1]) * row[f"{name}_ci"], wanted)
    assert (row["total_crash"], row["noisy_return"]) == pytest.approx((22 / 3, -154 / 3))

    assert max(map(len, str(results).splitlines())) <= 100
    page = formats.markdown(tables.paper_layout(study.load([results._files])))
    for text in (words(str(results)), page):
        for wanted in ("-51 ± 82", "72 ± 132", "128 episodes of the final policy"):
            assert wanted in text
    for wanted in ("-10 ± 19", "total_crash: the sum of crash over all training steps"):
        assert wanted in words(str(results))


def test_one_command_shows_a_measure_whose_name_stays_text(capsys):
    key = "a/<b>$\\x_{&|"
    sweep("out", seeds=3, measured=tracking(key))
    assert cli.run(["report", "out", "--measure", f"test_{key}"]) == 0
    out = words(capsys.readouterr().out)
    assert "401.0 ± 2.5" in out
    assert "per episode, over 10 episodes at α = 0" in out
    assert "better" not in out
    table = pd.read_csv("out/report/table.csv")
    assert table[f"test_{key}"].tolist() == [401] * 3
    assert table[f"total_{key}_diff"][2] == pytest.approx(7 / 3)
    assert Path("out/report/measures.png").read_bytes().startswith(b"\x89PNG")
    assert "<b>" not in Path("out/report.html").read_text(encoding="utf-8")
    latex = Path("out/report/table.tex").read_text(encoding="utf-8")
    assert latex.isascii()
    assert r"{c}{total\_a/\textless{}b\textgreater{}\$\textbackslash{}x\_\{\&\textbar{}}" in latex


def test_a_curve_is_the_mean_of_the_runs_that_have_not_failed():
    found = study.load([sweep("out", seeds=3, failed=[2], measured=tracking("crash"))])
    baseline = figures.curves(found, ["total_crash"]).axes[0].lines[0]
    np.testing.assert_allclose(baseline.get_ydata(), [53 / 12, 23 / 4, 69 / 8, 23 / 2])
    table = summary.summarize(found)
    assert table["total_crash_n"].tolist() == [2, 3, 3]
    assert table["total_crash_diff"][1] == -6


def test_an_unknown_measure_is_refused_with_the_known_ones(capsys):
    sweep("out", seeds=1, measured=tracking("crash"))
    before = contents("out")
    message = refusal(capsys, ["report", "out", "--measure", "total_crush"])
    assert "train_crash" in message
    assert "did you mean total_crash?" in message
    assert contents("out") == before
    with pytest.raises(InputError, match="no run has the measure 'seed'"):
        ecjax.Results("out").summary("seed")


def test_folders_that_lack_a_measure_are_pooled_and_counted():
    old, new = (
        sweep("old", seeds=2, seed_start=3),
        sweep("new", seeds=3, measured=tracking("crash")),
    )
    found = study.load([old, new])
    row = summary.summarize(found).iloc[0]
    assert (row["seeds"], row["total_crash_n"], row["noisy_return_n"]) == (5, 3, 3)
    assert row["total_crash"] == pytest.approx(53 / 3)
    assert "6 run(s) have no total_crash" in summary.render(found)
    assert "noisy" not in summary.render(study.load([old]))


def test_an_unfinished_sweep_shows_its_latest_test_and_no_earlier_noisy_return():
    measured = tracking("crash") | {"noisy_return": lambda *run: np.where(run[2] == 200, 1, np.nan)}
    folder = sweep("out", seeds=1, reached=lambda run: 300, measured=measured)
    row = summary.summarize(study.load([folder]), ["test_crash"]).iloc[0]
    assert (row["test_crash"], row["noisy_return_n"]) == (200, 0)


def test_a_measure_never_takes_the_column_of_another():
    measured = tracking("gain") | {"x": lambda *_: 4, "loss": lambda *_: 3}
    results = ecjax.Results(
        sweep("out", seeds=2, loss=["huber", "squared"], measured=measured).name
    )
    table = results.summary(["train_gain", "loss", "x"])
    assert table["train_gain"][1] == 5
    assert table.loc[1, ["train_gain_measured", "loss_measured", "x"]].tolist() == [0.5, 3, 4]
    assert set(table["loss"]) == {"huber", "squared"}
