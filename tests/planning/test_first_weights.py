"""`init_from`."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import ecjax
from tests.helpers import SMALL, assert_same_sweep, saved, train, train_small

# The first update would come after the run's end.
UNTRAINED = {"steps": 36}


@pytest.fixture
def source():
    return train_small("source", alpha=[0.1, 0.5], steps=400)


def networks(folder, field="params"):
    return np.hstack(
        [w.reshape(len(w), -1) for w in saved(folder, f"learner.agent.{field}").values()]
    )


def test_each_run_starts_from_the_run_with_its_seed_and_settings(source):
    new = {"alpha": [0.5, 0.1], "seeds": 2, "seed_start": 1, "gamma": [0.9, 0.8]}
    train_small("out", init_from=source, **new, **UNTRAINED)
    wanted = networks("source")[[5, 6, 5, 6, 1, 2, 1, 2]]
    np.testing.assert_array_equal(networks("out"), wanted)
    np.testing.assert_array_equal(networks("out", "target_params"), wanted)
    assert not networks("out", "opt_state").any()


@pytest.mark.slow
def test_the_normaliser_comes_along_and_goes_on_counting():
    settings = SMALL | {"env": "gymnax/Pendulum-v1", "agent": "sac", "criterion": "surrogate"}
    settings |= {"seeds": 2, "learning_starts": 200, "steps": 400}
    first = train("source", **settings)
    train("out", **settings | {"steps": 100}, init_from="source")
    for field in ("actor.", "critic.", "log_temperature"):
        np.testing.assert_array_equal(networks("out", field), networks("source", field))
    assert saved("out", "learner.moments")["learner.moments.seen"].tolist() == [500, 500]
    with pytest.raises(ecjax.InputError, match="was trained with normalize_obs"):
        train("other", **settings, init_from=first, normalize_obs=False)


def test_a_resumed_sweep_is_not_started_again_and_needs_no_source(source):
    train_small("whole", init_from="source", alpha=0.5)
    train_small("halves", init_from="source", alpha=0.5, steps=400)
    shutil.rmtree("source")
    ecjax.resume("halves", steps=1200, progress=False)
    assert_same_sweep("whole", "halves")
    assert len(ecjax.evaluate("halves")) == 8


def test_results_are_not_passed_off_as_those_of_a_source_that_has_changed(source):
    train_small("out", init_from="source", alpha=0.5, **UNTRAINED)
    ecjax.resume("source", steps=800, progress=False)
    with pytest.raises(ecjax.InputError, match="source has changed"):
        train_small("out", init_from="source", alpha=0.5, **UNTRAINED)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seeds": 5}, "has no seed 4; take seeds from 0 to 3"),
        ({"alpha": 0.3}, "has runs with alpha = 0.1, 0.5, and init_from cannot tell"),
        ({"hidden": [8]}, r"has shape \(16, 2\) in source and \(8, 2\) here"),
        ({"normalize_obs": True}, "was trained without normalize_obs"),
        ({"init_from": "nowhere"}, "nowhere"),
    ],
)
def test_a_source_that_does_not_fit_is_refused(source, changes, message):
    with pytest.raises(ecjax.InputError, match=message):
        train_small("out", **{"init_from": "source"} | changes)
    assert not Path("out").exists()
