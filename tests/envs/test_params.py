"""`env_params` and `track` on the JAX libraries, held against the libraries' own rollouts."""

import functools
import tomllib
from dataclasses import dataclass
from pathlib import Path

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ecjax import InputError, envs
from ecjax.config import parse
from ecjax.envs import Box, Discrete, JaxTask
from ecjax.planning.plan import make_plan
from ecjax.store.folder import Folder
from tests.helpers import compilations, train, train_small, weights


def variants(**settings):
    return make_plan(parse.from_table({"criterion": "baseline"} | settings)).variants


def test_a_swept_number_is_vmapped_recorded_and_gives_what_it_gives_alone():
    with compilations() as names:
        rows = train_small("both", seeds=1, env_params={"force_mag": [4, 10]}).metrics
    assert sum("chunk" in name for name in names) == 1
    assert len(Folder("both").read_manifest().parts) == 1
    assert rows.groupby("run")["env_params.force_mag"].first().tolist() == [4, 10]
    assert tomllib.loads(Path("both/config.toml").read_text())["env_params.force_mag"] == [4, 10]

    with compilations() as names:
        train_small("one", seeds=2, **dict([parse.assignment("env_params.force_mag=4")]))
    assert not any("chunk" in name for name in names)
    np.testing.assert_array_equal(weights("both")[0], weights("one")[0])
    assert not np.array_equal(*weights("both"))
    with pytest.raises(InputError, match=r"env_params.force_mag was \[4, 10\] and is now 5"):
        train_small("both", seeds=1, env_params={"force_mag": 5})


def test_each_run_steps_with_its_own_parameters_and_cart_poles_masses_follow():
    made = variants(env="gymnax/CartPole-v1", env_params={"length": [0.25, 2], "masscart": 3})
    assert made[0].env.generic is made[1].env.generic
    hparams = jax.tree.map(lambda *each: np.stack(each), *(v.env.hparams for v in made))
    env, keys = made[0].env.generic.with_hparams(hparams, 2), jax.random.split(jax.random.key(0), 4)
    state = env.reset(keys)[0]
    found = env.step(state, jnp.ones(4, jnp.int32), keys)[1].obs

    task, params = gymnax.make("CartPole-v1")
    for row, length in enumerate([0.25, 0.25, 2.0, 2.0]):
        own = params.replace(length=length, total_mass=3.1, polemass_length=0.1 * length)
        before = jax.tree.map(lambda x: x[row], state)  # noqa: B023
        np.testing.assert_allclose(found[row], task.step(keys[row], before, 1, own)[0], rtol=1e-5)


def test_a_parameter_that_moves_the_bounds_of_the_actions_moves_the_agents_too():
    made = variants(env="gymnax/Pendulum-v1", env_params={"max_torque": [1, 3]})
    assert [v.env.generic.spec.action_high for v in made] == [(1.0,), (3.0,)]


@dataclass(frozen=True)
class Row(JaxTask):
    size: int
    cells: int = 2
    gain: float = 1
    loud: bool = False
    action_space = Discrete(2)
    time_limit = 3

    @property
    def observation_space(self):
        return {"cells": Box(0, 9, (self.cells,)), "side": Discrete(2)}

    def reset(self, key):
        return jnp.zeros(self.size), {"cells": jnp.zeros(self.cells), "side": 0}

    def step(self, state, action, key):
        reward = self.gain * len(state) * (10 if self.loud else 1)
        return state, {"cells": jnp.ones(self.cells), "side": action}, reward, False, {}


def test_parameters_that_python_must_know_get_programs_of_their_own():
    params = {"size": 2, "cells": [1, 3], "gain": [0.5, 2], "loud": True}
    made = variants(env=Row, env_params=params)
    assert len({v.env.generic for v in made}) == 2
    settings = {"criterion": "baseline", "seeds": 1, "steps": 12, "hidden": [], "replay_size": 20}
    rows = train("out", env=Row, env_params=params | {"cells": 3}, **settings).metrics
    assert rows.groupby("env_params.gain")["test_return"].last().to_dict() == {0.5: 30, 2: 120}


def test_an_instance_keeps_what_was_added_to_it_but_not_what_it_has_cached():
    class Cached(Row):
        @functools.cached_property
        def double(self):
            return 2 * self.gain

        def step(self, state, action, key):
            return *super().step(state, action, key)[:2], self.double, False, {}

    task = Cached(size=1)
    task.time_limit = 8
    (variant,) = variants(env=task, env_params={"gain": 3})
    assert variant.env.spec.time_limit == 8
    assert variant.env.play_randomly(1)[1].reward.item() == 6


