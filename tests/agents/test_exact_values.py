"""Each criterion's exact values, learned through the real sweep."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import unflatten_dict

from ecjax import mdp, networks
from tests import probes
from tests.helpers import saved, train

pytestmark = pytest.mark.usefixtures("optimized")

QUICK = {"test_episodes": 0, "log_every": 10**9}
SMALL_CLIFF = "....\nSCCG\n\nalpha:\n0.5 0.1 0.4 0.2\n0.3 0 0 0\n"


def exact_tables(grid, alpha, base_policy=None):
    model = grid.mdp(0.9)
    return np.array(
        [
            mdp.expected_q(model, 0.0),
            mdp.expected_q(model, alpha, base_policy),
            mdp.surrogate_q(model, alpha, base_policy),
        ]
    )


@pytest.fixture
def cliff():
    Path("cliff.txt").write_text(SMALL_CLIFF)
    return mdp.GridMap.load("cliff.txt")


def learned_tables(cliff, **settings):
    """Each variant's linear Q network on the small cliff, averaged over seeds."""
    common = {"hidden": [], "learning_rate": 0.001, "gamma": 0.9, "alpha": 0.3, "seeds": 4}
    train("out", env="grid/cliff.txt", **QUICK | common | settings)
    layer = saved("out", "learner.agent.params")
    kernel, bias = (next(v for k, v in layer.items() if k.endswith(n)) for n in ("kernel", "bias"))
    heads = (kernel + bias[:, None]).reshape(-1, 4, *kernel.shape[1:]).mean(axis=1)
    if settings.get("dueling"):
        return heads[..., 4:] + heads[..., :4] - heads[..., :4].mean(axis=-1, keepdims=True)
    return heads


REPLAY = {"batch_size": 128, "replay_size": 200_000, "steps": 120_000, "explore_final": 1.0}
# Long rollouts, since each one's end cuts the returns too.
ON_POLICY = {
    "agent": "pqn",
    "num_envs": 4,
    "rollout": 256,
    "steps": 1_000_000,
    "batch_size": 256,
    "trace_decay": 0.8,
}


@pytest.mark.parametrize(
    "add_ons",
    [{}, pytest.param({"prioritized": True, "dueling": True}, marks=pytest.mark.slow)],
    ids=str,
)
def test_each_criterions_network_reaches_its_own_q(cliff, add_ons):
    wanted = exact_tables(cliff, 0.3)
    assert min(abs(wanted[i] - wanted[i - 1]).max() for i in range(3)) > 0.25
    np.testing.assert_allclose(learned_tables(cliff, **REPLAY, **add_ons), wanted, atol=0.04)


def test_three_step_returns_keep_each_q_only_if_they_are_cut(cliff):
    settings = REPLAY | {"explore_final": 0.6, "replay_size": 60_000}
    learned = learned_tables(cliff, n_step=3, cut_returns=[True, False], **settings)
    np.testing.assert_allclose(learned[::2], exact_tables(cliff, 0.3), atol=0.05)
    assert np.abs(learned[1] - learned[0]).max() > 0.3


@pytest.mark.slow
def test_q_lambda_keeps_each_q_and_its_uncut_baseline_feels_noise_lambda_epsilon(cliff):
    learned = learned_tables(cliff, cut_returns=[True, False], explore_final=0.6, **ON_POLICY)
    np.testing.assert_allclose(learned[::2], exact_tables(cliff, 0.3), atol=0.05)
    epsilon = 1 - (1 - 0.6) * (1 - 0.3)
    np.testing.assert_allclose(learned[1], exact_tables(cliff, 0.8 * epsilon)[1], atol=0.05)


def alpha_by_state(states):
    return jnp.array([0.5, 0.1, 0.4, 0.2, 0.3])[states]


