"""What many tests need: small sweeps, real processes, and a look inside checkpoints."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import ecjax
from ecjax import cli, platforms
from ecjax.config import parse
from ecjax.errors import Stopped
from ecjax.planning import hardware, layout
from ecjax.planning.plan import make_plan
from ecjax.runtime.block import Block, Placement
from ecjax.store.checkpoints import PartCheckpoints
from ecjax.store.folder import Folder

ROOT = Path(__file__).parent.parent
PYTHONPATH = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))

# Most tests share these shapes, and so one compiled program.
SMALL = {
    "env": "gymnax/CartPole-v1",
    "criterion": "expected",
    "seeds": 4,
    "steps": 1200,
    "hidden": [16],
    "replay_size": 500,
    "learning_starts": 40,
    "explore_steps": 200,
    "test_episodes": 2,
    "log_every": 200,
    "test_every": 400,
    "block_size": 2,
}


def train(out, **settings):
    return ecjax.train(out=out, progress=False, **settings)


def train_small(out, **changes):
    return train(out, **(SMALL | changes))


def first_block(**settings):
    plan = make_plan(parse.from_table(settings))
    groups = layout.find_groups(plan)
    part = layout.lay_out(plan, groups, hardware.detect().without_compiler)[0]
    device = jax.local_devices()[0]
    return Block(plan, groups[0], part, part.blocks[0], Placement(device, device, 1))


def trace_chunk(block):
    call = block.program.chunk_call(block.placement.device, None)
    return call.function.trace(call.device, *call.inputs)


def lower_chunk(block, platform):
    call = block.program.chunk_call(None, block.group.cadence.usual_chunk)
    with platforms.accelerated(True):
        traced = call.function.jitted.trace(*call.inputs)
    return traced.lower(lowering_platforms=(platform,)).as_text()


def interrupt(monkeypatch, when, run, number=signal.SIGTERM):
    """Send this process a real signal once some block meets a condition."""
    advance, sent = Block.advance, []

    def advance_then_signal(block, *args):
        advance(block, *args)
        if when(block) and not sent:
            sent.append(True)
            os.kill(os.getpid(), number)
            time.sleep(0.2)

    with monkeypatch.context() as patch, pytest.raises(Stopped) as stop:
        patch.setattr(Block, "advance", advance_then_signal)
        run()
    return stop.value


def assert_same_sweep(first, second):
    assert_same_metrics(first, second)
    np.testing.assert_array_equal(weights(first), weights(second))


def memory_for_one_small_block():
    need = first_block(**SMALL).group.need(2, False, hardware.detect())
    return 1.4 * (need.held + need.working) / 1e9 / hardware.USABLE_HOST_SHARE


@contextlib.contextmanager
def compilations():
    """The names of the functions that are compiled, or fetched from the cache, meanwhile."""
    names = []

    def listen(event, _, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            names.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def flags(settings):
    return ["--set", *(f"{name}={value}" for name, value in settings.items())]


def start(*args, env=None):
    """The real command in a process of its own."""
    environment = os.environ | {"PYTHONPATH": PYTHONPATH} | (env or {})
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, "-m", "ecjax", *map(str, args)]
    return subprocess.Popen(command, env=environment, **pipes)


def finish(process, status=0):
    try:
        out, err = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == status, err
    return out, err


def wait_for(condition, process):
    deadline = time.monotonic() + 200
    while not condition():
        assert process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.02)


def newest_checkpoint(folder, part=0):
    newest = PartCheckpoints(Folder(folder), part).newest_complete()
    return int(newest.path.name) if newest else 0


def untimed_metrics(folder):
    """metrics.csv as text, less the times and the noisy tests from before any extension."""
    rows = pd.read_csv(Path(folder, "metrics.csv"), dtype=str).drop(columns="seconds")
    rows.loc[rows.duplicated("run", keep="last"), rows.filter(regex="^noisy_").columns] = np.nan
    return rows


def assert_same_metrics(first, second):
    pd.testing.assert_frame_equal(untimed_metrics(first), untimed_metrics(second))


def saved(folder, prefix, runs=None):
    """The newest saved arrays under a name, each with one row per run, in the order of the runs."""
    files = Folder(folder)
    by_run = {}
    for number, part in enumerate(files.read_manifest().parts):
        if not part["runs"]:
            continue
        state = PartCheckpoints(files, number).newest_complete().state()
        wanted = {k: v for k, v in state.items() if k.startswith(prefix) and v.ndim > 1}
        for place, run in enumerate(part["runs"]):
            where = divmod(place, part["block_size"])
            by_run[run] = {name: value[where] for name, value in wanted.items()}
    each = [by_run[run] for run in runs or sorted(by_run)]
    assert each[0], prefix
    return {name: np.stack([arrays[name] for arrays in each]) for name in each[0]}


def saved_replay(folder, part=0):
    """The newest saved slots, by block and column, each as `[runs, slots, ...]`."""
    checkpoint = PartCheckpoints(Folder(folder), part).newest_complete()
    manifest, state = Folder(folder).read_manifest(), checkpoint.state()
    sizes = state["memory.replay.size"]
    settings = manifest.variants[manifest.parts[part]["runs"][0] // manifest.config["seeds"]]
    length = settings["replay_size"] // (sizes.shape[2] if sizes.ndim == 3 else 1)
    columns = {}
    for block, column, first, slots, *_ in checkpoint.replay():
        empty = np.zeros((len(slots), length, *slots.shape[2:]), slots.dtype)
        whole = columns.setdefault((block, column), empty)
        for ring in np.ndindex(first.shape):
            places = (first[ring] + np.arange(slots.shape[1])) % length
            whole[ring[0], places, *ring[1:]] = slots[ring[0], :, *ring[1:]]
    return columns


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def refusal(capsys, argv):
    """The one line with which a command is refused."""
    capsys.readouterr()
    assert cli.run(list(map(str, argv))) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1), err
    assert "; " in err
    return err


def weights(folder):
    """Each run's whole learner as one row."""
    arrays = saved(folder, "learner.agent").values()
    return np.concatenate([array.reshape(len(array), -1) for array in arrays], axis=1)
