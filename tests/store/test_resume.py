import json
import os
import resource
import shutil
import signal
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ecjax
from ecjax import InputError
from ecjax.store import lock, saved_replay
from ecjax.store.folder import Folder
from tests.helpers import (
    SMALL,
    assert_same_sweep,
    finish,
    flags,
    interrupt,
    memory_for_one_small_block,
    newest_checkpoint,
    saved,
    start,
    train,
    train_small,
    wait_for,
    weights,
)

LONG = SMALL | {"steps": 10**6, "log_every": 10**4, "test_every": 10**5}


def resume(folder, **settings):
    return ecjax.resume(folder, progress=False, **settings)


@pytest.mark.parametrize(
    "settings",
    [
        SMALL,
        {
            "env": "gymnax/Pendulum-v1",
            "criterion": "expected",
            "hidden": [8, 8],
            "replay_size": 700,
        },
        {"env": "grid/t-cliff", "agent": "tabular", "criterion": "surrogate", "step_decay": 0.5},
    ],
    ids=["ddqn", "ddpg", "tabular"],
)
def test_a_stopped_and_moved_sweep_ends_bit_identical(monkeypatch, settings):
    settings = settings | {"steps": 1200, "seeds": 3, "log_every": 200}
    # Small pieces, so that the replay is saved in several.
    monkeypatch.setattr(saved_replay, "PIECE_BYTES", 10_000)
    train("unbroken", **settings)
    interrupt(monkeypatch, lambda block: block.progress > 0.5, lambda: train("broken", **settings))
    assert "not finished" in str(ecjax.Results("broken"))
    shutil.move("broken", "moved")
    resume("moved")
    assert_same_sweep("unbroken", "moved")


def test_it_resumes_between_and_inside_waves(monkeypatch):
    train_small("unbroken", seeds=6)
    waves = {"seeds": 6, "memory_gb": memory_for_one_small_block()}
    interrupt(
        monkeypatch,
        lambda b: 2 in b.runs and b.progress > 0.3,
        lambda: train_small("waves", **waves),
    )
    assert [part.name for part in sorted(Path("waves/checkpoints").iterdir())] == [
        "part-0000",
        "part-0001",
    ]
    train_small("waves", **waves)
    assert_same_sweep("unbroken", "waves")


def test_extending_keeps_the_schedules():
    train_small("short", explore_steps=None, steps=800)
    resume("short", steps=1200)
    train_small("long", explore_steps=160)
    assert_same_sweep("short", "long")
    assert "steps = 1200" in Path("short/config.toml").read_text()
    with pytest.raises(InputError, match="1,200 steps long already"):
        resume("short", steps=1000)


def test_changed_settings_and_newer_formats_are_refused():
    train_small("out")
    with pytest.raises(InputError, match=r"gamma was 0\.99 and is now 0\.5"):
        resume("out", gamma=0.5)
    config = Path("out/config.toml")
    config.write_text(config.read_text().replace("batch_size = 32", "batch_size = 64"))
    with pytest.raises(InputError, match="batch_size was 32 and is now 64"):
        resume("out")
    Path("out/sweep.json").write_text('{"format": 99}')
    with pytest.raises(InputError, match="upgrade ecjax"):
        resume("out")


def test_a_sweep_keeps_its_map():
    Path("map.txt").write_text("S.\nCG")
    settings = {
        "env": "grid/map.txt",
        "agent": "tabular",
        "criterion": "baseline",
        "log_every": 100,
    }
    train("long", steps=400, **settings)
    train("short", steps=200, test_every=400, **settings)
    Path("map.txt").write_text("S.\n.G")
    with pytest.raises(InputError, match=r"map\.txt has changed"):
        train("long", steps=400, **settings)
    resume("short", steps=400)
    np.testing.assert_array_equal(weights("short"), weights("long"))


def test_lost_metrics_are_written_again_and_lost_checkpoints_lose_no_results():
    train_small("out")
    before = Path("out/metrics.csv").read_bytes()
    Path("out/metrics.csv").unlink()
    resume("out")
    shutil.rmtree("out/checkpoints")
    train_small("out")
    with pytest.raises(InputError, match="lost its checkpoints"):
        resume("out", steps=5000)
    assert Path("out/metrics.csv").read_bytes() == before


