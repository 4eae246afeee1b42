"""The programs and the driver as they are on accelerators, with CPU devices standing in."""

import json
import os
import subprocess
import sys
import threading
from importlib.metadata import version
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import ecjax
from ecjax import InputError, cli
from ecjax.planning import hardware
from ecjax.runtime.block import Block
from ecjax.runtime.host_stages import HostStages
from tests import probes
from tests.helpers import (
    PYTHONPATH,
    SMALL,
    assert_same_sweep,
    flags,
    interrupt,
    train,
    train_small,
    weights,
)

SHORT = SMALL | {"seeds": 2, "steps": 400, "test_episodes": 0, "target_every": 50}
TD3 = SHORT | {"env": "gymnax/Pendulum-v1", "agent": "td3", "criterion": "surrogate"}
TD3 |= {
    "hidden": [8],
    "layer_norm": False,
    "batch_size": 8,
    "learning_starts": 200,
    "target_every": None,
}
NO_REPLAY = {"replay_size": None, "learning_starts": None, "target_every": None}
CASES = {
    "ddqn, with tests": SHORT | {"test_episodes": 2},
    "an update every fourth cycle": SHORT | {"num_envs": 1, "learning_starts": 141},
    "no short pattern": SHORT | {"update_every": 3.7, "prioritized": True, "n_step": 2},
    "a delay across cycles": TD3 | {"rollout": 4, "actor_period": 3, "learning_starts": 199},
    "brax": TD3 | {"env": probes.Drift(), "agent": "ddpg", "sigma": 1.0, "learning_starts": 0},
    "pqn": SHORT | NO_REPLAY | {"agent": "pqn", "num_envs": 4, "rollout": 5, "batch_size": 10},
    "tabular": SHORT
    | NO_REPLAY
    | {"env": "grid/t-cliff", "agent": "tabular", "criterion": "surrogate", "hidden": None},
    "host simulators": TD3 | {"env": "envpool/Pendulum-v1", "rollout": 5},
    "overlap": SHORT | {"env": "envpool/CartPole-v1", "overlap": True, "update_every": 3},
}
SLOW = {"a delay across cycles", "no short pattern", "brax"}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n in SLOW)) for n in CASES]
)
def test_an_accelerator_learns_what_a_cpu_does(as_accelerator, name):
    on_cpu = train("cpu", **CASES[name]).metrics
    as_accelerator()
    accelerated = train("accelerator", **CASES[name]).metrics
    assert accelerated["updates"].max() >= 20
    pd.testing.assert_frame_equal(
        *(rows.drop(columns="seconds") for rows in (accelerated, on_cpu)), rtol=1e-3, atol=1e-5
    )
    np.testing.assert_allclose(weights("accelerator"), weights("cpu"), rtol=1e-3, atol=2e-5)


def test_the_next_chunk_is_queued_before_metrics_are_read_and_a_stop_loses_no_row(
    as_accelerator, monkeypatch
):
    as_accelerator()
    leads, make_row = [], Block._row

    def watched(block, cycle, *rest):
        leads.append(block.cycle - cycle)
        return make_row(block, cycle, *rest)

    settings = CASES["ddqn, with tests"] | {"steps": 1200}
    with monkeypatch.context() as patch:
        patch.setattr(Block, "_row", watched)
        train("unbroken", **settings)
    assert [lead > 0 for lead in leads] == [True] * 5 + [False]
    interrupt(monkeypatch, lambda block: len(block.rows) == 3, lambda: train("broken", **settings))
    train("broken", **settings)
    assert_same_sweep("unbroken", "broken")


