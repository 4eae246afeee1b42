import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ecjax import InputError
from ecjax.analysis import captions, study, summary, tables
from ecjax.store import migrations
from tests.analysis.made_up import sweep


def table_and_text(*folders):
    found = study.load(folders)
    return summary.summarize(found), " ".join(summary.render(found).split())


def test_shards_and_added_seeds_merge_and_a_duplicate_counts_once():
    whole, _ = table_and_text(sweep("whole", seeds=6))
    shards = [sweep(f"shard{i}", seeds=4, shard=f"{i}/2") for i in range(2)]
    more = sweep("more", seeds=3, seed_start=3, block_size=1, dueling=False)
    merged, text = table_and_text(*shards, more)
    pd.testing.assert_frame_equal(merged, whole)
    assert "3 duplicate run(s) count once" in text
    assert "missing" not in text
    assert "differ in their scores" not in text


def test_copies_that_differ_are_reported_and_the_first_counts():
    table, text = table_and_text(sweep("a", lambda *_: 1), sweep("b", lambda *_: 2))
    assert (table["train_return"] == 1).all()
    assert "15 of them differ" in text


def test_a_missing_shard_is_named():
    _, text = table_and_text(sweep("shard", seeds=4, shard="0/2"))
    assert "6 run(s) are missing" in text
    assert "expected, α = 0.1 (seed 2 to 3)" in text
    assert "surrogate, α = 0.1 (seed 0 to 3)" in text


@pytest.mark.parametrize(
    "change", [{"steps": 600}, {"gamma": 0.5}, {"n_step": 3}, {"agent": "pqn"}], ids=str
)
def test_other_settings_or_lengths_are_neither_pooled_nor_paired(change):
    first = sweep("first", seeds=2, criterion=["baseline", "expected"])
    table, text = table_and_text(first, sweep("other", seeds=3, criterion="expected", **change))
    assert table["seeds"].tolist() == [2, 2, 3]
    assert "Means over 2 or 3 of seeds 0 to 2" in text
    assert table["train_gain_n"].tolist() == [0, 2, 0]
    assert table.iloc[-1][list(change)].to_dict() == change


def test_a_changed_map_is_not_pooled():
    folders = []
    for number, text in enumerate(["S.\nCG", "S.\n.G"]):
        Path("map.txt").write_text(text)
        folders.append(sweep(f"out{number}", env="grid/map.txt", seed_start=5 * number))
    assert table_and_text(*folders)[0]["seeds"].tolist() == [5] * 6


def test_a_running_sweep_is_scored_at_one_step():
    table, text = table_and_text(
        sweep("out", seeds=2, reached=[400, 400, 300, 400, 300, 0].__getitem__)
    )
    np.testing.assert_array_equal(table["train_return"], [300.5, 305.5, 300])
    np.testing.assert_array_equal(table["test_return"], [401, 411, 400])
    assert "after 300 steps" in text
    assert "not finished" in text
    assert "surrogate, α = 0.1 (seed 1)" in text


def test_seeds_still_running_do_not_hold_back_finished_ones():
    later = sweep("later", seeds=1, seed_start=5, reached=lambda run: 100)
    table, text = table_and_text(sweep("done"), later)
    assert table[["seeds", "step"]].to_numpy().tolist() == [[5, 400]] * 3
    assert "3 run(s) are not finished, and left out" in text


def test_scores_are_final_not_best_and_a_failed_run_has_none():
    table, text = table_and_text(
        sweep("out", lambda _, seed, step: seed - step, seeds=2, failed=[1])
    )
    assert table["train_return"].tolist() == [-400, -399.5, -399.5]
    assert table["test_return_n"].tolist() == [1, 2, 2]
    assert table["train_gain_n"].tolist() == [0, 1, 1]
    assert "1 at step 150" in text


def test_a_sweep_without_rows_is_refused():
    with pytest.raises(InputError, match="no results yet"):
        study.load([sweep("out", reached=lambda run: 0)])


@pytest.mark.parametrize(
    ("settings", "marked"),
    [
        ({}, False),
        ({"n_step": 3}, False),
        ({"n_step": 3, "cut_returns": False}, True),
        ({"agent": "pqn"}, False),
        ({"agent": "pqn", "cut_returns": False}, True),
        ({"env": "gymnax/Pendulum-v1", "agent": "td3"}, True),
        ({"env": "gymnax/Pendulum-v1", "agent": "td3", "smoothing": 0.0}, False),
        ({"env": "gymnax/Pendulum-v1", "n_step": 2}, True),
    ],
)
def test_partly_conscious_baselines_are_marked_also_in_format_1(settings, marked):
    folder = sweep("out", **settings)
    names = [captions.criterion(variant) for variant in study.load([folder]).design.variants]
    assert names == ["baseline" + "†" * marked, "expected", "surrogate"]
    content = json.loads(Path("out/sweep.json").read_text())
    migrated = migrations.migrated(content | {"format": 1, "sittings": []})
    assert migrated["noisy_targets"] == content["noisy_targets"]