def truncate(file):
    os.truncate(file, file.stat().st_size // 2)


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize("damage", [truncate, flip_a_bit, Path.unlink])
def test_a_damaged_checkpoint_falls_back_and_saving_goes_on(capsys, damage):
    train_small("unbroken")
    train_small("out", steps=400)
    resume("out", steps=800)
    part = Path("out/checkpoints/part-0000")
    damage(
        max(
            (f for f in (part / "000002").rglob("*") if f.is_file()), key=lambda f: f.stat().st_size
        )
    )
    resume("out", steps=1200)
    assert (
        "000002 of part-0000 is damaged or incomplete; going on from checkpoint 000001"
        in capsys.readouterr().err
    )
    assert sorted(path.name for path in part.glob("0*")) == ["000001", "000003"]
    assert_same_sweep("unbroken", "out")


@pytest.mark.slow
def test_a_full_disk_is_a_clear_error_and_the_last_checkpoint_stays_good():
    train_small("unbroken")
    train_small("out", steps=400)
    process = start("resume", "out", "--steps", 1200, env={"JAX_ENABLE_COMPILATION_CACHE": "false"})
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (12_000, 12_000))
    _, err = finish(process, 1)
    assert "Traceback" not in err
    assert "cannot write" in err.splitlines()[-1]
    assert [path.name for path in Path("out/checkpoints/part-0000").glob("0*")] == ["000001"]
    resume("out")
    assert_same_sweep("unbroken", "out")


@pytest.mark.slow
def test_real_processes_survive_signals_and_keep_each_other_out():
    command = ["train", *flags(LONG), "--out", "out"]
    for number in (signal.SIGINT, signal.SIGTERM):
        before = newest_checkpoint("out")
        process = start(*command, "--set", "checkpoint_seconds=0.3")
        wait_for(lambda before=before: newest_checkpoint("out") > before, process)
        with pytest.raises(InputError, match=f"in use by process {process.pid}"):
            resume("out")
        process.send_signal(number)
        assert "stopped and saved" in finish(process, 128 + number)[1]
    finish(start(*command))
    train("unbroken", **LONG)
    assert_same_sweep("unbroken", "out")


def test_a_signal_while_compiling_stops_at_once_and_writes_nothing():
    process = start("train", "--env", "gymnax/Pendulum-v1", "--seeds", 1, "--out", "out")
    assert any("Compiling for" in line for line in process.stderr)
    process.send_signal(signal.SIGTERM)
    finish(process, 128 + signal.SIGTERM)
    assert not Path("out").exists()


def test_a_lease_from_another_host_counts_only_while_it_is_renewed(monkeypatch):
    monkeypatch.setattr(lock, "PATIENCE_SECONDS", 1.5)
    Path("out").mkdir()
    lease, holder = Path("out/.lease"), {"host": "elsewhere", "pid": 7, "token": "theirs"}
    lease.write_text(json.dumps(holder))
    renewal = threading.Timer(0.3, lambda: lease.write_text(json.dumps(holder | {"time": 1})))
    renewal.start()
    with pytest.raises(InputError, match="process 7 on elsewhere"), lock.hold(Folder("out")):
        pass
    with lock.hold(Folder("out")) as check:
        check()
        lease.write_text(json.dumps(holder))
        with pytest.raises(OSError, match="taken over"):
            check()


def test_host_simulators_start_anew_and_all_else_is_kept():
    settings = {"env": "envpool/CartPole-v1", "replay_size": 500, "n_step": 2}
    first = train_small("out", **settings, steps=400)
    rows, replay = first.metrics, Path("out/checkpoints/part-0000")
    results = resume("out", steps=404)
    assert "new environment seeds" in str(results)
    pd.testing.assert_frame_equal(results.metrics.query("step <= 400").reset_index(drop=True), rows)
    # One more step in each environment: open returns hold that step alone.
    assert np.all(saved("out", "counts.open")["counts.open_sums"] == [1, 1, 0])
    assert np.all(saved("out", "memory.replay.size")["memory.replay.size"] == 404)
    # No return runs on from the old simulators' last steps into the new ones' first.
    links = saved("out", "memory.replay.links")["memory.replay.links.following"]
    assert np.all(links[:, 396:400] == 500)
    assert np.any(links[:, 392:396] == np.arange(396, 400))
    assert results.metrics["updates"].max() == (404 - 40) // 4
    assert len(list(replay.glob("0*"))) == 2
