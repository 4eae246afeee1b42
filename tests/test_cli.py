import importlib.util
import io
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from ecjax import cli
from ecjax.runtime import progress
from tests.helpers import (
    SMALL,
    assert_same_metrics,
    contents,
    finish,
    flags,
    refusal,
    start,
    train_small,
)

CARTPOLE = "train --env gymnax/CartPole-v1"
PENDULUM = "train --env gymnax/Pendulum-v1"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"{CARTPOLE} --alpha 1.5", "from 0 to 1"),
        (f"{CARTPOLE} --alpha -1e-3", "from 0 to 1"),
        (f"{CARTPOLE} --alpha nan", "from 0 to 1"),
        (f"{CARTPOLE} --alpha 0,1", "'0,1' is not allowed"),
        (f"{CARTPOLE} --alpha 0.1,0.3", "written 0.1 0.3 after a flag, or else [0.1, 0.3]"),
        (f"{CARTPOLE} --set gamma=nan", "gamma = nan is not allowed"),
        (f"{CARTPOLE} --set channels=first", "no pictures with channels first"),
        (f"{PENDULUM} --sigma -0.1", "0 or more"),
        (f"{PENDULUM} --sigma nan", "0 or more"),
        (f"{PENDULUM} --sigma inf", "finite"),
        (f"{CARTPOLE} --seeds 0", "from 1 to"),
        (f"{CARTPOLE} --set learnig_rate=1", "did you mean learning_rate?"),
        (f"{CARTPOLE} --set gamma", "KEY=VALUE"),
        (f"{CARTPOLE} --set gamma=0.9 gamma=0.8", "given twice"),
        (f"{CARTPOLE} --gamma 0.9", "--set gamma=VALUE"),
        (f"{CARTPOLE} --seed 3", "did you mean --seeds?"),
        (f"{CARTPOLE} --criterion expectd", "one of baseline, expected, surrogate"),
        (f"{CARTPOLE} --sigma 0.2", "use alpha"),
        (f"{PENDULUM} --alpha 0.2", "use sigma"),
        (f"{PENDULUM} --agent ddqn", "use agent ddpg"),
        (f"{PENDULUM} --set sigma=[[0.1,0.2]]", "needs 1"),
        (f"{PENDULUM} --set action_at_input=true critic_network=a:b", "built-in critic"),
        (f"{CARTPOLE} --agent tabular", "numbered states"),
        (f"{CARTPOLE} --alpha map", "no α per cell"),
        (f"{CARTPOLE} --set tau=0.1", "only to agent ddpg"),
        (f"{CARTPOLE} --set conv=[[4,3,1]]", "not images"),
        (f"{CARTPOLE} --set replay_size=2", "at least 4"),
        (f"{CARTPOLE} --seeds 400000", "1,200,000 runs"),
        (f"{CARTPOLE} --set replay_size=1e9 memory_gb=1", "a single run needs 52,000,"),
        (f"{CARTPOLE} --track discount crash", "no number or flag 'crash'"),
        (f"{CARTPOLE} --shard 2/2", "I/N"),
        (f"{CARTPOLE} --seeds 1 --shard 0/9", "holds no run"),
        (f"{CARTPOLE} --out s3://bucket", "gs://"),
        ("train --env gymnax/Cartpole-v0", "did you mean gymnax/CartPole-v1?"),
        ("train --env CartPole-v1", "/CartPole-v1?"),
        ("train --env no.such:thing", "cannot load"),
        ("train --env grid/tcliff", "did you mean t-cliff?"),
        ("train", "add --env"),
        ("train missing.toml", "cannot read missing.toml"),
        ("resume nowhere", "holds no sweep"),
        ("solve cliff --alpha map", "no α per cell"),
        ("solve cliff --gamma 1", "below 1"),
        ("", "--help"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(capsys, command, message):
    assert message in refusal(capsys, shlex.split(command))
    assert not any(Path().iterdir())


def test_a_missing_extra_prints_the_install_command(capsys, monkeypatch):
    real = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda n: None if n == "brax" else real(n))
    assert 'pip install ".[brax]"' in refusal(capsys, ["train", "--env", "brax/hopper"])


