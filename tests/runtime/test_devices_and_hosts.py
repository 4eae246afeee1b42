"""Real processes with simulated devices, and real hosts on loopback."""

import resource
import signal
import socket
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ecjax.runtime import driver
from ecjax.store.folder import Folder
from tests.helpers import (
    SMALL,
    assert_same_metrics,
    finish,
    flags,
    newest_checkpoint,
    start,
    train,
    wait_for,
    weights,
)

SEVEN = {k: v for k, v in SMALL.items() if k != "block_size"} | {
    "seeds": 7,
    "steps": 440,
    "log_every": 440,
    "test_episodes": 0,
}
LONG = SMALL | {"seeds": 5, "steps": 10**6, "log_every": 10**4, "test_every": 10**5}


def on_devices(count, *args):
    return finish(start(*args, env={"JAX_NUM_CPU_DEVICES": str(count)}))


@pytest.mark.slow
def test_seven_runs_agree_on_any_number_of_devices_and_resume_on_another():
    train("on1", **SEVEN)
    for count in (2, 4):
        on_devices(count, "train", *flags(SEVEN), "--out", f"on{count}")
        np.testing.assert_allclose(weights(f"on{count}"), weights("on1"), atol=1e-5)
    assert len(list(Path("on4/checkpoints").iterdir())) == 4

    on_devices(3, "resume", "on4", "--steps", 880)
    train("unbroken", **SEVEN | {"steps": 880, "block_size": 2})
    assert_same_metrics("on4", "unbroken")
    np.testing.assert_array_equal(weights("on4"), weights("unbroken"))


@pytest.mark.slow
def test_replay_on_another_device_than_the_learner():
    settings = SMALL | {"env": "envpool/CartPole-v1", "replay_location": "host", "overlap": True}
    on_devices(2, "train", *flags(settings), "--out", "apart")
    train("together", **settings)
    np.testing.assert_array_equal(weights("apart"), weights("together"))


def two_hosts(settings, out):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    cluster = ["--coordinator", address, "--processes", 2]
    command = ["train", *flags(settings), "checkpoint_seconds=0.3", "--out", out, *cluster]
    return [start(*command, "--process-id", rank) for rank in range(2)]


def after_a_new_checkpoint(settings, out):
    before = newest_checkpoint(out, part=1)
    hosts = two_hosts(settings, out)
    wait_for(lambda: newest_checkpoint(out, part=1) > before, hosts[1])
    return hosts


@pytest.mark.slow
def test_two_hosts_give_each_run_once_through_a_signal_and_a_failure_of_one():
    first, second = after_a_new_checkpoint(LONG, "out")
    second.send_signal(signal.SIGTERM)
    for host in (first, second):
        finish(host, 128 + signal.SIGTERM)

    first, second = after_a_new_checkpoint(LONG, "out")
    resource.prlimit(second.pid, resource.RLIMIT_FSIZE, (2000, 2000))
    for host in (first, second):
        assert "cannot write" in finish(host, 1)[1].splitlines()[-1]

    tables = [finish(host)[0] for host in two_hosts(LONG, "out")]
    assert ["Student-t" in table for table in tables] == [True, False]
    rows = pd.read_csv("out/metrics.csv")
    assert rows.groupby("run").size().tolist() == [100] * 5
    train("alone", **LONG)
    assert_same_metrics("out", "alone")


def test_a_sweep_is_not_called_finished_while_another_hosts_rows_are_unseen(monkeypatch):
    find = driver.Driver.find_checkpoints

    def leave_a_part_to_another_host(self):
        self._own = self._own[:-1]
        return find(self)

    monkeypatch.setattr(driver.Driver, "find_checkpoints", leave_a_part_to_another_host)
    monkeypatch.setattr(driver, "VISIBLE_SECONDS", 0)
    with pytest.raises(OSError, match="the last rows of run 4 cannot be seen"):
        train("out", **SMALL | {"steps": [400, 1200]})
    assert not Folder("out").read_manifest().finished


@pytest.mark.slow
def test_each_host_has_pools_of_its_own():
    settings = SMALL | {"env": "envpool/CartPole-v1"}
    for host in two_hosts(settings, "out"):
        finish(host)
    train("alone", **settings)
    assert_same_metrics("out", "alone")
