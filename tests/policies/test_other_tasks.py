"""Saved policies on changed parameters and on other tasks."""

from dataclasses import dataclass
from pathlib import Path

import gymnasium
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import ecjax
from ecjax import InputError, cli
from ecjax.envs import Box, Discrete, JaxTask
from tests.helpers import compilations, contents, refusal, train, train_small

TINY = {"criterion": "expected", "seeds": 4, "steps": 8, "hidden": []}
TINY |= {"replay_size": 20, "test_episodes": 0, "block_size": 3}


@dataclass(frozen=True)
class Road(JaxTask):
    """Each of `steps` steps pays `pay` for action 1, and costs `toll`."""

    pay: float = 1.0
    toll: float = 0.0
    steps: int = 3
    observation_space, action_space, time_limit = Box(0, 1, (1,)), Discrete(2), 10

    def reset(self, key):
        return jnp.int32(0), jnp.ones(1)

    def step(self, time, action, key):
        reward, info = self.pay * action - self.toll, {"toll": self.toll, "action": action}
        return time + 1, jnp.ones(1), reward, time + 1 >= self.steps, info


@dataclass(frozen=True)
class LongRoad(Road):
    steps: int = 99
    time_limit = 20


class HostRoad(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, pay=1.0):
        self.pay = pay

    def reset(self, seed=None, options=None):
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), self.pay * float(action), True, False, {"toll": 7}


def trained(env=Road, **settings):
    """What each run's policy does."""
    results = train("out", env=env, **(TINY | settings))
    runs = results.metrics["run"].unique()
    actions = np.array([int(results.policy(int(run))(np.ones(1))) for run in runs])
    assert set(actions) == {0, 1}
    return actions


@pytest.fixture
def no_drawing(monkeypatch):
    monkeypatch.setattr("ecjax.analysis.figures.save", lambda figure, kind: b"")


@pytest.mark.usefixtures("no_drawing")
def test_changed_parameters_and_other_tasks_give_known_returns(capsys):
    name = f"{__name__}:Road"
    actions = trained(name, track=["toll"], env_params={"pay": 2, "toll": [0.5, 1]})
    changed = {"pay": [10, 100.5], "steps": [2, 5]}
    with compilations() as names:
        rows = ecjax.evaluate("out", alpha=0, episodes=1, env_params=changed)
    assert sum("play_on_device" in each for each in names) == 1
    assert len(rows) == 8 * 4
    toll, pay, steps = (
        rows[column].to_numpy(float)
        for column in ("env_params.toll", "tested_env_params.pay", "tested_env_params.steps")
    )
    np.testing.assert_allclose(rows["test_return"], steps * (pay * actions[rows["run"]] - toll))
    np.testing.assert_allclose(rows[["test_length", "test_toll"]].T, [steps, steps * toll])
    assert "trained toll  tested pay  tested steps" in rows.attrs["table"]
    assert not Path("out/eval/returns.csv").exists()

    # Another task has its own parameters and time limit.
    rows = ecjax.evaluate("out", alpha=0, episodes=1, env=LongRoad, track=["action"])
    np.testing.assert_allclose(rows[["test_return", "test_action"]].T, [20 * actions] * 2)
    assert set(zip(rows["env"], rows["tested_env"], strict=True)) == {(name, "python/LongRoad")}
    assert rows.attrs["folder"] == "out/eval/002"

    before = contents("out")
    for arguments, message in [
        (["--set", "env_params.pai=1"], "did you mean pay?"),
        (["--set", "pay=1"], "--set env_params.pay=VALUE"),
        (["--env", "gymnax/CartPole-v1"], "after --track"),
        (["--env", "gymnax/CartPole-v1", "--track"], "obs_shape is (4,), not (1,)"),
        (["--set", "env_params.pay=[1,2]", "--video"], "a video shows one task"),
        (["--set", f"env_params.pay={list(range(300))}"], "300 tasks"),
    ]:
        assert message in refusal(capsys, ["eval", "out", *arguments])
    assert contents("out") == before


@pytest.mark.slow
def test_policies_move_between_jax_and_host_tasks_without_the_trained_object():
    actions = trained(track=["toll"], time_limit=2)
    rows = ecjax.evaluate("out", alpha=0, env=HostRoad, env_params={"pay": [3, 4]})
    np.testing.assert_allclose(rows["test_return"], np.outer(actions, [3, 4]).ravel())
    assert set(rows["test_toll"]) == {7}
    # The limit that the sweep was given is kept.
    assert set(ecjax.evaluate("out", env=[Road, LongRoad])["test_length"]) == {2}
    rows = ecjax.evaluate("out", alpha=0, env=LongRoad, time_limit=[4, 30])
    assert rows["test_length"].tolist() == rows["tested_time_limit"].tolist() == [4, 30] * 4
    with pytest.raises(InputError, match="pass it again"):
        ecjax.evaluate("out", env_params={"pay": 3})
    rows = ecjax.evaluate("out", alpha=0, env=Road, env_params={"pay": 3})
    np.testing.assert_allclose(rows["test_return"], 6 * actions)
    assert "tested_env" not in rows


@pytest.mark.slow
def test_testing_with_the_trained_value_repeats_the_sweeps_own_test(capsys):
    rows = train_small("out", seeds=3, env_params={"length": [0.1, 2]}).metrics
    assert cli.run(["eval", "out", "--alpha", "0", "--set", "env_params.length=[2,0.1]"]) == 0
    assert "In out/eval/001: " in capsys.readouterr().out
    assert Path("out/eval/001/parameter.png").read_bytes().startswith(b"\x89PNG")
    found = pd.read_csv("out/eval/001/returns.csv")
    is_own = found["env_params.length"] == found["tested_env_params.length"]
    final = rows.groupby("run").tail(1)["test_return"].to_numpy()
    np.testing.assert_array_equal(found["test_return"][is_own], final)
    assert (found["test_return"][~is_own] != final).all()


@pytest.mark.slow
def test_a_parameter_that_moves_the_bounds_of_the_actions_is_refused():
    train("out", env="gymnax/Pendulum-v1", **TINY | {"replay_size": 200, "hidden": [4]})
    with pytest.raises(InputError, match=r"max_torque = 1 has other spaces.*action_low"):
        ecjax.evaluate("out", env_params={"max_torque": [2, 1]})
