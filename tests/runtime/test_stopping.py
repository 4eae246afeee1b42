"""Whatever stops a sweep, it first saves what it can."""

import os
import signal
import time
from pathlib import Path

import gymnasium
import pytest

import ecjax
from ecjax import InputError
from ecjax.errors import Stopped
from ecjax.runtime import signals
from ecjax.runtime.block import Block
from ecjax.store.checkpoints import PartCheckpoints
from ecjax.store.folder import Folder
from tests.helpers import (
    SMALL,
    assert_same_sweep,
    finish,
    flags,
    interrupt,
    newest_checkpoint,
    refusal,
    start,
    train,
    train_small,
)


def saved_cycles(folder):
    return PartCheckpoints(Folder(folder), 0).find_latest().state()["cycles"].tolist()


@pytest.mark.parametrize("name", ["HUP", "QUIT", "USR1", "USR2", "XCPU", "ALRM"])
def test_each_signal_saves(monkeypatch, request, name):
    number = signal.Signals[f"SIG{name}"]
    # Under nohup or `&`, the tests inherit that some signals are ignored.
    inherited = signal.signal(number, signal.SIG_DFL)
    request.addfinalizer(lambda: signal.signal(number, inherited))
    train_small("unbroken")
    stop = interrupt(monkeypatch, lambda b: b.progress > 0.5, lambda: train_small("out"), number)
    assert stop.signal_number == number
    assert max(saved_cycles("out")) > 150
    train_small("out")
    assert_same_sweep("out", "unbroken")


@pytest.mark.parametrize("handler", [signal.SIG_IGN, print], ids=["nohup", "a scheduler's"])
def test_a_signal_that_is_spoken_for_is_left_alone(handler):
    before = signal.signal(signal.SIGHUP, handler)
    try:
        with signals.hearing(Stopped):
            assert signal.getsignal(signal.SIGHUP) is handler
    finally:
        signal.signal(signal.SIGHUP, before)


class Breaking(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.calls = 0

    def step(self, action):
        self.calls += 1
        if self.calls == 150 and Path("broken").exists():
            raise OSError("the licence server is down")
        return super().step(action)


gymnasium.register("Breaking-v0", lambda: Breaking(), max_episode_steps=50)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_task_that_raises_loses_only_its_last_step(overlap):
    settings = {"env": "gymnasium/Breaking-v0", "overlap": overlap}
    Path("broken").touch()
    with pytest.raises(OSError, match="licence"):
        train_small("out", **settings)
    assert max(saved_cycles("out")) == 149
    Path("broken").unlink()
    assert train_small("out", **settings).summary()["step"][0] == 1200


def test_a_block_that_fails_half_way_keeps_its_last_save_and_its_neighbour_is_saved(monkeypatch):
    train_small("unbroken")
    train_small("out", steps=400)
    queue, others = Block._queue, []

    def fail_in_the_first_block(block, chunks):
        queue(block, chunks)
        others.extend([block.cycle] * (block.runs[0] > 0))
        while block.runs[0] == 0:
            if others:
                raise RuntimeError("the device fell over")
            time.sleep(0.01)

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="fell over"):
        patch.setattr(Block, "_queue", fail_in_the_first_block)
        ecjax.resume("out", steps=1200, progress=False)
    assert saved_cycles("out") == [100, others[-1]]
    ecjax.resume("out", progress=False)
    assert_same_sweep("out", "unbroken")


def test_a_length_given_by_mistake_can_be_taken_back(monkeypatch):
    train_small("unbroken")
    train_small("out", steps=400)
    interrupt(monkeypatch, lambda block: True, lambda: ecjax.resume("out", steps=800_000))
    with pytest.raises(InputError, match="steps long already"):
        ecjax.resume("out", steps=400)
    ecjax.resume("out", steps=1200, progress=False)
    assert_same_sweep("out", "unbroken")


def test_a_sweep_that_is_shortened_to_its_last_row_gets_its_test(monkeypatch):
    settings = SMALL | {"seeds": 2}
    train("unbroken", **settings | {"steps": 600})
    interrupt(monkeypatch, lambda block: len(block.rows) == 3, lambda: train("out", **settings))
    ecjax.resume("out", steps=600, progress=False)
    assert_same_sweep("out", "unbroken")


def test_refusals_name_the_setting_that_the_user_changed(capsys):
    given = SMALL | {"explore_steps": None, "steps": 1000}
    train("out", **given)
    longer = flags({k: v for k, v in given.items() if v} | {"steps": 2000})
    assert "steps was 1000 and is now 2000" in refusal(capsys, ["train", *longer, "--out", "out"])
    assert "--seed-start" in refusal(capsys, ["resume", "out", "--set", "seeds=6"])


@pytest.mark.slow
def test_a_closed_pipe_stops_nothing():
    for argv in (["train", *flags(SMALL), "--out", "out"], ["resume", "out"]):
        process = start(*argv)
        process.stdout.close()
        process.stderr.close()
        assert process.wait(300) == 0
    assert newest_checkpoint("out") == 1


def test_a_signal_during_an_import_that_swallows_exceptions_is_heard():
    Path("greedy.py").write_text(
        "import sys, time\nprint('importing', file=sys.stderr, flush=True)\n"
        "try:\n    for _ in range(9999): time.sleep(0.01)\nexcept BaseException:\n    pass\n"
    )
    process = start("train", "--env", "greedy:task")
    assert any("importing" in line for line in process.stderr)
    os.kill(process.pid, signal.SIGINT)
    finish(process, 128 + signal.SIGINT)
