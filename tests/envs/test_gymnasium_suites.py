"""Other people's Gymnasium tasks, from their own packages."""

import contextlib

import gymnasium
import numpy as np
import pytest

import ecjax
from ecjax import InputError
from ecjax.envs.gymnasium_env import from_object, make
from ecjax.simulators import dispatch
from ecjax.training import seeding
from tests.helpers import train

pytestmark = pytest.mark.slow
BRIEF = {
    "criterion": "expected",
    "seeds": 1,
    "steps": 120,
    "hidden": [8],
    "learning_starts": 20,
    "replay_size": 200,
    "test_episodes": 3,
}
HIGHWAY = "highway_env:highway-fast-v0"
CROWDED = {"lanes_count": 2, "vehicles_count": 8, "vehicles_density": 2.0}
AS_PARAMS = {f"config.{key}": value for key, value in CROWDED.items()}


@pytest.fixture(autouse=True)
def _in_workers(monkeypatch, capsys):
    monkeypatch.setenv(dispatch.SWITCH, "1")
    yield
    assert "one process" not in capsys.readouterr().err


class Lava(gymnasium.Wrapper):
    def step(self, action):
        obs, reward, terminated, truncated, info = super().step(action)
        told = {"burnt": True} if terminated and not reward else {}
        return obs, reward, terminated, truncated, info | told


def lava(**kwargs):
    env = gymnasium.make("minigrid:MiniGrid-LavaGapS5-v0", **kwargs)
    return Lava(gymnasium.wrappers.FilterObservation(env, ["image", "direction"]))


def counted_by_hand(env, seed, actions, key):
    env.reset(seed=seed)
    counts = []
    for action in actions:
        *_, terminated, truncated, info = env.step(action)
        counts.append(float(info.get(key, 0)))
        if terminated or truncated:
            env.reset()
    return counts


def assert_counts_agree(env, reference, key, steps):
    env.try_out()
    actions, counts = np.random.default_rng(0).integers(3, size=(steps, 2)), []
    with contextlib.closing(env.open([3, 4], 2)) as pool:
        pool.reset()
        for action in actions:
            pool.send(action)
            counts.append(pool.receive().info[key])
    expected = [counted_by_hand(reference(), 3 + i, actions[:, i], key) for i in range(2)]
    np.testing.assert_array_equal(np.transpose(counts), expected)
    assert np.sum(expected) > 2


def test_highways_crashes_equal_those_of_a_plain_loop():
    pytest.importorskip("highway_env")
    env = make(HIGHWAY, 10, track=("crashed",), params=AS_PARAMS)
    assert_counts_agree(env, lambda: gymnasium.make(HIGHWAY, 10, config=CROWDED), "crashed", 40)


def test_minigrids_burns_equal_those_of_a_plain_loop():
    pytest.importorskip("minigrid")
    env = from_object("lava", lava(), 1000, track=("burnt",))
    assert_counts_agree(env, lava, "burnt", 300)


def test_highway_trains_and_its_tests_count_what_its_policy_does():
    pytest.importorskip("highway_env")
    task = {"env": f"gymnasium/{HIGHWAY}", "env_params": AS_PARAMS, "time_limit": 10}
    results = train("out", track=["crashed"], test_alpha=0.0, **task, **BRIEF)
    policy, crashes = results.policy(0), []
    for seed in seeding.testing_seeds(0, BRIEF["test_episodes"]):
        env = gymnasium.make(HIGHWAY, 10, config=CROWDED)
        obs, ends = env.reset(seed=seed % 2**32)[0], ()
        while not any(ends):
            obs, _, *ends, info = env.step(int(policy(obs)))
        crashes.append(info["crashed"])
    final = results.metrics.iloc[-1]
    assert final["test_crashed"] == pytest.approx(np.mean(crashes))
    assert final["total_crashed"] > 0


def test_highways_parameters_are_checked():
    pytest.importorskip("highway_env")
    assert make(HIGHWAY, 10, params={"config.observation.vehicles_count": 3}).spec.obs_shape[0] == 3
    for key in ("config.lane_count", "config.observation.vehicle_count", "lanes_count"):
        with pytest.raises(InputError, match=f"no parameter '{key}'"):
            make(HIGHWAY, 10, params={key: 3})


def test_minigrid_trains_resumes_and_renders():
    pytest.importorskip("minigrid")
    task = {"env": lava, "env_params": {"agent_view_size": 5}, "time_limit": 30}
    results = train("out", track=["burnt"], **task, **BRIEF)
    assert results.policy(0)(lava(agent_view_size=5).reset()[0]) in range(7)
    pool = from_object("lava", lava, 30).open([0], 1, render=True)
    pool.reset()
    assert pool.picture().ndim == 3
    final = ecjax.resume("out", steps=240, env=lava).metrics.iloc[-1]
    assert np.isfinite(final[["test_return", "total_burnt", "loss"]].astype(float)).all()


def test_a_copy_of_a_mujoco_task_keeps_its_changed_model():
    pytest.importorskip("mujoco")
    task = gymnasium.make("Hopper-v5")
    task.unwrapped.model.opt.gravity[2] = -2
    env = from_object("hopper", task)
    env.try_out()
    task.reset(seed=1)
    with contextlib.closing(env.open([1], 1)) as pool:
        pool.reset()
        for _ in range(5):
            pool.send(np.ones((1, 3)))
            expected = task.step(np.ones(3, np.float32))[0].astype(np.float32)
            np.testing.assert_array_equal(pool.receive().final_obs[0], expected)
