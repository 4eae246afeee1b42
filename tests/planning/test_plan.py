import re
import tomllib
from pathlib import Path

import pytest
import tomli_w

from ecjax import InputError
from ecjax.config import parse
from ecjax.planning import forecast, hardware, layout
from ecjax.planning.plan import make_plan
from tests.helpers import ROOT

EXPERIMENTS = sorted(
    [*ROOT.glob("experiments/*.toml"), *ROOT.glob("experiments/benchmarks/*.toml")]
)


def plan_of(**settings):
    return make_plan(parse.from_table(settings))


@pytest.mark.parametrize(
    "settings",
    [
        {"env": "gymnax/CartPole-v1", "steps": [1000, 5000], "hidden": [[8], [8, 8], []]},
        {
            "env": ["gymnax/Breakout-MinAtar", "gymnax/Pendulum-v1"],
            "alpha": [0.1, 0.2],
            "sigma": 0.3,
        },
        {"env": "gymnax/Reacher-misc", "sigma": [[0.1, 0.2]], "shard": "1/2"},
        {"env": "gymnax/Reacher-misc", "sigma": [0.1, [0.1, 0.2]]},
        {"env": "grid/t-cliff", "agent": ["ddqn", "tabular"], "alpha": ["map", 0.1]},
        {
            "env": ["gymnax/CartPole-v1", "gymnax/Acrobot-v1"],
            "case": [{"when": {"env": "gymnax/Acrobot-v1"}, "base_policy": [0.5, 0, 0.5]}],
        },
    ],
)
def test_the_resolved_configuration_repeats_the_sweep(settings):
    plan = plan_of(**settings)
    written = tomllib.loads(tomli_w.dumps(plan.config.as_table()))
    again = make_plan(parse.from_table(written))
    assert [v.settings for v in again.variants] == [v.settings for v in plan.variants]
    assert again.config.as_table() == written
    assert again.runs == plan.runs


def test_an_axis_multiplies_only_the_runs_that_it_applies_to():
    plan = plan_of(env="gymnax/CartPole-v1", surrogate_label=["chosen", "greedy"], seeds=2)
    labels = [(v.settings["criterion"], v.settings.get("surrogate_label")) for v in plan.variants]
    assert labels == [
        ("baseline", None),
        ("expected", None),
        ("surrogate", "chosen"),
        ("surrogate", "greedy"),
    ]


def test_numbers_share_a_group_and_shapes_split_it():
    plan = plan_of(
        env="gymnax/CartPole-v1", alpha=[0.1, 0.2], gamma=[0.9, 0.99], batch_size=[8, 16]
    )
    groups = layout.runs_by_group(layout.find_groups(plan))
    assert [len(runs) for _, runs in groups] == [60, 60]


def test_the_defaults_for_bodies_are_the_papers_settings():
    settings = plan_of(env="envpool/Hopper-v4", criterion="expected").variants[0].settings
    paper = {
        "sigma": 0.2,
        "hidden": (64, 64),
        "layer_norm": True,
        "actor_learning_rate": 1e-4,
        "learning_rate": 1e-3,
        "weight_penalty": 0.01,
        "batch_size": 64,
        "replay_size": 10**6,
        "gamma": 0.99,
        "tau": 0.01,
        "normalize_obs": True,
        "num_envs": 1,
        "rollout": 100,
        "update_every": 2,
        "warmup_steps": 0,
        "noise_samples": 10,
        "test_sigma": 0,
    }
    assert {name: settings[name] for name in paper} == paper


@pytest.mark.parametrize(
    "file",
    [
        pytest.param(
            f, marks=[pytest.mark.slow] * bool(re.search("brax|mjx|suites", f.stem)), id=f.stem
        )
        for f in EXPERIMENTS
    ],
)
def test_every_experiment_file_plans(file):
    # A card works on two blocks at a time.
    waves = {
        "table1": 3,
        "table2": 6,
        "table2_brax": 7,
        "figure1": 2,
        "brax_bodies": 4,
        "brax_envs": 2,
        "suites": 3,
    }.get(file.stem, 1)
    assert f"Waves: {waves}" in forecast.describe(parse.combine(file, {}), device_gb=80)


