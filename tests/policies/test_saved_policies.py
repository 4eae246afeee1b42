"""`ecjax eval`, its videos, and `ecjax export`."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import ecjax
from ecjax import InputError, cli, envs
from ecjax.policies import video
from tests.helpers import train, train_small

STANDALONE = """
import sys
import jax, numpy as np
policy = jax.export.deserialize(bytearray(open("policy.jax", "rb").read()))
obs = np.load("obs.npy")
np.save("actions.npy", np.concatenate([policy.call(obs[:1]), policy.call(obs[1:])]))
assert not {"ecjax", "flax"} & set(sys.modules)
"""


def test_eval_gives_known_returns_for_each_run_and_level(capsys):
    settings = {"criterion": "expected", "seeds": 3, "steps": 200_000, "log_every": 10**6}
    train("out", env="grid/cliff", agent="tabular", time_limit=1, test_episodes=0, **settings)
    assert (
        cli.run(["eval", "out", "--alpha", "0.8", "0", "0.4", "--episodes", "4000", "--video"]) == 0
    )
    assert "test noise" in capsys.readouterr().out
    returns = pd.read_csv("out/eval/returns.csv").pivot(
        index="run", columns="test_noise", values="test_return"
    )
    # One step from the start: the noise walks into the cliff one time in four.
    np.testing.assert_allclose(returns, [-1 - 99 * np.array([0, 0.1, 0.2])] * 3, atol=2)
    assert Image.open("out/eval/noise.png").width > 500
    assert Image.open("out/eval/run-0.gif").size == (240, 80)

    for bad, message in [
        (["--sigma", "0.1"], "use alpha"),
        (["--alpha", "2"], "from 0 to 1"),
        (["--video", "9"], "no run 9"),
    ]:
        assert cli.run(["eval", "out", *bad]) == 2
        assert message in capsys.readouterr().err


@pytest.mark.parametrize("env", ["gymnax/CartPole-v1", "envpool/CartPole-v1"])
def test_eval_repeats_the_sweeps_own_test_and_scores_no_failed_run(env):
    results = train_small("out", env=env, seeds=3, learning_rate=[1e-3, 1e30])
    final = results.metrics.groupby("run").tail(1)["test_return"]
    assert final.isna().tolist() == [False] * 3 + [True] * 3
    np.testing.assert_array_equal(ecjax.evaluate("out", alpha=0)["test_return"], final)
    with pytest.raises(InputError, match="diverged"):
        results.policy(3)


class Still:
    """Always takes action 0."""

    def __call__(self, obs):
        return np.zeros(len(obs), np.int32)


@pytest.mark.parametrize(
    "name", ["envpool/Breakout-v5", "gymnax/Breakout-MinAtar", "gymnax/Catch-bsuite"]
)
def test_a_video_shows_one_episode(name):
    Path("film.gif").write_bytes(video.record(name, envs.make(name, time_limit=4), Still(), 0))
    film = Image.open("film.gif")
    milliseconds = 0
    for frame in range(film.n_frames):
        film.seek(frame)
        milliseconds += film.info["duration"]
    assert milliseconds == 4 * video.FRAME_MILLISECONDS
    assert len(film.convert("RGB").getcolors()) > 2


def test_a_task_that_cannot_render_is_refused():
    with pytest.raises(InputError, match="cannot render"):
        video.record("gymnax/CartPole-v1", envs.make("gymnax/CartPole-v1"), Still(), 0)


@pytest.mark.parametrize(
    ("settings", "shape"),
    [
        ({"env": "gymnax/Pendulum-v1", "sigma": lambda obs: 0.1 + 0.1 * obs[:, 0] ** 2}, (3,)),
        (
            {"env": "gymnax/Breakout-MinAtar", "agent": "pqn", "num_envs": 8, "dueling": True},
            (10, 10, 4),
        ),
    ],
    ids=["ddpg", "pqn"],
)
def test_an_exported_policy_runs_without_ecjax(settings, shape):
    train(
        "out", criterion="surrogate", seeds=1, steps=600, hidden=[16], test_episodes=0, **settings
    )
    assert cli.run(["export", "out", "--run", "0", "--out", "policy.jax"]) == 0
    obs = np.random.default_rng(0).integers(2, size=(40, *shape)).astype(np.float32)
    np.save("obs.npy", obs)
    subprocess.run([sys.executable, "-c", STANDALONE], check=True)
    wanted = ecjax.load_policy("out", 0)(obs)
    assert len(np.unique(wanted)) > 1
    np.testing.assert_allclose(np.load("actions.npy"), wanted, atol=1e-5)
