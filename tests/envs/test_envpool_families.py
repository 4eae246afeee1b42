"""Each of envpool's families against plain envpool. `pytest -m slow` checks every id."""

import envpool
import jax
import numpy as np
import pytest

from ecjax import InputError, envs
from ecjax.envs import envpool_env
from ecjax.envs.envpool_families import FAMILIES, family_of, names, why_unlisted
from tests.envs.test_envpool import play

pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered", "ignore:overflow")
SAMPLE = {
    "LunarLander-v3",
    "CartPole-v1",
    "gfootball/academy_empty_goal_close-v1",
    "Parking-v0",
    "Tetris-v0",
    "BabyAI-GoToLocal-v0",
    "CartpoleSwingup-v1",
    "Hopper-v5",
    "MetaWorld/Reach-v3",
    "myoElbowPose1D6MRandom-v0",
    "AlohaHandOver-v1",
    "PointMaze_UMaze-v3",
    "Play2048-v1",
    "MazeEasy-v0",
    "CliffWalking-v1",
}
needs_qt = pytest.mark.skipif(bool(why_unlisted("MazeEasy-v0")), reason="Procgen needs Qt 5")


def random_actions(env, *shape):
    space = env.spaces[1]
    space.seed(0)
    drawn = np.stack([space.sample() for _ in range(np.prod(shape))])
    return drawn.reshape(*shape, *space.shape)


def play_plain(name, seed, actions, limit, track):
    """One environment with the task's own options, which is restarted by hand."""
    pool, time, steps = envpool.make_gymnasium(name, seed=[seed]), 0, []
    first = pool.reset()[0]
    for action in actions:
        final_obs, reward, terminated, truncated, info = pool.step(action[None])
        time += 1
        ended = terminated | truncated | (time == limit)
        obs, time = (pool.reset()[0], 0) if ended else (final_obs, time)
        numbers = {key: info[key].ravel() for key in track} or None
        steps.append(envs.TimeStep(obs, final_obs, reward, terminated, ended, reward, info=numbers))
    return first, jax.tree.map(lambda *each: np.concatenate(each), *steps)


def assert_same(ours, plain):
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b.astype(a.dtype)), ours, plain)


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=() if n in SAMPLE else pytest.mark.slow) for n in names()],
)
def test_endings_final_observations_and_tracked_numbers_are_plain_envpools(name):
    track = tuple(envpool_env._trackable(envpool.make_spec(name)))
    env = envs.make(f"envpool/{name}", time_limit=5, track=track)
    spec, actions = env.spec, random_actions(env, 12, 2)
    first, ours = play(env, [4, -3], actions)
    assert all(np.isfinite(x).all() for x in (first, ours.obs, ours.final_obs, ours.reward))
    assert ours.obs.shape == (12, 2, *spec.obs_shape)
    assert ours.ended[:5].any(axis=0).all()
    assert all((x.dtype, x.shape) == (np.float32, (12, 2)) for x in jax.tree.leaves(ours.info))
    if spec.family == "atari":
        return  # Its protocol has tests of its own.
    plain_first, plain = play_plain(name, -3, actions[:, 1], 5, track)
    spec.check_obs(name, plain.obs)
    spec.check_obs(name, plain.final_obs)
    ours = jax.tree.map(lambda x: x[:, 1], ours)
    ours = ours._replace(obs=spec.task_obs(ours.obs), final_obs=spec.task_obs(ours.final_obs))
    assert_same(spec.task_obs(first[1:]), plain_first)
    assert_same(ours, plain)


def test_the_sample_covers_every_family():
    assert {"atari", *map(family_of, SAMPLE)} == set(FAMILIES)


def first_episode(name, action, seed=0, **options):
    """Its steps, when one action is repeated."""
    env = envs.make(f"envpool/{name}", **options)
    pool = env.open([seed], threads=1)
    pool.reset()
    steps = []
    while not (steps and steps[-1].ended):
        pool.send(np.full((1, *env.spec.action_shape), action))
        steps.append(pool.receive())
    return jax.tree.map(lambda *each: np.concatenate(each), *steps)