def test_a_folder_with_another_sweep_is_left_alone(capsys):
    train_small("out")
    before = contents("out")
    changed = refusal(capsys, ["train", *flags(SMALL), "--alpha", "0.5", "--out", "out"])
    assert "alpha was 0.1 and is now 0.5" in changed
    longer = refusal(capsys, ["train", *flags(SMALL | {"steps": 5000}), "--out", "out"])
    assert "resume --steps" in longer
    assert contents("out") == before


def test_a_folder_with_the_users_own_files_is_left_alone(capsys):
    Path("metrics.csv").write_text("mine")
    assert "no sweep.json" in refusal(capsys, [*CARTPOLE.split(), "--out", "."])
    assert contents(".") == {Path("metrics.csv"): b"mine"}


def test_the_command_end_to_end_and_its_configuration_fed_back(capsys):
    out, _ = finish(start("train", *flags(SMALL), "--alpha", "0.1", "0.3"))
    (folder,) = Path("runs").iterdir()
    assert "Against the baseline" in (folder / "report.html").read_text(encoding="utf-8")
    assert (folder / "curves.png").read_bytes().startswith(b"\x89PNG")
    rows = pd.read_csv(folder / "metrics.csv")
    assert list(rows)[:8] == [
        "run",
        "env",
        "criterion",
        "alpha",
        "seed",
        "step",
        "train_return",
        "test_return",
    ]
    assert len(rows) == 8 * 6
    assert set(rows.dropna(subset="test_return")["step"]) == {400, 800, 1200}
    for stated in ("seeds 0 to 3", "95% Student-t", "last 20", "2 episodes at α = 0"):
        assert stated in " ".join(out.split())

    before = contents(folder)
    assert cli.run(["train", str(folder / "config.toml")]) == 0
    assert capsys.readouterr().out == out
    assert contents(folder) == before
    assert cli.run(["train", str(folder / "config.toml"), "--out", "again"]) == 0
    assert_same_metrics(folder, "again")


def test_envs_lists_each_library(capsys):
    assert cli.run(["envs"]) == 0
    listed = set(capsys.readouterr().out.split())
    assert {
        "gymnax/Breakout-MinAtar",
        "envpool/Hopper-v5",
        "envpool/Qbert-v5",
        "brax/ant",
        "grid/cliff",
    } <= listed


def test_envs_takes_a_filter_and_says_how_to_install_what_may_match(capsys, monkeypatch):
    real = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda n: None if n == "brax" else real(n))
    assert cli.run(["envs", "D/T-Cli"]) == 0
    out, err = capsys.readouterr()
    assert out == "grid/t-cliff\n"
    assert 'pip install ".[brax]"' in err
    assert cli.run(["envs", "no such"]) == 0
    out, err = capsys.readouterr()
    assert (out, "No listed id contains 'no such'" in err) == ("", True)


def test_help_and_early_refusals_do_not_load_jax():
    script = """
import sys
from ecjax import cli
assert cli.run(["train", "--alpha", "2"]) == 2
assert "jax" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_shows_rate_and_time_left(monkeypatch, is_terminal):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "LINE_SECONDS", 0)
    meter = progress.Progress(2000, 0, shown=True)
    meter.update(500)
    meter.close()
    assert "25%" in stream.getvalue()
    assert "steps/s" in stream.getvalue()
    assert ("\r" in stream.getvalue()) == is_terminal


def test_the_cpu_is_added_to_a_named_platform():
    script = "import jax, ecjax.cli as c; c._choose_platforms(); print(jax.config.jax_platforms)"
    named = os.environ | {"JAX_PLATFORMS": "cuda"}
    assert subprocess.check_output([sys.executable, "-c", script], env=named) == b"cuda,cpu\n"


def test_a_corrupt_entry_in_the_compilation_cache_is_written_again():
    script = """
import jax, pathlib
from ecjax.runtime import compilation_cache
compilation_cache.turn_on()
jax.jit(jax.numpy.sin)(1.0)
(entry,) = pathlib.Path("cache").glob("jit_sin-*-cache")
entry.write_bytes(b"half")
jax.clear_caches()
jax.jit(jax.numpy.sin)(1.0)
assert entry.stat().st_size > 100
"""
    own = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(Path("cache").resolve())}
    done = subprocess.run([sys.executable, "-c", script], env=own, capture_output=True, text=True)
    assert (done.returncode, "Warning" in done.stderr) == (0, False), done.stderr