@pytest.mark.parametrize(
    ("env", "params", "message"),
    [
        ("gymnax/CartPole-v1", {"lenght": 1}, "no parameter 'lenght'; it has .*mean length"),
        ("gymnax/CartPole-v1", {"length": "long"}, "takes a number"),
        ("gymnax/CartPole-v1", {"length": float("nan")}, "give a finite number"),
        ("gymnax/CartPole-v1", {"max_steps_in_episode": 5}, "time_limit"),
        ("gymnax/CartPole-v1", 4, "env_params is a table"),
        ("brax/hopper", {"ctrl_cost": 1}, "did you mean ctrl_cost_weight"),
        ("brax/hopper", {"terminate_when_unhealthy": "no"}, "true or false"),
        ("playground/CheetahRun", {"sim_dtt": 1}, "did you mean sim_dt"),
        ("playground/CheetahRun", {"episode_length": 10}, "set time_limit"),
        ("grid/cliff", {"wind": 1}, "it has none"),
        (Row, {"size": 1, "cells": 1.5}, "a whole number"),
        (Row, {"size": 1, "cels": 1}, "did you mean cells"),
    ],
)
def test_bad_parameters_are_refused(env, params, message):
    with pytest.raises(InputError, match=message):
        variants(env=env, env_params=params)


def test_a_file_may_hold_them_as_a_table_and_in_cases_and_repeats_from_its_record():
    text = """env = ["gymnax/CartPole-v1", "gymnax/Acrobot-v1"]
        [[case]]
        when = { env = "gymnax/CartPole-v1" }
        env_params.gravity = 3
    """
    plan = make_plan(parse.from_text(text, "file"))
    again = make_plan(parse.from_table(plan.config.as_table()))
    for each in (plan, again):
        assert [v.settings.get("env_params.gravity") for v in each.variants] == [3] * 3 + [None] * 3
    table = parse.from_text("[env_params]\nlength = [4, 10]\nconfig.size = [[1, 2]]", "file")
    assert table.axes == {"env_params.length": (4, 10), "env_params.config.size": ((1, 2),)}


def assert_steps_as_its_library(env, bare, steps=4):
    """From the same start, with the arrays that the loop drops left out."""
    key, actions = jax.random.key(0)[None], jnp.full((1, bare.action_size), 0.5)
    state = jax.jit(env.reset)(key)[0]
    own = jax.tree.map(lambda x: x[0], state.sim)
    ours, theirs = jax.jit(lambda s: env.step(s, actions, key, restart=False)), jax.jit(bare.step)
    for _ in range(steps):
        (state, outcome), own = ours(env.essentials(state)), theirs(own, actions[0])
        np.testing.assert_allclose(outcome.obs[0], own.obs, rtol=1e-3, atol=1e-4)
        assert outcome.reward[0] == pytest.approx(float(own.reward), rel=1e-3)
        for name in env.tracked:
            assert outcome.info[name][0] == pytest.approx(float(own.metrics[name]), rel=1e-3) != 0
    return outcome


@pytest.mark.slow
def test_brax_takes_its_keywords_and_reports_its_metrics():
    from brax.envs import get_environment

    params, track = {"ctrl_cost_weight": 2}, ("reward_ctrl", "x_velocity")
    env = envs.make("brax/hopper", params=params, backend="spring", track=track)
    outcome = assert_steps_as_its_library(
        env, get_environment("hopper", backend="spring", **params)
    )
    assert outcome.info["reward_ctrl"][0] == -2 * 3 * 0.5**2


def test_playground_takes_its_config_and_reports_its_metrics():
    from mujoco_playground import registry

    params, track = {"ctrl_dt": 0.02}, ("reward/upright", "reward/small_control")
    env = envs.make("playground/CartpoleBalance", params=params, time_limit=4, track=track)
    bare = registry.load("CartpoleBalance", config_overrides=params | {"impl": "jax"})
    outcome = assert_steps_as_its_library(env, bare)
    assert outcome.ended[0] and not outcome.terminated[0]


@pytest.mark.slow
def test_playgrounds_warp_physics_trains_as_its_jax_physics_does():
    settings = {"criterion": "baseline", "seeds": 1, "steps": 300, "time_limit": 3}
    settings |= {"replay_size": 500, "env_params": {"impl": ["jax", "warp"]}}
    rows = train("out", env="playground/CartpoleBalance", **settings).metrics
    last = rows.groupby("env_params.impl")[["train_return", "test_return", "episodes"]].last()
    np.testing.assert_allclose(last.loc["warp"], last.loc["jax"], rtol=1e-3)
