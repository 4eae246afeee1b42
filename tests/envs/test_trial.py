"""Tasks and networks that would be misread: each is either read rightly or refused in one line."""

import importlib.util
import itertools
import random
from pathlib import Path

import flax.linen as nn
import gymnasium
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import struct
from gymnax.environments import spaces
from gymnax.wrappers.purerl import FlattenObservationWrapper, GymnaxWrapper

from ecjax import InputError, agents, envs
from ecjax.exploration import Action
from tests import probes
from tests.helpers import assert_same_sweep, train

pytestmark = pytest.mark.filterwarnings("ignore:.*WARN")
TABLE = {"agent": "tabular", "criterion": "expected", "seeds": 2, "steps": 60, "log_every": 30}
numbers = itertools.count()


class Plain(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Discrete(2), gymnasium.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 1, self.reward(), False, False, {}

    def reward(self):
        return 1.0


def task(**members):
    name = f"Trial{next(numbers)}-v0"
    gymnasium.register(name, type("Task", (Plain,), members), max_episode_steps=5)
    return f"gymnasium/{name}"


def showing(space, obs):
    members = {"observation_space": space, "reset": lambda self, seed=None, options=None: (obs, {})}
    return task(step=lambda self, action: (obs, 0.0, False, False, {}), **members)


class Scaled(GymnaxWrapper):
    def reset(self, key, params):
        obs, state = self._env.reset(key, params)
        return 10 * obs, state

    def step(self, *inputs):
        obs, *rest = self._env.step(*inputs)
        return 10 * obs, *rest


class Fractions(probes.Endless):
    def seen(self, time):
        return jnp.full(1, 0.5)

    def observation_space(self, params):
        return spaces.Box(0, 255, (1,), jnp.uint8)


@struct.dataclass
class BareParameters:
    wind: float = 0.0


class Dropping(nn.Module):
    @nn.compact
    def __call__(self, obs):
        return nn.Dropout(0.5, deterministic=False)(nn.Dense(2)(obs))


class Normalizing(nn.Module):
    @nn.compact
    def __call__(self, obs):
        return nn.BatchNorm(use_running_average=False)(nn.Dense(2)(obs))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": task(reset=lambda self: (0, {}))}, "TypeError: .*unexpected keyword argument"),
        ({"env": task(step=lambda self, a: (0, 0.0, False, {}))}, "failed in a short trial"),
        ({"env": task(reward=lambda self: 1 / 0)}, r"at test_trial.py:\d+, with ZeroDivisionError"),
        ({"env": task(reward=lambda self: np.ones(2))}, "failed in a short trial"),
        ({"env": showing(gymnasium.spaces.Discrete(2), 2)}, "outside the declared 0 to 1"),
        ({"env": showing(gymnasium.spaces.Box(0, 1, (3,)), np.zeros(1))}, r"\(1,\) but declares"),
        ({"env": showing(gymnasium.spaces.Box(0, 9, (1,), np.uint8), np.array([0.5]))}, "uint8"),
        ({"env": Scaled(gymnax.make("CartPole-v1")[0])}, "make its wrapper change both"),
        ({"env": Fractions(probes.two())}, "uint8, their declared type"),
        ({"env": (probes.Endless(probes.two()), BareParameters())}, "no max_steps_in_episode"),
        ({"env": lambda: 1 / 0}, "ZeroDivisionError"),
        ({"env": "gymnax/CartPole-v1", "network": Dropping()}, "draws random numbers"),
        ({"env": "gymnax/CartPole-v1", "network": Normalizing()}, "changes its own variables"),
        ({"env": probes.Echo(probes.box()), "sigma": optax.linear_schedule(1, 0, 9)}, "schedule"),
        ({"env": "grid/cliff", "alpha": lambda step: 1 / (1 + step)}, "schedule"),
    ],
)
def test_the_trial_names_the_fault_before_anything_is_written(settings, message):
    with pytest.raises(InputError, match=message) as refusal:
        train("out", **settings)
    assert "\n" not in str(refusal.value)
    assert not Path("out").exists()


