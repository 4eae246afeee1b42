"""Sweeps and saved policies on a task whose observations and actions have several parts."""

import equinox as eqx
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import unflatten_dict
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple

from ecjax import networks
from ecjax.training import seeding
from tests.helpers import saved, train

TINY = {"criterion": "expected", "seeds": 1, "steps": 40, "log_every": 40, "hidden": [8]}
TINY |= {"replay_size": 40, "batch_size": 4, "learning_starts": 8, "num_envs": 2, "rollout": 2}
TINY |= {"time_limit": 3, "test_episodes": 4}


class Signals(gymnasium.Env):
    """One point for naming the lit row of the picture, and one for repeating the dial."""

    observation_space = Dict(
        camera=Box(0, 255, (1, 4, 4), np.uint8),
        panel=Tuple((Discrete(3, start=5), Box(-np.inf, np.inf, (2,)))),
    )
    action_space = MultiDiscrete([2, 3], start=[0, 5])

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self._seen(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        reward = float(np.sum(action == self._answer))
        return self._seen(), reward, False, False, {}

    def _seen(self):
        row, dial = self._answer = self.np_random.integers([0, 5], [2, 8])
        camera = np.zeros((1, 4, 4), np.uint8)
        camera[0, row] = 255
        speed = self.np_random.normal([0, 1], [0.1, 0.5]).astype(np.float32)
        return {"camera": camera, "panel": (dial, speed)}


def stacked(*each):
    return jax.tree.map(lambda *x: np.stack(x), *each)


def test_a_policy_and_its_export_take_the_tasks_own_observations():
    def alpha(obs):
        # Out of range, and so refused, unless the dial counts from 5.
        return (obs["panel"][0] - 5) / 2 * (obs["camera"].max(axis=(1, 2, 3)) - 254)

    results = train("out", env=Signals, alpha=alpha, **TINY)
    policy, env = results.policy(0), Signals()
    act, seen, chosen, total = jax.jit(policy), [], [], 0
    for seed in seeding.testing_seeds(0, 4):
        obs = env.reset(seed=seed % 2**32)[0]
        for _ in range(3):
            seen.append(obs)
            chosen.append(np.asarray(act(obs)))
            obs, reward, *_ = env.step(chosen[-1])
            total += reward
    assert results.summary()["test_return"][0] == total / 4

    batch = stacked(*seen)
    exported = jax.export.deserialize(bytearray(policy.serialize()))
    np.testing.assert_array_equal(exported.call(batch), chosen)
    assert policy.takes == (
        "{camera: uint8[batch, 1, 4, 4], panel: (int32[batch], float32[batch, 2])}"
    )

    arrays = saved("out", "learner.agent.params.").items()
    params = unflatten_dict({tuple(name.split(".")[3:]): x[0] for name, x in arrays})
    rest = np.hstack([np.eye(3)[batch["panel"][0] - 5], batch["panel"][1]])
    inputs = np.moveaxis(batch["camera"], 1, -1) / 255, rest
    wanted = jax.jit(networks.QNetwork(6, (8,), ((16, 3, 1),)).apply)(params, inputs)
    q = jax.jit(policy.q)
    np.testing.assert_allclose(q(batch), wanted, atol=1e-5)
    np.testing.assert_allclose(q(batch, np.tile([1, 6], (12, 1))), wanted[:, 4], atol=1e-5)
    with pytest.raises(ValueError, match=r"obs\['panel'\]\[0\] must have shape \(12,\)"):
        policy(batch | {"panel": seen[0]["panel"]})
    with pytest.raises(ValueError, match=r"no obs\['panel'\]"):
        policy({"camera": batch["camera"]})


@pytest.mark.slow
def test_what_the_picture_and_the_dial_tell_is_learned():
    more = {"steps": 3000, "replay_size": 3000, "batch_size": 32, "hidden": [32], "gamma": 0.0}
    more |= {"learning_rate": 3e-3, "update_every": 2, "test_episodes": 20, "alpha": 0.5}
    assert train("out", env=Signals, **TINY | more).summary()["test_return"][0] == 2 * 3


@pytest.mark.slow
def test_the_normaliser_measures_the_numbers_beside_a_picture():
    train("out", env=Signals, normalize_obs=True, **TINY | {"steps": 400})
    moments = saved("out", "learner.moments.")
    mean, variance = (moments[f"learner.moments.{name}"][0] for name in ("mean", "variance"))
    # One of four rows is lit, and the speeds come last.
    assert mean[:16].mean() == pytest.approx(255 / 4)
    np.testing.assert_allclose(mean[-2:], [0, 1], atol=0.1)
    np.testing.assert_allclose(np.sqrt(variance[-2:]), [0.1, 0.5], rtol=0.2)


class Own(eqx.Module):
    layer: eqx.nn.Linear

    def __init__(self, shapes, outputs, key):
        assert shapes == ((4, 4, 1), (5,))
        self.layer = eqx.nn.Linear(21, outputs, key=key)

    def __call__(self, obs):
        return self.layer(jnp.concatenate([obs[0].ravel(), obs[1]]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "more",
    [
        {"network": Own, "hidden": None},
        {"prioritized": True, "n_step": 2},
        {"agent": "pqn", "replay_size": None, "learning_starts": None},
    ],
)
def test_other_networks_and_agents_take_them(more):
    assert np.isfinite(train("out", env=Signals, **TINY | more).metrics["loss"].iloc[-1])


class Steered(Signals):
    action_space = Box(-1, 1, (2,))


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["ddpg", "td3", "sac"])
def test_actors_and_critics_take_them(agent):
    policy = train("out", env=Steered, agent=agent, **TINY).policy(0)
    obs = Steered().reset(seed=0)[0]
    assert np.isfinite(policy.q(obs, policy(obs)))
    assert policy(stacked(stacked(obs, obs, obs))).shape == (1, 3, 2)
