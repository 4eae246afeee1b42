from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ecjax import envs
from ecjax.exploration import greedy_policy
from ecjax.store.folder import Folder
from ecjax.training import counters, loop, program, seeding
from tests import probes
from tests.helpers import (
    SMALL,
    assert_same_metrics,
    compilations,
    finish,
    first_block,
    flags,
    lower_chunk,
    memory_for_one_small_block,
    saved,
    start,
    trace_chunk,
    train,
    train_small,
    weights,
)


def test_a_run_depends_only_on_its_own_settings_and_seed():
    train_small("alone", alpha=0.3)
    # Other neighbours, another place in the block, and other testing, logging and saving.
    train_small(
        "among",
        alpha=[0.9, 0.3],
        criterion=["surrogate", "expected"],
        seed_start=1,
        seeds=3,
        test_every=100,
        log_every=70,
        checkpoint_seconds=0.01,
    )
    alone, among = weights("alone"), weights("among")
    np.testing.assert_array_equal(alone[1:], among[9:])
    assert len(np.unique(among, axis=0)) == 12


def test_the_same_sweep_gives_the_same_metrics():
    train_small("first")
    train_small("second")
    assert_same_metrics("first", "second")


def test_other_block_sizes_agree_over_the_first_hundred_updates():
    for size in (1, 2):
        results = train_small(f"size{size}", block_size=size, steps=440)
    assert results.metrics["updates"].max() == 100
    np.testing.assert_allclose(weights("size1"), weights("size2"), atol=1e-5)


def test_without_noise_the_three_criteria_coincide():
    train_small("out", criterion=["baseline", "expected", "surrogate"], alpha=0)
    baseline, expected, surrogate = weights("out").reshape(3, 4, -1)
    np.testing.assert_array_equal(baseline, expected)
    np.testing.assert_array_equal(baseline, surrogate)


def test_counts_are_exact_when_periods_do_not_divide():
    settings = {"num_envs": 7, "update_every": 4, "target_every": 501, "learning_starts": 0}
    # 2,009 steps earn 502 updates. The fourth copy falls on the 501st, which ends step 2,004.
    results = train_small("out", **settings, steps=2005, test_episodes=0, log_every=1000)
    assert results.metrics["step"].unique().tolist() == [1001, 2002, 2009]
    assert results.metrics["updates"].unique().tolist() == [250, 500, 502]
    block = first_block(**SMALL | settings | {"steps": 2005, "test_episodes": 0})
    while not block.finished:
        block.advance(lambda: False, lambda: 0.0)
    assert block.state.learner.agent.target_phase == 502 * 4 - 4 * 501


def test_counters_keep_rising_past_two_billion_steps():
    block = first_block(**SMALL | {"steps": 2**33, "log_every": 2**31 + 400, "test_every": 2**33})
    block.advance(lambda: False, lambda: 0.0)
    block.cycle = 2**31 // 4 - 100
    near_the_top = jnp.full(2, loop.LAST_COUNTED_STEP - 8, jnp.int32)
    block.state = block.state._replace(actor=block.state.actor._replace(step=near_the_top))
    while not block.rows:
        block.advance(lambda: False, lambda: 0.0)
    assert block.rows[0]["step"].tolist() == [2**31 + 400] * 2
    assert np.all(block.state.actor.step == loop.LAST_COUNTED_STEP)


def test_one_compilation_per_group_and_none_when_only_numbers_change():
    with compilations() as compiled:
        train_small("first", batch_size=[5, 6], alpha=[0.1, 0.2], learning_rate=[1e-3, 1e-4])
        assert compiled.count("jit(chunk)") == compiled.count("jit(play_on_device)") == 2
        compiled.clear()
        train_small("second", batch_size=5, alpha=0.7, gamma=0.5, criterion="surrogate", steps=999)
        assert compiled == []


@pytest.mark.parametrize(
    "settings",
    [
        {"env": "gymnax/Breakout-MinAtar", "hidden": [8]},
        {
            "env": "gymnax/Pendulum-v1",
            "agent": "td3",
            "hidden": [8],
            "n_step": 3,
            "prioritized": True,
            "rollout": 4,
        },
    ],
    ids=["ddqn", "td3"],
)
def test_a_chunk_copies_no_replay_and_calls_no_host(settings):
    block = first_block(criterion="expected", seeds=2, block_size=2, replay_size=10**6, **settings)
    # Less than any array that has a word for each slot.
    assert trace_chunk(block).lower().compile().memory_analysis().temp_size_in_bytes < 2 * 4 * 10**6
    for platform in ("cuda", "tpu"):
        assert "callback" not in lower_chunk(block, platform)


