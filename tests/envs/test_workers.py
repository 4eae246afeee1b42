"""Simulators in worker processes give the numbers that they give in the main one."""

import contextlib
import importlib
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import gymnasium
import jax
import numpy as np
import psutil
import pytest

from ecjax.envs.gymnasium_env import from_object
from ecjax.errors import HostError
from ecjax.simulators import dispatch
from ecjax.simulators.workers import crew
from tests.helpers import ROOT, assert_same_sweep, finish, newest_checkpoint, train, wait_for

TASK = """
import os, sys, time
import gymnasium
import numpy as np

PAY = 1.0

class Task(gymnasium.Env):
    observation_space = gymnasium.spaces.Discrete(5)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        if os.path.exists("raise"):
            raise OSError("the licence server is down")
        if os.path.exists("die"):
            os._exit(3)
        state, noise = int(self.np_random.integers(5)), np.random.normal()
        pay = PAY if state == 5 else action + noise
        return state, pay, state == 4, False, {"state": state}
"""
SCRIPT = """
import ecjax
print("started", flush=True)
gymnasium.register("Task-v0", "__main__:Task", max_episode_steps=5)
make = lambda: gymnasium.wrappers.TransformReward(gymnasium.make("Task-v0"), lambda r: 2 * r)
ecjax.train(
    env=make, agent="tabular", criterion="expected", seeds=2, steps=10**7, log_every=200,
    out="out", progress=False,
)
"""


@pytest.fixture(autouse=True)
def _always_in_workers(monkeypatch):
    monkeypatch.setenv(dispatch.SWITCH, "1")
    yield
    crew.retire()


@pytest.fixture
def mine(monkeypatch):
    Path("mine.py").write_text(TASK)
    monkeypatch.syspath_prepend(Path.cwd())
    yield importlib.import_module("mine")
    del sys.modules["mine"]


def tried(source, **options):
    env = from_object("task", source, 3, **options)
    env.try_out()
    return env


def at_work():
    return {each.process.pid for each in crew.workers if each.batches}


def play(env, threads=2):
    """The steps of a pool, and the workers that made them."""
    with contextlib.closing(env.open([5, -1, 7], threads)) as pool:
        seen = [pool.reset()]
        for only in [None] * 6 + [np.array([2, 1]), np.array([1])] * 3:
            pool.send(np.array([0, 1, 1])[slice(None) if only is None else only], only)
            seen.append(pool.receive())
        return jax.tree.leaves(seen), at_work()


def test_workers_give_the_same_numbers_are_used_again_and_report_faults(monkeypatch):
    # As in a notebook, the class is in no file.
    exec(TASK, notebook := {"__name__": "__main__"})
    env = tried(notebook["Task"], track=("state",))
    (first, workers), (second, again) = play(env), play(env, 1)
    assert len(workers) == 2
    assert again < workers

    with contextlib.closing(env.open([0], 1)) as pool:
        pool.reset()
        for name, kind, message in [
            ("raise", OSError, "(?s)licence.*in step"),
            ("die", HostError, r"simulates task has died \(exit status 3\)"),
        ]:
            Path(name).touch()
            pool.send(np.array([0]))
            with pytest.raises(kind, match=message):
                pool.receive()
            Path(name).unlink()

    monkeypatch.setenv(dispatch.SWITCH, "0")
    here, workers = play(tried(notebook["Task"], track=("state",)))
    assert not workers
    np.testing.assert_equal([first, second], [here, here])


def test_a_module_that_was_changed_since_its_import_stays_in_the_main_process(mine, capsys):
    env = tried(mine.Task())
    assert play(env, 1)[1]
    # The trial never pays this.
    mine.PAY = 2.0
    assert not play(tried(mine.Task), 1)[1]
    assert "mine.PAY is different in a new process" in capsys.readouterr().err


def test_what_cannot_be_shared_out_stays_in_the_main_process(mine, capsys):
    log, lock, generator = [], threading.Lock(), np.random.default_rng(0)
    for change, why in [
        (lambda reward: log.append(reward) or reward, "which its simulators share"),
        (lambda reward: reward + lock.locked(), "cannot pickle"),
        (lambda reward: generator.random(), "ignores the seed"),
    ]:
        env = tried(lambda c=change: gymnasium.wrappers.TransformReward(mine.Task(), c))
        assert not play(env)[1]
        assert why in capsys.readouterr().err


@pytest.mark.parametrize(("seconds", "workers"), [(1e-5, 0), (2e-4, 1), (1e-2, 2)])
def test_a_slower_step_gets_more_workers(mine, monkeypatch, seconds, workers):
    monkeypatch.delenv(dispatch.SWITCH)
    monkeypatch.setattr(
        dispatch.shipment.Task, "replay", lambda *_: dispatch.shipment.Replay("", seconds)
    )
    asked = [0]
    monkeypatch.setattr(dispatch, "RemoteBatch", lambda *inputs: asked.append(inputs[-1]))
    tried(mine.Task).open([0, 1, 2], 2)
    assert asked[-1] == workers


@pytest.mark.slow
def test_a_sweep_is_the_same_with_and_without_workers(mine, monkeypatch, capsys):
    settings = {"env": mine.Task, "agent": "tabular", "time_limit": 5, "seeds": 3, "steps": 300}
    train("with", **settings)
    assert crew.workers
    assert "one process" not in capsys.readouterr().err
    monkeypatch.setenv(dispatch.SWITCH, "0")
    train("without", **settings)
    assert_same_sweep("with", "without")


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_script_with_no_main_guard_saves_at_a_signal_and_leaves_no_worker(number):
    Path("script.py").write_text(TASK + SCRIPT)
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    process = subprocess.Popen([sys.executable, "script.py"], env=environment, **options)
    try:
        table = Path("out/metrics.csv")
        wait_for(lambda: table.exists() and table.read_text().count("\n") > 2, process)
        workers = psutil.Process(process.pid).children()
        assert workers
        # A scheduler signals every process of a job.
        for each in [process] if number == signal.SIGKILL else [*workers, process]:
            each.send_signal(number)
        process.wait(60)
        out, err = finish(process, process.returncode)
    finally:
        process.kill()
    assert out.count("started") == 1
    if number != signal.SIGKILL:
        assert "has died" not in err
        assert "one process" not in err
        assert newest_checkpoint("out")
    deadline = time.monotonic() + 60
    with contextlib.suppress(psutil.NoSuchProcess):
        while any(each.is_running() and each.status() != "zombie" for each in workers):
            assert time.monotonic() < deadline
            time.sleep(0.05)
