"""A save writes only the slots that changed, and the pieces add up to the whole replay."""

from pathlib import Path
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest

import ecjax
from ecjax.replay import ReplayState
from ecjax.runtime import driver
from ecjax.store import saved_replay
from ecjax.store.pieces import Entry
from tests.helpers import newest_checkpoint, train_small

LENGTH = 32


@pytest.mark.parametrize("rings", [(3,), (2, 3)], ids=["per run", "per environment"])
@pytest.mark.parametrize("slowest", [0, 1], ids=["one stands still", "all move"])
def test_rings_that_drift_apart_are_restored_exactly(monkeypatch, rings, slowest):
    monkeypatch.setattr(saved_replay, "PIECE_BYTES", 16 * 4 * np.prod(rings))
    rng = np.random.default_rng(0)
    shapes, spec = SimpleNamespace(rollout=1), SimpleNamespace(family="atari")
    static = SimpleNamespace(settings=shapes, spec=spec)
    column, written = np.zeros((rings[0], LENGTH, *rings[1:], 1), np.int32), np.zeros(rings, int)
    cycle, head, stored = 0, None, {}
    for save in range(40):
        cycles = rng.choice([1, 2, 4, 20], p=[0.3, 0.3, 0.3, 0.1])
        cycle += cycles
        for run, *env in np.ndindex(rings):
            speed = slowest if run == 0 else rng.integers(1, 3)
            for _ in range(cycles * speed):
                column[run, written[run, *env] % LENGTH, *env] = rng.integers(1, 10**9)
                written[run, *env] += 1
        replay = ReplayState((jnp.array(column),), written % LENGTH, np.minimum(written, LENGTH))
        kept, new = saved_replay.changes(replay, static, cycle, 0, head, list(stored))
        new = {
            Entry(f"{save} {n}", 0, 0, p.slots.shape[1], p.advance): p for n, p in enumerate(new)
        }
        stored, head = (
            {entry: stored[entry] for entry in kept} | new,
            saved_replay.Head(cycle, written % LENGTH),
        )
        if kept:
            assert sum(entry.length for entry in new) <= 2 * cycles
        assert sum(entry.length for entry in stored) <= 3 * LENGTH
        restored = replay._replace(columns=(jnp.zeros_like(column),))
        for piece in stored.values():
            restored = saved_replay.put(restored, piece)
        np.testing.assert_array_equal(restored.columns[0], column)


def test_a_save_writes_in_proportion_to_the_new_steps():
    def sizes():
        return {file: file.stat().st_size for file in Path("out").rglob("replay*/*.zst")}

    train_small("out")
    before = sizes()
    ecjax.resume("out", steps=1220, progress=False)
    assert before.items() < sizes().items()
    assert sum(sizes().values()) < 1.1 * sum(before.values())


def test_replay_is_saved_as_it_fills_so_that_little_is_left_for_a_signal(monkeypatch):
    monkeypatch.setattr(driver, "UNSAVED_BYTES", 100_000)
    train_small("out", replay_size=20_000, steps=20_000)
    assert newest_checkpoint("out") > 3