def test_pqn_and_tabular_chunks_lower_for_accelerators():
    for agent, env in [("pqn", "gymnax/Breakout-MinAtar"), ("tabular", "grid/t-cliff")]:
        block = first_block(env=env, agent=agent, criterion="surrogate")
        for platform in ("cuda", "tpu"):
            assert "callback" not in lower_chunk(block, platform)


def test_test_episodes_are_played_to_their_ends():
    # The first episodes to finish would score 1, and all of them together 10.5.
    settings = {"criterion": "baseline", "seeds": 2, "hidden": [], "test_episodes": 2000}
    results = train("out", env=probes.Uneven(probes.two()), steps=400, log_every=400, **settings)
    np.testing.assert_allclose(results.metrics["test_return"], 10.5, atol=0.7)


def test_testing_uses_the_test_noise():
    settings = {"criterion": "expected", "seeds": 1, "steps": 200_000, "test_episodes": 4000}
    results = train(
        "out",
        env="grid/cliff",
        agent="tabular",
        time_limit=1,
        test_alpha=[0, 0.4],
        log_every=10**6,
        **settings,
    )
    # One step from the start: the noise walks into the cliff one time in four.
    np.testing.assert_allclose(results.summary()["test_return"], [-1, -1 - 0.1 * 99], atol=1.5)


def test_saturated_actions_reach_the_tasks_bounds():
    settings = {"criterion": "baseline", "seeds": 1, "hidden": [4], "replay_size": 200}
    train(
        "out",
        env=probes.Echo(probes.box(2.0, 6.0)),
        sigma=1e9,
        steps=200,
        test_episodes=0,
        **settings,
    )
    returns = saved("out", "counts.recent_sums")["counts.recent_sums"][..., 0]
    assert set(returns.ravel().tolist()) == {2.0, 6.0}


def test_train_return_is_the_mean_of_the_last_whole_episodes():
    rng = np.random.default_rng(0)
    counts, running, whole = counters.init(5, 4, ()), np.zeros(5), []
    for _ in range(6):
        score, ended = rng.integers(9, size=(3, 5)).astype(np.float32), rng.random((3, 5)) < 0.4
        counts = counters.add_steps(counts, np.stack([score] * 3, -1), ended, None)
        for step_score, step_ended in zip(score, ended, strict=True):
            running += step_score
            whole += running[step_ended].tolist()
            running[step_ended] = 0
        assert sorted(counts.recent_sums[: counts.filled, 0].tolist()) == sorted(whole[-4:])


def test_a_diverged_run_is_marked_and_its_neighbours_are_untouched():
    train_small("healthy", seeds=1, learning_rate=[1e-3, 2e-3])
    results = train_small("mixed", seeds=1, learning_rate=[1e-3, 1e30])
    np.testing.assert_array_equal(weights("healthy")[0], weights("mixed")[0])
    rows = results.metrics.set_index("run")
    assert rows.loc[0, "failed_step"].isna().all()
    # The first update, at step 44, throws the weights out; the second overflows.
    assert (rows.loc[1, "failed_step"] == 48).all()
    assert rows.loc[1, ["train_return", "test_return"]].isna().all(axis=None)
    assert "1 run(s) diverged and have no score: 1 at step 48" in str(results)


def test_a_mean_says_when_it_lacks_a_failed_run():
    settings = {"criterion": "baseline", "seeds": 8, "alpha": 1, "num_envs": 1, "hidden": []}
    results = train(
        "out",
        env=probes.Poisoned(probes.two()),
        steps=40,
        time_limit=35,
        test_episodes=0,
        **settings,
    )
    failed = results.metrics.groupby("run")["failed_step"].last().dropna()
    assert 0 < len(failed) < 8
    assert (failed == 30).all()
    assert f"(n={8 - len(failed)})" in str(results)


@pytest.mark.parametrize("env", ["gymnax/CartPole-v1", "envpool/CartPole-v1"])
def test_replay_on_the_host_gives_the_same_learning(env):
    add_ons = {"prioritized": True, "n_step": 2} if "envpool" in env else {}
    train_small("device", env=env, steps=440, **add_ons)
    train_small("host", env=env, steps=440, replay_location="host", **add_ons)
    np.testing.assert_allclose(weights("device"), weights("host"), atol=1e-5)


def test_overlapped_learning_lags_by_one_rollout_and_repeats():
    for name in ("first", "second"):
        results = train_small(
            name, env="envpool/CartPole-v1", overlap=True, steps=440, prioritized=True, n_step=2
        )
    assert results.metrics["updates"].max() == 99
    np.testing.assert_array_equal(weights("first"), weights("second"))