def test_noise_functions_act_in_this_state_and_are_valued_in_the_next(cliff):
    priors = np.array([[0.1, 0.2, 0.6, 0.1], [0.7, 0.1, 0.1, 0.1]])[[0, 1, 0, 0, 1]]
    noise = {"alpha": f"{__name__}:alpha_by_state", "base_policy": lambda s: jnp.array(priors)[s]}
    learned = learned_tables(cliff, **REPLAY, **noise)
    np.testing.assert_allclose(learned, exact_tables(cliff, cliff.alpha, priors), atol=0.05)


@pytest.mark.parametrize("prior_knowledge", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_each_table_reaches_its_own_fixed_point(cliff, prior_knowledge):
    base_policy = [0.4, 0.1, 0.3, 0.2] if prior_knowledge else None
    noise = {"alpha": "map" if prior_knowledge else 0.3, "base_policy": base_policy}
    settings = {"learning_rate": 1, "step_decay": 0.7, "explore_final": 0.7, "gamma": 0.9}
    settings |= {"surrogate_form": ["naive", "two-table"], "seeds": 16, "steps": 100_000}
    results = train("out", env="grid/cliff.txt", agent="tabular", **QUICK, **noise, **settings)
    assert results.summary()["surrogate_form"].tolist() == [None, None, "naive", "two-table"]

    first = saved("out", "learner.agent.q")["learner.agent.q"].reshape(4, 16, 5, 4).mean(axis=1)
    second = saved("out", "learner.agent.q_alpha", runs=range(48, 64))["learner.agent.q_alpha"]
    blind, expected, surrogate = exact_tables(
        cliff, cliff.alpha if prior_knowledge else 0.3, base_policy
    )
    np.testing.assert_allclose(first, [blind, expected, surrogate, expected], atol=0.015)
    np.testing.assert_allclose(second.mean(axis=0), surrogate, atol=0.015)


def test_exact_gaps_in_the_metrics(cliff, float64):
    settings = {"explore_final": 0.5, "gamma": 0.9, "alpha": 0.3, "seeds": 2, "steps": 20_000}
    results = train(
        "out", env="grid/cliff.txt", agent="tabular", criterion="baseline", **QUICK, **settings
    )
    # The blind optimal policy goes up, along the edge and down. Solved here from the map by hand.
    reached = np.array([[0, 1, 4, 0], [1, 2, -1, 0], [2, 3, -1, 1], [3, 3, -2, 2], [0, -1, 4, 4]])
    played = 0.7 * np.eye(4)[[1, 1, 1, 2, 0]] + 0.3 / 4
    onward = np.stack([(played * (reached == state)).sum(1) for state in range(5)], axis=1)
    rewards = (played * ((reached == -2) * 1.0 - (reached == -1))).sum(1)
    gap = np.mean(
        0.9 ** np.array([3, 2, 1, 0, 4]) - np.linalg.solve(np.eye(5) - 0.9 * onward, rewards)
    )
    np.testing.assert_allclose(results.metrics["gap_mixture"], gap, atol=1e-6)
    np.testing.assert_allclose(results.metrics["gap_greedy"], 0, atol=1e-9)


@pytest.mark.slow
def test_conscious_ddpg_keeps_away_from_the_drop():
    results = train(
        "out",
        env=probes.Sharp(probes.box()),
        sigma=0.4,
        noise_samples=2,
        seeds=16,
        hidden=[32, 32],
        layer_norm=False,
        normalize_obs=False,
        actor_learning_rate=1e-4,
        warmup_steps=20_000,
        learning_starts=20_000,
        update_every=1,
        steps=26_000,
        replay_size=26_000,
        test_episodes=0,
        log_every=26_000,
    )
    actors = saved(results.folder, "learner.agent.actor.")
    params = unflatten_dict({tuple(name.split(".")[3:]): v for name, v in actors.items()})
    actor = networks.Actor(1, (32, 32), layer_norm=False)
    means = jnp.ravel(jax.vmap(lambda p: actor.apply(p, jnp.ones((1, 1))))(params))
    np.testing.assert_allclose(means.reshape(3, 16).mean(axis=1), [0.5, 0.186, 0.186], atol=0.05)
    assert results.policy(17)(jnp.ones(1)) == pytest.approx(float(means[17]), abs=1e-6)