@pytest.mark.parametrize("batch_size", [[32], [16, 32]], ids=["one group", "two groups"])
def test_one_block_emulates_while_another_learns(as_accelerator, monkeypatch, batch_size):
    from ecjax.envs.envpool_env import EnvpoolPool

    as_accelerator()
    # Neither gets past this point unless the other is at its own.
    meeting, first = threading.Barrier(2, timeout=60), {}

    def meet_in(owner, name):
        original = getattr(owner, name)

        def waiting(*args):
            is_emulating = (
                first.setdefault("thread", threading.get_ident()) == threading.get_ident()
            )
            if is_emulating == (name == "receive") and name not in first:
                first[name] = meeting.wait()
            return original(*args)

        monkeypatch.setattr(owner, name, waiting)

    meet_in(EnvpoolPool, "receive")
    meet_in(HostStages, "learn")
    settings = {"env": "envpool/CartPole-v1", "block_size": None, "batch_size": batch_size}
    train("out", **SHORT | settings | {"steps": 40})
    assert {first["receive"], first["learn"]} == {0, 1}


ON_TWO_CARDS = """
import json, sys
from ecjax import cli, platforms
from ecjax.runtime import driver

platforms.is_accelerator = lambda device: True
start, placed = driver.Driver._start, []
driver.Driver._start = lambda self, job, device: (
    placed.append((job.part.blocks, device.id)), start(self, job, device)
)
status = cli.run(sys.argv[1:])
print(json.dumps(placed))
sys.exit(status)
"""


@pytest.mark.slow
def test_whole_groups_go_to_whole_devices_which_are_named():
    settings = {k: v for k, v in SHORT.items() if k != "block_size"} | {"batch_size": [16, 32]}
    settings |= {"num_envs": 100, "learning_starts": 0}
    two_cpus = {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    done = subprocess.run(
        [sys.executable, "-c", ON_TWO_CARDS, "train", *flags(settings), "--out", "out"],
        env=os.environ | two_cpus | {"PYTHONPATH": PYTHONPATH},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout.splitlines()[-1]) == [[[[0, 1]], 0], [[[2, 3]], 1]]
    assert "Training 4 runs in out, on 2 × cpu" in done.stderr
    assert "device cpu, hosts 1, devices_per_host 2" in Path("out/report.html").read_text("utf-8")


@pytest.fixture
def card_that_jax_lacks(monkeypatch):
    """A device file, a CPU back end, and no platform asked for."""
    if jax.default_backend() != "cpu":
        pytest.skip("JAX has started an accelerator")
    Path("dev").mkdir()
    Path("dev/nvidia3").touch()
    monkeypatch.setattr(hardware, "DEVICE_FILES", Path("dev"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(hardware, "NVIDIA", hardware.NVIDIA._replace(packages=("its_plugin",)))
    jax.config.update("jax_platforms", None)
    yield
    jax.config.update("jax_platforms", "cpu")


@pytest.mark.usefixtures("card_that_jax_lacks")
def test_a_card_that_failed_to_start_is_an_error_unless_it_is_ruled_out(monkeypatch):
    Path("its_plugin.py").touch()
    monkeypatch.syspath_prepend(Path.cwd())
    with pytest.raises(
        InputError, match=r"NVIDIA GPU, but JAX failed to start it.*JAX_PLATFORMS=cpu"
    ):
        train_small("out")
    assert not Path("out").exists()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert len(train_small("out").summary()) == 1


@pytest.mark.usefixtures("card_that_jax_lacks")
def test_a_card_without_its_plugin_is_pointed_out(capsys):
    ecjax.train(out="out", **SMALL)
    said = capsys.readouterr().err
    assert "Training 4 runs in out, on the CPU (" in said
    assert "has an NVIDIA GPU, which the `cuda` extra would use" in said


@pytest.mark.usefixtures("card_that_jax_lacks")
def test_without_the_compiler_the_install_command_is_printed(capsys):
    assert cli.run(["train", "--env=grid/cliff", "--dry-run", "--compile-for=h100"]) == 2
    jax.config.update("jax_enable_compilation_cache", True)
    wanted = f"pip install jax-cuda13-plugin=={version('jaxlib')} nvidia-cuda-nvcc\n"
    assert capsys.readouterr().err.endswith(wanted)
