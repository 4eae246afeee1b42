"""Lengths, terminations and tracked numbers, and the final test at the training noise."""

from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ecjax
from ecjax import InputError, mdp
from ecjax.envs import Box, Discrete, JaxTask
from ecjax.exploration import mixture_policy
from ecjax.mdp.gridmap import GridMap
from ecjax.training import counters
from tests.helpers import assert_same_sweep, interrupt, saved, train


@dataclass
class Clock(JaxTask):
    """Whatever is done, every third step bumps, and the episode terminates after `life` steps."""

    life: int = 7
    pay: float = 1.0
    observation_space = Discrete(50)
    action_space = Discrete(2)
    time_limit = 10

    def reset(self, key):
        return 0, 0

    def step(self, time, action, key):
        time += 1
        info = {"bump": time % 3 == 0, "fuel/used": 0.25 * time, "where": jnp.zeros(2)}
        return time, time, self.pay, time == self.life, info


CLOCK = {"env": Clock, "agent": "tabular", "criterion": "baseline", "seeds": 2, "steps": 600}
CLOCK |= {"track": ["bump", "fuel/used"], "num_envs": 2, "rollout": 3, "log_every": 60}


def test_counts_equal_those_worked_out_by_hand_and_last_across_a_resume(monkeypatch):
    settings = CLOCK | {"env_params": {"life": [7, 30]}}
    rows = train("out", **settings).metrics
    for _, row in rows.iterrows():
        length = min(row["env_params.life"], 10)
        times = np.arange(row["step"] // 2) % length + 1
        assert row["total_bump"] == 2 * np.sum(times % 3 == 0)
        assert row["total_fuel/used"] == 2 * 0.25 * times.sum()
        assert row["episodes"] == 2 * np.sum(times == length)
        assert row["terminations"] == (row["episodes"] if length == 7 else 0)
        for kind in ("train", "test", "noisy") if row["step"] == 600 else ("train",):
            assert row[f"{kind}_length"] == row[f"{kind}_return"] == length
            assert row[f"{kind}_bump"] == length // 3
            assert row[f"{kind}_fuel/used"] == 0.25 * length * (length + 1) / 2
    assert rows["noisy_return"].notna().tolist() == (rows["step"] == 600).tolist()

    interrupt(monkeypatch, lambda block: block.cycle >= 30, lambda: train("cut", **settings))
    ecjax.resume("cut", progress=False, env=Clock)
    assert_same_sweep("out", "cut")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "params", "key", "per_step"),
    [
        ("gymnax/Pendulum-v1", {}, "truncated", 1 / 5),
        (
            "envpool/Ant-v5",
            {"healthy_reward": 2.0, "terminate_when_unhealthy": False},
            "reward_survive",
            2,
        ),
        ("gymnasium/FrozenLake-v1", {"is_slippery": False}, "prob", 1),
        ("brax/hopper", {"healthy_reward": 2}, "reward_healthy", 2),
    ],
)
def test_each_librarys_totals_go_on_across_a_resume(env, params, key, per_step):
    settings = {"criterion": "baseline", "seeds": 1, "time_limit": 5, "num_envs": 2, "rollout": 5}
    settings |= {"hidden": [4], "replay_size": 200, "log_every": 20, "test_episodes": 1}
    train("out", env=env, env_params=params, track=key, steps=40, **settings)
    rows = ecjax.resume("out", steps=80, progress=False).metrics
    assert rows["step"].tolist() == [20, 40, 60, 80]
    np.testing.assert_allclose(rows[f"total_{key}"], per_step * rows["step"])
    last = rows.iloc[-1]
    for kind in ("train", "test", "noisy"):
        assert last[f"{kind}_{key}"] == pytest.approx(per_step * last[f"{kind}_length"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"track": "bumps"}, "'bumps' to track; it has bump, fuel/used; did you mean bump"),
        ({"track": "where"}, "no number or flag 'where'"),
        ({"env": "grid/cliff"}, "'bump' to track; it has falls"),
        ({"env": "gymnax/CartPole-v1", "agent": "ddqn"}, "'bump' to track; it has discount"),
    ],
)
def test_a_key_that_the_task_never_gives_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        train("out", **CLOCK | changes)
    assert not Path("out").exists()


def test_a_key_cannot_take_the_place_of_another_column():
    class Long(Clock):
        def step(self, *inputs):
            return *super().step(*inputs)[:4], {"length": 1.0}

    with pytest.raises(InputError, match="a column train_length, which has another meaning"):
        train("out", **CLOCK | {"env": Long, "track": "length"})


def test_totals_stay_exact_beyond_float32s_whole_numbers():
    counts, never = counters.init(1, 1, (), track=["crash"]), jnp.zeros((1, 1), bool)
    counts = counters.add_steps(counts, jnp.full((1, 1, 4), 2.0**25), never, None)

    def add_one(_, counts):
        return counters.add_steps(counts, jnp.ones((1, 1, 4)), never, None)

    totals = jax.lax.fori_loop(0, 1001, add_one, counts).totals
    assert float(totals.sums[-1]) + float(totals.lost[-1]) == 2**25 + 1001


def test_the_final_test_finds_the_exact_worth_and_risk_under_the_training_noise():
    Path("map.txt").write_text("goal_reward = 1\ncliff_reward = 0\nS..G\nCCCC\n")
    settings = {
        "env": "grid/map.txt",
        "agent": "tabular",
        "criterion": "expected",
        "seeds": 2,
        "steps": 3000,
    }
    rows = train(
        "out", alpha=[0.2, 0.6], noisy_episodes=3999, test_episodes=500, **settings
    ).metrics
    last = rows[rows["step"] == 3000]
    tables = saved("out", "learner.agent.q")["learner.agent.q"]
    model = GridMap.load("map.txt").mdp(0.99999)
    for (_, row), table in zip(last.iterrows(), tables, strict=True):
        policy = mixture_policy(jax.nn.one_hot(table.argmax(-1), 4), row["alpha"])
        worth = float(mdp.evaluate(model, policy)[0])
        assert row["noisy_episodes"] == 4000
        assert row["noisy_return"] == pytest.approx(worth, abs=0.03)
        assert row["noisy_falls"] == pytest.approx(1 - row["noisy_return"])
        assert (row["test_return"], row["test_falls"], row["test_length"]) == (1, 0, 3)
        assert 0 < row["total_falls"] < row["terminations"] == row["episodes"]


class Echo(JaxTask):
    """Reports the square of each of two actions, in two steps that can be told apart."""

    observation_space = Box(0, 1, (1,))
    action_space = Box(-1, 1, (2,))
    time_limit = 2

    def reset(self, key):
        return 0.0, jnp.zeros(1)

    def step(self, time, action, key):
        info = {"early": (1 - time) * action[0] ** 2, "late": time * action[1] ** 2}
        return time + 1, jnp.ones(1), 0, False, info


def test_the_final_test_follows_a_noise_that_depends_on_the_state():
    def sigma(obs):
        return 0.2 * obs[:, 0]

    settings = {"criterion": "baseline", "seeds": 1, "steps": 2, "hidden": [4], "replay_size": 200}
    settings |= {"track": ["early", "late"], "test_episodes": 2000}
    row = train("out", env=Echo, sigma=sigma, **settings).metrics.iloc[-1]
    assert row["noisy_early"] == row["test_early"]
    assert row["noisy_late"] - row["test_late"] == pytest.approx(0.2**2, rel=0.15)
