import time

import envpool
import jax
import numpy as np
import pytest

import ecjax
from ecjax import envs
from ecjax.envs.envpool_env import ATARI_PROTOCOL
from ecjax.store.folder import Folder
from ecjax.training import seeding
from tests.helpers import saved, saved_replay, train, weights

pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")
TINY_ATARI = {
    "env": "envpool/Breakout-v5",
    "criterion": "surrogate",
    "seeds": 1,
    "num_envs": 2,
    "conv": [[2, 8, 8]],
    "hidden": [],
    "batch_size": 4,
    "learning_starts": 20,
    "replay_size": 300,
    "test_episodes": 1,
    "time_limit": 100,
}


def play(env, seeds, actions):
    pool = env.open(seeds, threads=2)
    first, steps = pool.reset(), []
    for action in actions:
        pool.send(action)
        steps.append(pool.receive())
    pool.close()
    return first, jax.tree.map(lambda *each: np.stack(each), *steps)


def play_plain(name, seed, actions, fires, **options):
    """One environment, with a wasted call after each end, as envpool has it.

    The columns are the observation, the next, the reward, the termination, the score and the end.
    """
    pool = envpool.make_gymnasium(name, num_envs=1, seed=seed, **options)
    (obs, info), steps = pool.reset(), []
    for action in actions[:, None]:
        lives = info.get("lives", np.zeros(1))
        final_obs, reward, terminated, truncated, info = pool.step(action)
        following, score, ended = final_obs, info.get("reward", reward), terminated | truncated
        lost = info.get("lives", lives) < lives
        if fires and lost and not ended:
            following, _, over, truncated, info = pool.step(np.ones(1, int))
            score, ended = score + info["reward"], over | truncated
        if ended:
            following, *_, info = pool.step(action)
        steps.append([obs, final_obs, reward, terminated | lost, score, ended])
        obs = following
    return [np.concatenate(column) for column in zip(*steps, strict=True)]


@pytest.mark.parametrize(
    ("name", "limit", "options", "fires"),
    [
        ("Hopper-v4", 20, {}, False),
        ("Breakout-v5", 190, ATARI_PROTOCOL, True),
        ("Qbert-v5", 320, ATARI_PROTOCOL, True),
        ("Asterix-v5", 250, ATARI_PROTOCOL, False),
    ],
    ids=["hopper", "breakout", "qbert", "asterix"],
)
def test_the_adapter_gives_plain_envpools_frames_and_rewards(name, limit, options, fires):
    env, seeds = envs.make(f"envpool/{name}", time_limit=limit), [5, -3]
    rng = np.random.default_rng(0)
    actions = (
        rng.integers(env.spec.num_actions, size=(1200, 2))
        if options
        else rng.uniform(-1, 1, (300, 2, 3))
    )
    first, ours = play(env, seeds, actions)
    acted_on = np.concatenate([first[None], ours.obs[:-1]])
    for index, seed in enumerate(seeds):
        plain = play_plain(name, seed, actions[:, index], fires, max_episode_steps=limit, **options)
        if not options:
            # envpool calls a fall on the last step a time-out. The height and the angle tell.
            plain[3] = (plain[1][:, 0] <= 0.7) | (np.abs(plain[1][:, 1]) >= 0.2)
        got = acted_on, ours.final_obs, ours.reward, ours.terminated, ours.score, ours.ended
        for column, reference in zip(got, plain, strict=True):
            np.testing.assert_array_equal(column[:, index], reference.astype(column.dtype))
    assert (ours.ended & ours.terminated).any()
    assert (ours.ended & ~ours.terminated).any()
    if options:
        lost = ours.terminated & ~ours.ended
        assert lost.any(), "a lost life is not a scored game"
        np.testing.assert_array_equal(ours.reward[~lost], np.sign(ours.score[~lost]))
        # What the frame replay relies on.
        np.testing.assert_array_equal(ours.final_obs[:, :, :-1], acted_on[:, :, 1:])
        moved_on = np.all(ours.obs[:, :, :-1] == ours.final_obs[:, :, 1:], axis=(2, 3, 4))
        unmoved = np.all(ours.obs == ours.final_obs, axis=(2, 3, 4))
        repeated = np.all(ours.obs == ours.obs[:, :, :1], axis=(2, 3, 4))
        assert (moved_on if fires else unmoved)[lost].all()
        assert repeated[ours.ended].all()
    if name == "Qbert-v5":
        assert ours.score.max() >= 25