def parts_on_a_card(gigabytes, **settings):
    plan = plan_of(criterion="surrogate", **settings)
    card = hardware.Hardware(True, 1, 1, 16, int(gigabytes * 1e9), 500 * 10**9)
    return layout.lay_out(plan, layout.find_groups(plan), card)


def test_replay_moves_to_the_host_only_when_it_does_not_fit():
    atari = {"env": "envpool/Breakout-v5", "seeds": 10}
    (fits,) = parts_on_a_card(40, **atari, replay_size=10**5)
    (too_large,) = parts_on_a_card(40, **atari, replay_size=10**6)
    (vectors,) = parts_on_a_card(40, env="envpool/Humanoid-v4", seeds=30)
    assert (fits.host_replay, too_large.host_replay, vectors.host_replay) == (False, True, True)
    # Two blocks, so that one emulates while the other learns. That needs no lag.
    assert [len(block) for block in too_large.blocks] == [5, 5]
    assert not too_large.overlap


def test_brax_spreads_the_papers_cycle_over_many_environments():
    def shape(**given):
        settings = (
            plan_of(env="brax/inverted_pendulum", backend="spring", **given).variants[0].settings
        )
        return settings["num_envs"], settings["rollout"], settings["update_every"]

    assert shape() == (50, 2, 2)
    assert shape(agent="td3") == (50, 2, 1)
    assert shape(num_envs=1) == shape(rollout=100) == (1, 100, 2)
    assert shape(num_envs=4096) == (4096, 1, 2)


@pytest.mark.parametrize(
    ("groups", "sizes"), [(1, [2, 2, 2, 2]), (3, [4, 4, 8, 8]), (4, [8] * 4), (6, [8] * 6)]
)
def test_a_group_is_split_only_to_use_idle_cards(groups, sizes):
    batches = list(range(1, groups + 1))
    plan = plan_of(env="gymnax/CartPole-v1", criterion="baseline", seeds=8, batch_size=batches)
    cards = hardware.Hardware(True, 2, 2, 16, 10**10, 10**11)
    parts = layout.lay_out(plan, layout.find_groups(plan), cards)
    assert [len(part.runs) for part in parts] == [part.block_size for part in parts] == sizes


def test_a_tpus_padding_is_allowed_for():
    plan = plan_of(env="gymnax/Pendulum-v1", criterion="surrogate", seeds=100)
    groups = layout.find_groups(plan)
    # A row of 10 words takes 128.
    assert groups[0].footprint(padded=True).replay == pytest.approx(100_000 * 128 * 4, rel=1e-4)
    for pads, size in [(False, 100), (True, 17)]:
        device = hardware.Hardware(True, 1, 1, 16, 10**9, 10**11, pads=pads)
        assert layout.lay_out(plan, groups, device)[0].block_size == size


def test_planning_respects_the_share_of_a_card_that_jax_grants(monkeypatch):
    config = parse.from_table({"env": "gymnax/CartPole-v1"})
    assert "54.0GB usable" in forecast.describe(config, device_gb=80)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", ".5")
    assert "36.0GB usable" in forecast.describe(config, device_gb=80)


def test_working_memory_counts_the_layers_outputs():
    wide = {"hidden": [256, 256], "noise_samples": 100, "batch_size": 256, "layer_norm": False}
    plan = plan_of(env="gymnax/Pendulum-v1", criterion="expected", replay_size=100, **wide)
    need = layout.find_groups(plan)[0].need(1, False, hardware.detect())
    assert need.working > 100 * 256 * 256 * 4 > need.held


def test_a_run_that_cannot_fit_is_refused_with_its_size():
    with pytest.raises(InputError, match=r"a single run needs 7,08\d,\d\d\d,\d\d\d,\d\d\d bytes"):
        parts_on_a_card(40, env="envpool/Breakout-v5", replay_size=10**9)


def test_a_dry_run_counts_waves_and_writes_nothing():
    config = parse.from_table(
        {"env": "gymnax/Pendulum-v1", "seeds": 10_000, "criterion": "surrogate"}
    )
    # 10,000 replays of 100,000 rows of 40 bytes, with 10.8 GB usable.
    assert "Waves: 4" in forecast.describe(config, device_gb=16)
    assert "Waves: 1" in forecast.describe(config, device_gb=16, devices=4)
    assert not any(Path().iterdir())


def test_cores_follow_the_jobs_allocation(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    assert hardware.detect().workers == 1
