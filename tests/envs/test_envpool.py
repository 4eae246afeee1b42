import envpool
import jax
import numpy as np
import pytest

import ecjax
from ecjax import envs
from ecjax.envs.envpool_env import ATARI_PROTOCOL
from ecjax.store.checkpoints import PartCheckpoints
from ecjax.store.folder import Folder
from tests.helpers import saved, train, weights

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


def play_plain(name, seed, actions, **options):
    """One environment, with a wasted call after each end, as envpool has it."""
    pool = envpool.make_gymnasium(name, num_envs=1, seed=seed, **options)
    obs, steps = pool.reset()[0], []
    for action in actions[:, None]:
        final_obs, reward, terminated, truncated, info = pool.step(action)
        steps.append(
            [
                obs,
                final_obs,
                reward,
                terminated,
                truncated,
                info.get("reward", reward),
                info.get("terminated", terminated),
            ]
        )
        obs = pool.step(action)[0] if terminated[0] or truncated[0] else final_obs
    return [np.concatenate(column) for column in zip(*steps, strict=True)]


@pytest.mark.parametrize(
    ("name", "limit", "options"),
    [
        ("Hopper-v4", 20, {}),
        ("Breakout-v5", 170, ATARI_PROTOCOL),
        ("Qbert-v5", 330, ATARI_PROTOCOL),
    ],
    ids=["hopper", "breakout", "qbert"],
)
def test_the_adapter_gives_plain_envpools_frames_and_rewards(name, limit, options):
    env, seeds, rng = (
        envs.make(f"envpool/{name}", time_limit=limit),
        [5, -3],
        np.random.default_rng(0),
    )
    actions = (
        rng.integers(env.spec.num_actions, size=(1200, 2))
        if options
        else rng.uniform(-1, 1, (300, 2, 3))
    )
    first, ours = play(env, seeds, actions)
    acted_on = np.concatenate([first[None], ours.obs[:-1]])
    for index, seed in enumerate(seeds):
        plain = play_plain(name, seed, actions[:, index], max_episode_steps=limit, **options)
        obs, final_obs, reward, terminated, truncated, raw_reward, game_over = plain
        got = acted_on, ours.final_obs, ours.reward, ours.terminated, ours.score, ours.ended
        wanted = obs, final_obs, reward, terminated, raw_reward, truncated | (game_over != 0)
        for column, reference in zip(got, wanted, strict=True):
            np.testing.assert_array_equal(column[:, index], reference.astype(column.dtype))
    assert (ours.ended & ours.terminated).any()
    assert (ours.ended & ~ours.terminated).any()
    if options:
        assert (ours.terminated & ~ours.ended).any(), "a lost life is not a scored game"
        np.testing.assert_array_equal(ours.reward, np.sign(ours.score))
        # What the frame replay relies on.
        np.testing.assert_array_equal(ours.final_obs[:, :, :-1], acted_on[:, :, 1:])
        moved_on = np.all(ours.obs[:, :, :-1] == ours.final_obs[:, :, 1:], axis=(2, 3, 4))
        repeated = np.all(ours.obs == ours.obs[:, :, :1], axis=(2, 3, 4))
        assert moved_on[ours.terminated & ~ours.ended].all()
        assert repeated[ours.ended].all()
    if name == "Qbert-v5":
        assert ours.score.max() >= 25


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
    rows = PartCheckpoints(Folder("out"), 0).newest_complete().read("replay-0000")["0_0_0"][0]
    obs, terminated, next_obs = rows[:, :3], rows[:, 6], rows[:, 7:]
    continues = np.all(next_obs[:-1] == obs[1:], axis=1)
    assert np.flatnonzero(~continues).tolist() == [4, 9]
    assert not terminated.any()
    # The pendulum cannot turn far in one step, so no row jumps to a new start.
    assert np.abs(next_obs.view(np.float32) - obs.view(np.float32))[:, :2].max() < 0.25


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
        return PartCheckpoints(Folder("out"), 0).newest_complete().read("replay-0000")["0_0_0"]

    before, filled = frames(), saved("out", "memory.replay.size")["memory.replay.size"].min()
    assert filled > 122
    ecjax.resume("out", steps=242, progress=False)
    np.testing.assert_array_equal(frames()[:, :filled], before[:, :filled])
    assert ecjax.load_policy("out", 0)(np.zeros((3, 4, 84, 84))).shape == (3,)