def test_a_games_score_is_the_one_in_the_consoles_memory():
    pool = envs.make("envpool/SpaceInvaders-v5").open([0], threads=1)
    receive, shown = pool._pool.recv, []

    def noting_the_score(*args, **options):
        result = receive(*args, **options)
        # Four decimal digits, in these two bytes.
        shown.append(int("{:02x}{:02x}".format(*result[-1]["ram"][0, [0x66, 0x68]])))
        return result

    pool._pool.recv = noting_the_score
    pool.reset()
    score, lives_lost = 0, 0
    for action in np.random.default_rng(0).integers(6, size=(5000, 1)):
        pool.send(action)
        step = pool.receive()
        score, lives_lost = score + step.score[0], lives_lost + step.terminated[0]
        if step.ended[0]:
            break
    assert (score, lives_lost) == (max(shown), 3)


def test_the_first_test_game_of_seed_0_repeats_under_sticky_actions():
    env = envs.make("envpool/Breakout-v5", sticky_actions=0.25)
    actions = np.random.default_rng(0).integers(4, size=(60, 2))
    seeds = [*seeding.testing_seeds(0, 1), *seeding.training_seeds(0, 1, 0)]
    first = play(env, seeds, actions)[1].obs
    # An emulator without a seed takes the time in seconds.
    time.sleep(1.1)
    np.testing.assert_array_equal(play(env, seeds, actions)[1].obs, first)


def test_sticky_actions_are_one_setting():
    actions = np.random.default_rng(0).integers(4, size=(40, 1))
    plain, sticky = (
        play(envs.make("envpool/Breakout-v5", sticky_actions=p), [0], actions)[1] for p in (0, 0.25)
    )
    assert (plain.obs != sticky.obs).any()


def test_limit_5_and_three_episodes_give_15_real_transitions():
    settings = {"criterion": "baseline", "seeds": 1, "rollout": 5, "replay_size": 20, "hidden": [4]}
    results = train("out", env="envpool/Pendulum-v1", time_limit=5, steps=15, **settings)
    assert results.metrics[["step", "episodes"]].iloc[-1].tolist() == [15, 3]
    assert saved("out", "memory.replay.size")["memory.replay.size"] == 15
    rows = saved_replay("out")[0, 0][0, :15]
    obs, terminated, next_obs = rows[:, :3], rows[:, 6], rows[:, 7:]
    continues = np.all(next_obs[:-1] == obs[1:], axis=1)
    assert np.flatnonzero(~continues).tolist() == [4, 9]
    assert not terminated.any()
    # The pendulum cannot turn far in one step, so no row jumps to a new start.
    assert np.abs(next_obs.view(np.float32) - obs.view(np.float32))[:, :2].max() < 0.25


@pytest.mark.slow
def test_runs_in_one_pool_do_not_touch_each_other():
    settings = {"env": "envpool/InvertedPendulum-v4", "criterion": "surrogate", "hidden": [8, 8]}
    settings |= {"steps": 600, "replay_size": 600, "block_size": 2, "log_every": 300}
    first = train("first", seeds=2, **settings).metrics
    second = train("second", seeds=2, seed_start=1, **settings).metrics
    np.testing.assert_array_equal(weights("first")[1], weights("second")[0])
    assert (weights("first")[0] != weights("first")[1]).any()
    scores = [
        rows.query("seed == 1")[["train_return", "test_return"]].to_numpy()
        for rows in (first, second)
    ]
    np.testing.assert_array_equal(*scores)


def test_an_atari_sweep_scores_whole_games_and_keeps_its_replay_on_resume():
    results = train("out", **TINY_ATARI, steps=240, log_every=240)
    # Each environment plays one game of 100 steps, losing several lives in it.
    assert results.metrics["episodes"].tolist() == [2]
    assert np.isfinite(results.metrics[["train_return", "test_return", "loss"]]).all(axis=None)
    assert Folder("out").read_manifest().environments[0]["details"]["episodic_life"]

    def frames():
        return saved_replay("out")[0, 0]

    before, filled = frames(), saved("out", "memory.replay.size")["memory.replay.size"].min()
    assert filled > 122
    ecjax.resume("out", steps=242, progress=False)
    np.testing.assert_array_equal(frames()[:, :filled], before[:, :filled])
    assert ecjax.load_policy("out", 0)(np.zeros((3, 4, 84, 84))).shape == (3,)
