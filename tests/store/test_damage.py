"""Files that are damaged, gone or cannot be read, and file systems without locks."""

import errno
import fcntl
import json
import os
import shutil
import time
from pathlib import Path

import numpy as np
import pytest

import ecjax
from ecjax import cli
from ecjax.errors import StorageError
from ecjax.store import arrays, files, lock
from ecjax.store.files import Location
from ecjax.store.folder import Folder
from tests.helpers import (
    SMALL,
    assert_same_sweep,
    contents,
    flags,
    interrupt,
    refusal,
    train_small,
)

PART = Path("out/checkpoints/part-0000")


def resume(**settings):
    return ecjax.resume("out", progress=False, **settings)


@pytest.fixture
def failing_reads(monkeypatch):
    """Have reads of the files that match a pattern fail some number of times."""
    monkeypatch.setattr(files, "RETRY_SECONDS", (0, 0, 0))
    read, left = files._Disk.read, {}

    def read_or_fail(path):
        for pattern in (p for p in left if Path(path).match(p) and left[p]):
            left[pattern] -= 1
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        return read(path)

    monkeypatch.setattr(files._Disk, "read", read_or_fail)
    return left


@pytest.mark.parametrize("pattern", ["checksums.json", "history.npy", "*.ocdbt", "replay/*.zst"])
def test_a_read_error_is_never_taken_for_damage(failing_reads, capsys, pattern):
    train_small("unbroken")
    train_small("out", steps=400)
    before, failing_reads[pattern] = contents("out"), 10**6
    assert cli.run(["resume", "out", "--steps", "1200"]) == 1
    assert "cannot read" in capsys.readouterr().err
    assert contents("out") == before

    failing_reads[pattern] = 2
    resume(steps=1200)
    assert "damaged" not in capsys.readouterr().err
    assert_same_sweep("unbroken", "out")


@pytest.mark.parametrize("lost", ["000001/checksums.json", "000001/state/_METADATA", "replay*/*"])
def test_without_a_sound_checkpoint_nothing_is_changed(capsys, lost):
    train_small("unbroken")
    train_small("out", steps=400)
    for file in list(PART.glob(lost)):
        file.unlink()
    before = contents("out")
    assert "retrain_lost=true" in refusal(capsys, ["resume", "out", "--steps", 1200])
    assert contents("out") == before

    resume(steps=1200, retrain_lost=True)
    assert_same_sweep("unbroken", "out")
    assert Path("out/replaced/metrics.csv").read_bytes() == before[Path("out/metrics.csv")]


def test_a_piece_of_replay_is_read_from_its_spare_and_written_again(capsys):
    train_small("unbroken", replay_size=5000)
    train_small("out", steps=400, replay_size=5000)
    piece = next(PART.glob("replay/*"))
    content = piece.read_bytes()
    piece.write_bytes(content[:-1])
    resume(steps=800)
    assert "using its spare" in capsys.readouterr().err
    assert piece.read_bytes() == content
    resume(steps=1200)
    assert_same_sweep("unbroken", "out")


def test_a_damaged_checkpoint_is_kept_until_training_has_come_as_far_again(monkeypatch):
    train_small("out", steps=200)
    resume(steps=1200)
    (PART / "000002/replay.json").unlink()
    interrupt(monkeypatch, lambda block: block.cycle > 60, lambda: resume(steps=1600))
    assert (PART / "000002/checksums.json").exists()
    resume()
    assert not (PART / "000002").exists()


def test_a_finished_sweep_mends_a_damaged_last_checkpoint():
    train_small("unbroken")
    train_small("out", steps=400)
    resume(steps=1200)
    (PART / "000002/state/_METADATA").write_text("")
    with pytest.raises(ecjax.InputError, match="is damaged"):
        ecjax.load_policy("out", 0)
    resume()
    assert_same_sweep("unbroken", "out")


