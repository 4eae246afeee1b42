from pathlib import Path

import flax.linen as nn
import gymnasium
import gymnax
import jax
import numpy as np
import pytest
from gymnax.environments import spaces

import ecjax
from ecjax import InputError, envs
from tests import probes
from tests.helpers import finish, flags, saved, start, train

TINY = {
    "criterion": "expected",
    "seeds": 1,
    "steps": 80,
    "learning_starts": 8,
    "replay_size": 100,
    "test_episodes": 2,
}


class Pictures(gymnasium.Env):
    """Shows its step count as an image, and pays the action, which counts from 5."""

    observation_space = gymnasium.spaces.Box(0, 255, (6, 6, 1), np.uint8)
    action_space = gymnasium.spaces.Discrete(2, start=5)

    def reset(self, seed=None, options=None):
        self.time = 0
        return np.zeros((6, 6, 1), np.uint8), {}

    def step(self, action):
        self.time += 1
        return np.full((6, 6, 1), self.time, np.uint8), float(action), False, False, {}


gymnasium.register("Pictures-v0", Pictures, max_episode_steps=3)
gymnasium.register("Unlimited-v0", Pictures)
gymnasium.register(
    "SelfResetting-v0", lambda: gymnasium.wrappers.Autoreset(Pictures()), max_episode_steps=3
)


def test_gymnasium_gives_true_final_observations():
    pool = envs.make("gymnasium/Pictures-v0").open([0, -1], threads=1)
    pool.reset()
    steps = []
    for _ in range(4):
        pool.send(np.array([5, 6]))
        steps.append(pool.receive())
    assert [step.final_obs.max() for step in steps] == [1, 2, 3, 1]
    assert [step.obs.max() for step in steps] == [1, 2, 0, 1]
    assert [step.ended.all() for step in steps] == [False, False, True, False]
    assert not any(step.terminated.any() for step in steps)
    assert steps[0].reward.tolist() == [5, 6]


def test_images_get_a_convolutional_network():
    results = train("out", env="gymnasium/Pictures-v0", **TINY)
    assert any("Conv" in name for name in saved("out", "learner.agent.params"))
    assert results.metrics["test_return"].dropna().between(15, 18).all()


@pytest.mark.parametrize("env", ["gymnasium/FrozenLake-v1", "gymnasium/Pendulum-v1"])
def test_discrete_observations_and_box_actions(env):
    final = train("out", env=env, hidden=[4], time_limit=10, **TINY).metrics.iloc[-1]
    assert np.isfinite(final[["train_return", "test_return", "loss"]].astype(float)).all()


class OldStyle(probes.Endless):
    def step(self, key, state, action, params):
        obs, state, reward, terminated, truncated, _ = super().step(key, state, action, params)
        return obs, state, reward, terminated | truncated, {}


class Headless(nn.Module):
    @nn.compact
    def __call__(self, obs):
        return nn.Dense(7)(obs)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": "gymnasium/Unlimited-v0"}, "time_limit=1000"),
        ({"env": "gymnasium/SelfResetting-v0"}, "remove its Autoreset"),
        ({"env": "gymnasium/CartPol-v1"}, "CartPole"),
        ({"env": OldStyle(probes.two())}, "hides its true final observation"),
        ({"env": probes.Endless(spaces.Tuple([probes.two()]))}, "Tuple actions"),
        ({"env": probes.Endless(probes.box(high=np.inf))}, "finite bounds"),
        ({"env": Pictures()}, "time_limit=1000"),
        ({"env": "gymnax/CartPole-v1", "network": Headless()}, r"\(3, 7\).*\(3, 2\)"),
    ],
)
def test_what_cannot_be_used_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        train("out", **settings)


def test_python_objects_are_passed_again_to_resume_and_to_load():
    env, network = gymnax.make("CartPole-v1"), nn.Dense(2)
    train("out", env=env, network=network, **TINY)
    with pytest.raises(InputError, match="pass it again"):
        ecjax.resume("out", steps=160)
    assert ecjax.resume("out", steps=160, env=env, network=network).metrics["step"].max() == 160

    params = saved("out", "learner.agent.params")
    bias, kernel = (params[name][0] for name in sorted(params))
    obs = np.random.default_rng(0).normal(size=(50, 4))
    policy = ecjax.load_policy("out", 0, network=network)
    np.testing.assert_array_equal(jax.jit(policy)(obs), np.argmax(obs @ kernel + bias, axis=1))


def test_factories_on_the_command_line():
    Path("mine.py").write_text(
        "import flax.linen as nn\nfrom tests import probes\n"
        "def task(): return probes.Endless(probes.two())\n"
        "def network(num_actions): return nn.Dense(num_actions)\n"
    )
    out, _ = finish(start("train", "--env", "mine:task", *flags(TINY), "network=mine:network"))
    assert "mine:task, ddqn" in out
    (folder,) = Path("runs").iterdir()
    assert ecjax.Results(folder).summary()["test_return"][0] == 5
    assert len(saved(folder, "learner.agent.params")) == 2


def test_a_loaded_policy_normalises_and_scales_as_testing_does():
    class Shifted(probes.Echo):
        def seen(self, time):
            return jax.numpy.full(1, 50.0)

    results = train("out", env=Shifted(probes.box(2.0, 6.0)), hidden=[4], **TINY)
    assert results.policy(0)(np.full(1, 50.0)) == pytest.approx(
        results.metrics["test_return"].iloc[-1]
    )
