"""`policy.q`."""

import numpy as np
import pytest
from flax.traverse_util import unflatten_dict

from ecjax import networks
from tests.helpers import SMALL, saved, train, train_small


def test_a_discrete_agent_gives_the_values_that_it_chooses_by():
    policy, obs = train_small("out").policy(1), np.random.default_rng(0).normal(size=(5, 3, 4))
    values = np.asarray(policy.q(obs))
    assert values.shape == (5, 3, 2)
    np.testing.assert_array_equal(values.argmax(axis=-1), policy(obs))
    np.testing.assert_array_equal(policy.q(obs, policy(obs)), values.max(axis=-1))
    with pytest.raises(ValueError, match="action"):
        policy.q(obs, np.zeros((5, 3, 1), int))


def test_a_critic_takes_raw_observations_and_the_tasks_actions():
    settings = SMALL | {"env": "gymnax/Pendulum-v1", "criterion": "surrogate", "seeds": 2}
    policy = train("out", **settings).policy(1)
    arrays = {name: array[1] for name, array in saved("out", "learner.").items()}
    critic = {tuple(n.split(".")[3:]): v for n, v in arrays.items() if "agent.critic." in n}
    obs, action = np.split(np.random.default_rng(0).normal(size=(6, 4)).astype("f"), [3], axis=1)
    mean, variance = arrays["learner.moments.mean"], arrays["learner.moments.variance"]
    seen = np.clip((obs - mean) / np.sqrt(variance), -5, 5)
    # Pendulum's actions span ±2.
    wanted = networks.Critic((16,)).apply(unflatten_dict(critic), seen, action / 2)
    np.testing.assert_allclose(policy.q(obs, action), wanted, atol=1e-4)
    with pytest.raises(ValueError, match=r"policy.q\(obs, action\)"):
        policy.q(obs)