OWN_RATE = [{"when": {"criterion": "baseline"}, "learning_rate": 0.5}]


def by_rate(settings, seed, step):
    return 1000 * settings["learning_rate"] + seed


def test_a_setting_that_a_case_gives_is_shown_everywhere():
    folder = sweep("out", by_rate, case=OWN_RATE)
    table, text = table_and_text(folder)
    assert table["learning_rate"].tolist() == [0.5, 0.001, 0.001]
    assert table["learning_rate"].dtype == table["alpha"].dtype == float
    assert table["train_gain"].tolist()[1:] == [-499, -499]
    assert "Where no baseline has the same learning_rate" in text
    assert set(pd.read_csv("out/metrics.csv")["learning_rate"]) == {0.5, 0.001}

    by_task = [{"when": {"env": "grid/cliff"}, "gamma": 0.5}]
    tasks = sweep("tasks", env=["grid/cliff", "grid/t-cliff"], case=by_task)
    assert table_and_text(tasks)[0]["gamma"].tolist() == [0.5] * 3 + [0.99] * 3
    assert len(tables.across_tasks(study.load([tasks])).rows) == 6

    table, text = table_and_text(
        sweep("kinds", env=["grid/cliff", "gymnax/Pendulum-v1"], case=by_task)
    )
    assert "gamma = 0.5 for grid/cliff, ddqn; gamma = 0.99 for gymnax/Pendulum-v1" in text
    assert table["alpha"].dtype == table["sigma"].dtype == float


def test_beside_a_grid_of_rates_each_gain_is_over_the_baseline_of_its_own_rate():
    grid = sweep("grid", by_rate, learning_rate=[0.001, 0.01, 0.5], seed_start=8)
    table, text = table_and_text(sweep("case", by_rate, case=OWN_RATE, seeds=8), grid)
    gains = table[table["criterion"] != "baseline"]
    assert gains["train_gain"].tolist() == [0] * 6
    assert gains["train_gain_n"].tolist() == [5] * 6
    assert sorted(gains["seeds"]) == [5] * 4 + [13] * 2
    assert text.count("(n=5)") == 2


def test_a_missing_gain_is_explained():
    other = sweep("other", criterion="expected", gamma=0.5)
    assert "so they have no gain" in table_and_text(sweep("first"), other)[1]


@pytest.mark.parametrize(
    ("column", "difference"),
    [
        ("overlap", {"overlap": True}),
        ("ecjax", {"launch_record": {"source": "edited"}}),
        ("code", {"recorded": {"changes": [{"name": "grid/t-cliff", "how": "", "step": 9}]}}),
    ],
)
def test_runs_of_another_origin_get_rows_of_their_own(column, difference):
    table, text = table_and_text(sweep("first"), sweep("other", **difference))
    assert table[column].nunique(dropna=False) == 2
    assert table["seeds"].tolist() == [5] * 6
    assert table["train_gain_n"].tolist() == [0, 5, 5] * 2
    assert "duplicate" not in text


def test_seeds_added_after_an_upgrade_are_pooled_and_the_table_says_so():
    later = sweep(
        "later", seed_start=5, launch_record={"source": "new", "versions": {"ecjax": "99.0"}}
    )
    table, text = table_and_text(sweep("first"), later)
    assert table["seeds"].tolist() == [10] * 3
    assert "99.0 (source new)" in text


def by_length(settings, seed, step):
    return settings.get("env_params.length", 0) * (1 + (settings["criterion"] == "expected")) + seed


def test_runs_are_pooled_and_paired_only_within_a_value_of_a_parameter():
    common = {"env": "gymnax/CartPole-v1", "criterion": ["baseline", "expected"], "seeds": 2}
    swept = sweep("swept", by_length, env_params={"length": [4, 10]}, **common)
    more = sweep("more", by_length, env_params={"length": 4}, seed_start=2, **common)
    table, text = table_and_text(swept, more, sweep("unset", by_length, **common))
    assert table["env_params.length"].fillna(0).tolist() == [4, 4, 10, 10, 0, 0]
    assert table["seeds"].tolist() == [4, 4, 2, 2, 2, 2]
    assert table["train_gain"].tolist()[1::2] == [4, 10, 0]
    assert "duplicate" not in text
    assert "was given env_params.length = 4." in table_and_text(more)[1]


def test_what_is_only_measured_parts_no_runs():
    common = {"env": "gymnax/CartPole-v1", "seeds": 2}
    other = sweep("other", seed_start=2, track=["discount"], noisy_episodes=7, **common)
    table, _ = table_and_text(sweep("first", **common), other)
    assert table["seeds"].tolist() == [4] * 3
    assert "track" not in table