@pytest.mark.parametrize(
    ("name", "action", "options", "length"),
    [
        ("CartpoleBalance-v1", 0, {}, 1000),
        ("CartpoleBalance-v1", 0, {"time_limit": 1100}, 1100),
        ("Taxi-v3", 0, {}, 200),
        ("CliffWalking-v1", 0, {"time_limit": 30}, 30),
        ("Parking-v0", 0, {}, 500),
        ("ParkingActionRepeat-v0", 0, {"time_limit": 33}, 33),
        ("LaneKeeping-v0", 0, {}, 200),
        ("Highway-v0", 1, {"params": {"vehicles_count": 0}, "time_limit": 50}, 50),
        ("MiniGrid-Empty-5x5-v0", 0, {}, 100),
        ("MiniGrid-Empty-5x5-v0", 0, {"params": {"max_episode_steps": 130}}, 130),
        ("BabyAI-GoToLocal-v0", 6, {}, 64),
        ("LevelBasedForaging-v0", 0, {}, 100),
        ("PointMaze_UMaze-v3", 0, {}, 300),
        pytest.param("MazeEasy-v0", 4, {}, 499, marks=needs_qt),
        pytest.param("MetaWorld/Reach-v3", 0, {}, 500, marks=pytest.mark.slow),
        pytest.param("myoElbowPose1D6MRandom-v0", 0, {}, 100, marks=pytest.mark.slow),
        pytest.param("PandaPickCube-v1", 0, {}, 150, marks=pytest.mark.slow),
        pytest.param("CarRacing-v3", 0, {}, 1000, marks=pytest.mark.slow),
        pytest.param("gfootball/1_vs_1_easy-v1", 0, {}, 500, marks=pytest.mark.slow),
    ],
)
def test_a_time_out_is_no_termination(name, action, options, length):
    steps = first_episode(name, action, **options)
    assert (len(steps.ended), steps.terminated.any()) == (length, False)
    if name == "MazeEasy-v0":
        # The mouse stood still, so the last picture is of the same maze.
        np.testing.assert_array_equal(steps.final_obs[-1], steps.final_obs[-2])
        assert (steps.obs[-1] != steps.final_obs[-1]).any()


@pytest.mark.parametrize(
    ("name", "action"),
    [
        ("LunarLander-v3", 0),
        ("HighwayFast-v0", 3),
        ("MiniGrid-DistShift1-v0", 2),
        ("Snake-v1", 0),
        ("CartPole-v1", 0),
        ("Hopper-v5", 1.0),
    ],
)
def test_a_crash_on_the_last_step_is_a_termination(name, action):
    length = len(first_episode(name, action, seed=1).ended)
    assert first_episode(name, action, seed=1, time_limit=length).terminated[-1]
    assert not first_episode(name, action, seed=1, time_limit=length - 1).terminated.any()


def test_a_time_limit_leaves_minigrids_rewards_and_the_parameter_changes_them():
    path = np.array([2, 2, 1, 2, 2])[:, None]
    for options, own in [({"time_limit": 10}, 100), ({"params": {"max_episode_steps": 10}}, 10)]:
        env = envs.make("envpool/MiniGrid-Empty-5x5-v0", **options)
        assert play(env, [0], path)[1].reward[-1, 0] == pytest.approx(1 - 0.9 * 5 / own)


def test_a_task_that_ignores_its_seed_is_pointed_out(capsys):
    for name in ("Roundabout-v0", "HighwayFast-v0", "Tetris-v0", "Snake-v1"):
        plain = [envpool.make_gymnasium(name, seed=[seed]).reset()[0] for seed in range(9)]
        is_fixed = all(jax.tree.all(jax.tree.map(np.array_equal, plain[0], x)) for x in plain)
        envs.make(f"envpool/{name}").try_out()
        assert ("alike for every seed" in capsys.readouterr().err) == is_fixed