def test_an_unfinished_sweep_whose_checkpoints_are_gone_does_not_start_over(monkeypatch, capsys):
    interrupt(monkeypatch, lambda block: block.progress > 0.5, lambda: train_small("out"))
    shutil.rmtree("out/checkpoints")
    before = contents("out")
    assert "lost its checkpoints" in refusal(capsys, ["train", *flags(SMALL), "--out", "out"])
    assert contents("out") == before


def test_checkpoints_that_vanish_in_training_are_written_whole_again(monkeypatch):
    train_small("unbroken")
    train_small("out", steps=400)

    def after_removing_them(block):
        shutil.rmtree("out/checkpoints", ignore_errors=True)
        return True

    interrupt(
        monkeypatch, lambda b: b.runs[0] == 0 and after_removing_them(b), lambda: resume(steps=1200)
    )
    resume()
    assert_same_sweep("unbroken", "out")


def test_a_damaged_manifest_is_read_from_its_copy():
    wanted = train_small("out").metrics
    Path("out/sweep.json").write_text("{")
    assert resume().metrics.equals(wanted)


@pytest.mark.parametrize("number", lock.NO_LOCKS)
def test_without_kernel_locks_a_crash_on_another_node_does_not_lock_the_folder(monkeypatch, number):
    def unsupported(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", unsupported)
    monkeypatch.setattr(lock, "PATIENCE_SECONDS", 0.5)
    monkeypatch.setattr(lock, "RENEWAL_SECONDS", 0.05)
    Path("out").mkdir()
    Path("out/.lock").write_text("7\nelsewhere\n")
    Path("out/.lease").write_text(json.dumps({"host": "elsewhere", "pid": 7, "token": "theirs"}))
    with lock.hold(Folder("out")) as check:
        check()
        with pytest.raises(ecjax.InputError, match="in use by"), lock.hold(Folder("out")):
            pass


def test_a_lease_outlives_any_error_and_an_unreadable_one_is_not_ours(monkeypatch):
    class HttpError(Exception):
        pass

    def refuse(*_):
        raise HttpError("429")

    monkeypatch.setattr(files, "RETRY_SECONDS", ())
    monkeypatch.setattr(lock, "RENEWAL_SECONDS", 0.02)
    with lock.hold(Folder("out")) as check:
        with monkeypatch.context() as patch:
            patch.setattr(files._Disk, "read", refuse)
            time.sleep(0.1)
            with pytest.raises(StorageError, match=r"cannot read .*429"):
                check()
        before, deadline = Path("out/.lease").read_text(), time.monotonic() + 30
        while Path("out/.lease").read_text() == before:
            assert time.monotonic() < deadline
        check()


def test_a_passing_fault_in_writing_the_metrics_does_not_stop_training(failing_reads, capsys):
    failing_reads["written/metrics.csv.json"] = 4
    assert train_small("out").summary()["step"][0] == 1200
    assert "training goes on" in capsys.readouterr().err


def test_a_save_that_orbax_spoils_after_a_passing_error_is_made_again(monkeypatch):
    scandir, struck = os.scandir, []

    def fail_once(path):
        if "orbax-checkpoint-tmp" in str(path) and not struck:
            struck.append(path)
            raise OSError(errno.ESTALE, "Stale file handle")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", fail_once)
    arrays.write(Location.of("state"), {"weights": np.arange(3.0)})
    assert struck
    assert arrays.read(Location.of("state"))["weights"].tolist() == [0, 1, 2]


def test_an_error_in_taking_the_lock_is_outwaited_and_is_no_bad_input(monkeypatch):
    flock, errors = fcntl.flock, [OSError(errno.EIO, "Input/output error")] * 3

    def fail_at_first(*arguments):
        if errors:
            raise errors.pop()
        flock(*arguments)

    monkeypatch.setattr(fcntl, "flock", fail_at_first)
    monkeypatch.setattr(files, "RETRY_SECONDS", (0,))
    with pytest.raises(StorageError, match="Input/output"), lock.hold(Folder("out")):
        pass
    with lock.hold(Folder("out")) as check:
        check()
    assert not errors
