"""Optimisers and schedules, seen through an agent whose loss has the slope 1."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ecjax
from ecjax import agents
from tests.helpers import SMALL, assert_same_sweep, saved, train


class Slope(NamedTuple):
    weight: Any
    opt_state: Any


def build(setup):
    optimizer = setup.optimizer(setup.settings.learning_rate)

    def update(state, batch, key):
        change, opt_state = optimizer.update(jnp.ones(1), state.opt_state, state.weight)
        return Slope(state.weight + change, opt_state), {"step_size": -change[0]}

    def policy(state, obs, key=None):
        return jnp.zeros((len(obs), *(() if setup.spec.num_actions else (1,))), dtype)

    def init(key, obs):
        return Slope(jnp.ones(1), optimizer.init(jnp.ones(1)))

    dtype = jnp.int32 if setup.spec.num_actions else jnp.float32
    return agents.Agent(init, setup.acting(policy), update, policy)


SLOPE = agents.Definition(
    "slope", build, actions="discrete", learns_from="rollouts", metrics=("step_size",)
)
TEN_UPDATES = {"env": "gymnax/CartPole-v1", "agent": f"{__name__}:SLOPE", "criterion": "expected"}
TEN_UPDATES |= {"seeds": 1, "steps": 100, "num_envs": 2, "rollout": 5, "log_every": 10}
TEN_UPDATES |= {"test_episodes": 0}


def step_sizes(out, **settings):
    return train(out, **TEN_UPDATES | settings).metrics["step_size"].to_numpy().reshape(-1, 10)


@pytest.mark.parametrize(
    ("name", "schedule"),
    [
        ("linear", lambda rate: optax.linear_schedule(rate, rate / 4, 8)),
        ("cosine", lambda rate: optax.cosine_decay_schedule(rate, 8, alpha=0.25)),
    ],
)
def test_swept_rates_follow_optaxs_own_schedules(name, schedule):
    settings = {"rate_schedule": name, "decay_steps": 80, "decay_final": 0.25}
    found = step_sizes("out", optimizer="sgd", learning_rate=[0.1, 0.3], **settings)
    wanted = [schedule(rate)(jnp.arange(10)) for rate in (0.1, 0.3)]
    np.testing.assert_allclose(found, wanted, rtol=1e-5)


def test_a_schedule_spans_the_run_by_default_and_goes_on_where_it_stopped():
    settings = TEN_UPDATES | {"optimizer": "sgd", "learning_rate": 1, "rate_schedule": "linear"}
    np.testing.assert_allclose(step_sizes("whole", **settings)[0], np.arange(10, 0, -1) / 10, 1e-5)
    train("halves", **settings | {"steps": 50, "decay_steps": 100})
    ecjax.resume("halves", steps=100, progress=False)
    assert_same_sweep("whole", "halves")


def test_a_function_of_the_rate_gets_each_runs_rate_after_clipping():
    decaying = functools.partial(optax.sgd, momentum=0.5)
    found = step_sizes("out", optimizer=decaying, learning_rate=[1, 2], max_grad_norm=0.25)
    one = 0.25 * (2 - 0.5 ** np.arange(10))
    np.testing.assert_allclose(found, [one, 2 * one], rtol=1e-5)


@pytest.mark.parametrize(
    "name",
    [
        "noisy_sgd_with_its_key",
        *(pytest.param(n, marks=pytest.mark.slow) for n in ("adafactor", "lbfgs", "muon", "lion")),
        "polyak_sgd",
    ],
)
@pytest.mark.slow
def test_optimisers_with_unusual_state_or_needs_train_and_resume(name):
    optimizer = f"{__name__}:{name}" if name in globals() else name
    settings = SMALL | {"optimizer": optimizer, "seeds": 2, "steps": 400}
    assert np.isfinite(train("whole", **settings).metrics["loss"]).all()
    train("halves", **settings | {"steps": 200})
    before = saved("halves", "learner.agent.params")
    ecjax.resume("halves", steps=400, progress=False)
    after = saved("halves", "learner.agent.params")
    np.testing.assert_equal(after, saved("whole", "learner.agent.params"))
    # L-BFGS stalls on batches that change, as the manual says.
    assert name == "lbfgs" or all(np.any(before[key] != after[key]) for key in after)


def noisy_sgd_with_its_key(rate):
    return optax.noisy_sgd(rate, key=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer": "adamww"}, "did you mean adamw"),
        ({"optimizer": optax.adam(1e-3)}, "has a learning rate already"),
        ({"optimizer": lambda rate: optax.adam(1e-3), "learning_rate": [1, 2]}, "ignores the rate"),
        ({"optimizer": "sgd", "adam_eps": 0.1}, "adam_eps applies only to"),
        ({"decay_final": 0.1}, "applies only to agents with networks, with a rate schedule"),
        (
            {"optimizer": optax.inject_hyperparams(optax.sgd), "rate_schedule": "linear"},
            "would not follow rate_schedule",
        ),
    ],
)
def test_what_would_be_ignored_is_refused(settings, message):
    with pytest.raises(ecjax.InputError, match=message):
        train("out", **SMALL | settings)