def test_a_sweep_larger_than_memory_runs_in_waves():
    whole = train_small("whole", seeds=6)
    waves = train_small("waves", seeds=6, memory_gb=memory_for_one_small_block())
    assert_same_metrics(whole.folder, waves.folder)
    seconds = waves.metrics.groupby(waves.metrics["run"] // 2)["seconds"]
    assert (seconds.min().to_numpy()[1:] >= seconds.max().to_numpy()[:-1]).all()


def test_shards_and_added_seeds_are_parts_of_the_whole():
    train_small("whole", seeds=6)
    shards = [train_small(f"shard{i}", seeds=6, shard=f"{i}/3") for i in range(3)]
    assert [sorted(set(shard.metrics["run"])) for shard in shards] == [[0, 1], [2, 3], [4, 5]]
    np.testing.assert_array_equal(
        np.concatenate([weights(s.folder) for s in shards]), weights("whole")
    )


@pytest.mark.usefixtures("optimized")
def test_a_loop_small_enough_for_xla_to_make_one_kernel_of_runs():
    Path("two-cells.txt").write_text("SG\n")
    task = {"env": "grid/two-cells.txt", "agent": "tabular", "criterion": "baseline"}
    results = train("out", **task, seeds=1, rollout=2, steps=200, log_every=200)
    assert results.metrics["test_return"].iloc[-1] == 1


def test_a_block_keeps_its_program_however_many_others_are_made():
    block = first_block(**SMALL)
    for size in range(100, 101 + program.program_for.cache_info().maxsize):
        block.group.program(size)
    assert block.group.program(block.part.block_size) is block.program


def test_a_sweep_runs_with_64_bit_types_switched_on():
    arguments = ["train", *flags(SMALL | {"steps": 200}), "--out", "out"]
    finish(start(*arguments, env={"JAX_ENABLE_X64": "1"}))
    assert weights("out").std() > 0


def test_simulators_share_no_seed():
    seeds = [
        value
        for seed in [*range(200), 20_240_101]
        for values in (
            seeding.training_seeds(seed, 64, 0),
            seeding.training_seeds(seed, 64, 777),
            seeding.testing_seeds(seed, 64),
        )
        for value in values
    ]
    assert len(set(seeds)) == len(seeds)
    assert all(-(2**31) <= value < 2**31 for value in seeds)


def test_a_grids_discounts_share_a_program_and_keep_their_own_rewards_and_gaps():
    Path("map.txt").write_text("Sg\nCG")
    settings = {"env": "grid/map.txt", "agent": "tabular", "criterion": "expected", "seeds": 1}
    settings |= {"steps": 300, "log_every": 300, "block_size": 2, "time_limit": 20}
    with compilations() as names:
        both = train("both", gamma=[0.5, 0.9], **settings).metrics
    assert sum("chunk" in name for name in names) == 1
    assert len(Folder("both").read_manifest().parts) == 1
    for (_, row), gamma in zip(both.iterrows(), (0.5, 0.9), strict=True):
        env = envs.make("grid/map.txt", gamma=gamma, time_limit=20)
        table = saved("both", "learner.agent.q")["learner.agent.q"][row["run"]]
        assert row["gap_greedy"] == pytest.approx(
            env.exact_gap(np.asarray(greedy_policy(table))), abs=1e-7
        )
        state, _ = env.reset(jax.random.split(jax.random.key(0), 4))
        wanted = env.step(state, np.arange(4), None)[1].reward
        assert pytest.approx(0.01 * (1 - gamma)) in wanted.tolist()
        hparams = {"the rest reward": np.float32([env.hparams["the rest reward"]])}
        generic = env.generic.with_hparams(hparams, 4).step(state, np.arange(4), None)[1]
        np.testing.assert_array_equal(generic.reward, wanted)


def test_noise_on_the_choice_falls_in_a_line_and_adds_to_sigma():
    settings = {"env": probes.Squared(probes.box()), "criterion": "surrogate", "seeds": 1}
    settings |= {"num_envs": 4000, "rollout": 1, "steps": 20_000, "log_every": 4000, "hidden": [4]}
    settings |= {"train_episodes": 4000, "learning_starts": 10**6, "update_every": 4000}
    settings |= {"warmup_steps": 0, "test_episodes": 0, "sigma": 0.1, "explore_sigma": 0.25}
    rows = train("out", **settings, explore_sigma_steps=12_000, explore_sigma_final=0.1).metrics
    wanted = 0.1**2 + np.array([0.25, 0.2, 0.15, 0.1, 0.1]) ** 2
    np.testing.assert_allclose(rows["train_return"], wanted, rtol=0.07)