def test_a_reward_in_an_array_and_an_info_that_varies():
    def step(self, action):
        info = {"contacts": np.zeros(self.np_random.integers(5))}
        return 1, np.array([2.0]), np.array([False]), False, info

    assert train("out", env=task(step=step), **TABLE).summary()["test_return"][0] == 10


@pytest.mark.parametrize(
    "reward",
    [lambda self: np.random.normal(), lambda self: random.random(), lambda s: s.np_random.random()],
    ids=["numpy", "python", "seed not passed on"],
)
def test_a_seed_fixes_a_task_that_draws_from_a_global_generator(reward):
    env = task(reward=reward)
    np.random.seed(1)
    results = train("first", env=env, **TABLE)
    assert np.random.random() == np.random.RandomState(1).random(), "the user's stream is kept"
    train("second", env=env, **TABLE)
    assert_same_sweep("first", "second")
    assert results.summary()["train_return_ci"][0] > 0
    assert "paired by seed" in " ".join(str(results).split())


def test_a_task_that_ignores_its_seed_is_not_called_paired():
    env = task(reward=lambda self: np.random.default_rng().random())
    text = " ".join(str(train("out", env=env, **TABLE)).split())
    assert "paired by seed" not in text
    assert "ignores its seed" in text


def test_gymnaxs_own_wrapper():
    env = FlattenObservationWrapper(gymnax.make("Catch-bsuite")[0])
    results = train("out", env=env, criterion="expected", seeds=1, steps=80, hidden=[4])
    assert results.policy(0)(np.zeros(50)) in range(3)


def test_an_ale_id_says_how_to_write_it(monkeypatch):
    real = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name == "ale_py" or real(name))
    with pytest.raises(InputError, match="write gymnasium/ale_py:ALE/Breakout-v5"):
        envs.make("gymnasium/ALE/Breakout-v5")


class WithConstants(nn.Module):
    outputs: int

    @nn.compact
    def __call__(self, obs, action=None):
        features = self.variable("constants", "features", jnp.full, (3, 3), 0.3).value
        order = self.variable("constants", "order", jnp.arange, 3).value
        x = nn.BatchNorm(use_running_average=True)(obs[:, order] @ features)
        x = nn.Dense(self.outputs)(x if action is None else jnp.concatenate([x, action], 1))
        return x if action is None else x[:, 0]


@pytest.mark.parametrize("name", ["ddqn", "td3"])
def test_only_the_params_collection_is_trained(name):
    adamw, key = optax.adamw(0.1, weight_decay=0.1), jax.random.key(0)
    common = {"criterion": agents.EXPECTED}
    if name == "ddqn":
        agent, action = agents.ddqn(WithConstants(2), adamw, alpha=0.1, **common), jnp.zeros(4, int)
    else:
        networks, action = [WithConstants(1)] * 2, jnp.zeros((4, 1))
        agent = agents.td3(*networks, adamw, adamw, sigma=0.1, weight_penalty=1.0, **common)
    obs = jax.random.normal(key, (4, 3))
    batch = agents.Transition(obs, Action(action, action), jnp.ones(4), jnp.zeros(4, bool), obs)
    before = agent.init(key, obs)
    after = jax.lax.fori_loop(0, 4, lambda _, state: agent.update(state, batch, key)[0], before)
    pairs = zip(jax.tree.leaves_with_path(before), jax.tree.leaves(after), strict=True)
    moved = {jax.tree_util.keystr(path): bool((old != new).any()) for (path, old), new in pairs}
    weights = {path: has for path, has in moved.items() if "opt_state" not in path and "['" in path}
    assert not any(has for path, has in weights.items() if "['params']" not in path)
    assert all(has for path, has in weights.items() if "kernel" in path and "target" not in path)
