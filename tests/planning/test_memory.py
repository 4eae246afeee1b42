"""Sweeps that turn out not to fit."""

import shutil
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import ecjax
from ecjax import InputError
from ecjax.planning import hardware
from ecjax.runtime.block import Block
from ecjax.store.folder import Folder
from tests.helpers import SMALL, assert_same_sweep, first_block, interrupt, train, weights

FOUR = SMALL | {"block_size": 4, "steps": 440, "log_every": 40, "test_episodes": 0}


def run_out(monkeypatch, when):
    """Fail as XLA does, after the state has been given away."""
    queue = Block._queue

    def failing(block, chunks):
        queue(block, chunks)
        if when(block):
            jax.tree.map(lambda array: array.delete(), block.state)
            raise jax.errors.JaxRuntimeError(
                "RESOURCE_EXHAUSTED: Out of memory allocating 9 bytes."
            )

    monkeypatch.setattr(Block, "_queue", failing)


def block_sizes(folder):
    return [part["block_size"] for part in Folder(folder).read_manifest().parts if part["runs"]]


def assert_same_but_for_rounding(first, second):
    rows = (ecjax.Results(folder).metrics.drop(columns="seconds") for folder in (first, second))
    pd.testing.assert_frame_equal(*rows, rtol=1e-3)
    np.testing.assert_allclose(weights(first), weights(second), atol=1e-5)


def gigabytes_for(runs):
    need = first_block(**FOUR).group.need(runs, False, hardware.detect())
    return 1.1 * (need.held + need.working) / 1e9 / hardware.USABLE_HOST_SHARE


def test_the_layout_follows_the_compilers_figure():
    settings = FOUR | {"block_size": None, "batch_size": 20_000, "steps": 48}
    need = first_block(**settings).group.need(2, False, hardware.detect())
    assert need.working > 10 * need.held
    train("out", **settings, memory_gb=need.working / 1e9)
    assert set(block_sizes("out")) == {1}


def test_running_out_before_the_first_checkpoint_lays_the_sweep_out_again(monkeypatch, capsys):
    train("roomy", **FOUR)
    run_out(monkeypatch, lambda block: block.part.block_size > 2)
    train("out", **FOUR)
    assert "ran out of memory" in capsys.readouterr().err
    assert block_sizes("out") == [2, 2]
    assert_same_but_for_rounding("out", "roomy")


def test_running_out_later_goes_on_from_the_checkpoint_in_smaller_blocks(monkeypatch):
    # The second block is padded.
    settings = FOUR | {"seeds": 7}
    train("roomy", **settings)
    before = train("out", **settings | {"steps": 200}).metrics
    run_out(monkeypatch, lambda block: block.part.block_size > 2 and block.cycle > 70)
    results = ecjax.resume("out", steps=440, progress=False)
    assert block_sizes("out") == [2] * 4
    # The clock's readings show that these rows were not trained again.
    pd.testing.assert_frame_equal(
        results.metrics.query("step <= 200").reset_index(drop=True), before
    )
    assert_same_but_for_rounding("out", "roomy")
    obs = np.random.default_rng(0).normal(size=(50, 4))
    np.testing.assert_array_equal(results.policy(6)(obs), ecjax.load_policy("roomy", 6)(obs))
    assert len(ecjax.evaluate("out", alpha=0, episodes=1)) == 7


def test_a_sweep_resumes_on_a_smaller_device_even_after_a_crash_while_splitting(monkeypatch):
    train("roomy", **FOUR)
    interrupt(monkeypatch, lambda block: block.progress > 0.4, lambda: train("out", **FOUR))
    small = {"memory_gb": gigabytes_for(2), "progress": False}
    write = Folder.write_manifest

    def crash_at_the_new_layout(folder, manifest):
        if len(manifest.parts) > 1:
            raise SystemExit
        write(folder, manifest)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Folder, "write_manifest", crash_at_the_new_layout)
        ecjax.resume("out", **small)
    shutil.copytree("out", "as-before")
    ecjax.resume("as-before", progress=False)
    np.testing.assert_array_equal(weights("as-before"), weights("roomy"))

    ecjax.resume("out", **small)
    assert sorted(path.name for path in Path("out/checkpoints").iterdir()) == [
        "part-0001",
        "part-0002",
    ]
    assert_same_but_for_rounding("out", "roomy")


def test_a_single_run_that_runs_out_is_an_error_and_the_folder_goes_on_elsewhere(monkeypatch):
    train("roomy", **FOUR)
    with monkeypatch.context() as patch, pytest.raises(InputError, match="a single run needs"):
        run_out(patch, lambda block: True)
        train("out", **FOUR)
    train("out", **FOUR)
    assert_same_sweep("out", "roomy")