def test_only_the_environments_that_were_sent_grow_older():
    pool = envs.make("envpool/CliffWalking-v1", time_limit=3, track=("prob",)).open([0, 1], 1)
    pool.reset()
    ended = []
    for only in ([1], [1], [0, 1], [0], [0]):
        pool.send(np.zeros(len(only), int), np.array(only))
        step = pool.receive()
        ended.append(step.ended.tolist())
        assert step.info["prob"].tolist() == [1] * len(only)
    assert ended == [[False], [False], [False, True], [False], [True]]


def test_ataris_tracked_points_are_the_score_and_a_game_is_over_once():
    env = envs.make("envpool/Breakout-v5", track=("reward", "terminated", "lives"))
    pool = env.open([0], threads=1)
    extra_step = pool._pool.step

    def paying(*args):
        # Games seldom pay in the step of FIRE. This one does, and in a reset too.
        result = extra_step(*args)
        result[-1]["reward"] += 100
        return result

    pool._pool.step, env.open = paying, lambda *_, **__: pool
    steps = play(env, [0], random_actions(env, 300, 1))[1]
    np.testing.assert_array_equal(steps.info["reward"] >= 100, steps.terminated & ~steps.ended)
    np.testing.assert_array_equal(steps.info["reward"], steps.score)
    np.testing.assert_array_equal(steps.info["terminated"], steps.ended)
    assert steps.info["lives"][steps.ended].tolist() == [0] * steps.ended.sum() != []


def test_a_parameter_reaches_the_task():
    steps = first_episode(
        "HalfCheetah-v5", 1, time_limit=3, params={"ctrl_cost_weight": 2}, track=("reward_ctrl",)
    )
    # Six motors at full strength.
    np.testing.assert_allclose(steps.info["reward_ctrl"], -2 * 6)


@pytest.mark.parametrize(
    ("name", "options", "complaint"),
    [
        ("Hopper-v5", {"params": {"ctrl_cost_wieght": 1.0}}, "did you mean ctrl_cost_weight"),
        ("Hopper-v5", {"params": {"num_envs": 2}}, "use the setting num_envs"),
        ("Hopper-v5", {"params": {"seed": 2}}, "use seeds"),
        ("Hopper-v5", {"params": {"max_episode_steps": 2}}, "use time_limit"),
        ("Hopper-v5", {"params": {"terminate_when_unhealthy": 0.5}}, "like True"),
        ("Hopper-v5", {"params": {"frame_skip": 2.5}}, "like 4"),
        pytest.param(
            "Hopper-v5", {"params": {"xml_file": "none.xml"}}, "fails with", marks=pytest.mark.slow
        ),
        ("Pong-v5", {"params": {"episodic_life": True}}, "leave it out"),
        ("Highway-v0", {"params": {"duration": 9}}, "use time_limit"),
        ("Highway-v0", {"track": ("crash",)}, "it has crashed, speed; did you mean crashed"),
        ("MiniGrid-Empty-5x5-v0", {"track": ("agent_pos",)}, "no number or flag 'agent_pos'"),
        ("MiniGrid-Empty-5x5-v0", {"time_limit": 101}, "ends by itself after 100 steps"),
        ("CliffWalking-v1", {}, "no time limit"),
    ],
)
def test_bad_options_are_refused(name, options, complaint):
    with pytest.raises(InputError, match=complaint):
        envs.make(f"envpool/{name}", **options).try_out()


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("Go9x9-v1", "several players"),
        ("LqrLqr21-v1", "unbounded actions"),
        ("D1Basic-v1", "vizdoom"),
        ("Jumanji/Snake-v1", "second name"),
    ],
)
def test_an_id_that_cannot_be_used_is_not_listed(name, cause):
    assert name not in names()
    with pytest.raises(InputError, match=cause):
        envs.make(f"envpool/{name}")
