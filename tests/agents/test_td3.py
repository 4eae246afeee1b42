"""TD3's update, with networks so simple that each number is known."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from ecjax import agents
from ecjax.exploration import Action

ROWS = 20_000
ACTOR = SimpleNamespace(init=lambda *_: jnp.zeros(1), apply=lambda mean, obs: mean + 0 * obs)
# q = w₀ + w₁ a + w₂ a²
CRITIC = SimpleNamespace(
    init=lambda key, *_: jax.random.normal(key, (3,)),
    apply=lambda w, obs, a: w[0] + w[1] * a[:, 0] + w[2] * a[:, 0] ** 2,
)
ZEROS = jnp.zeros((ROWS, 1))
BATCH = agents.Transition(ZEROS, Action(ZEROS, ZEROS), ZEROS[:, 0], ZEROS[:, 0] > 0, ZEROS + 1)


def make(criterion, sigma=0.1, **options):
    # At this rate one step takes a critic's w₀ to the mean target.
    sgd = optax.sgd(0.5)
    agent = agents.td3(
        ACTOR, CRITIC, sgd, sgd, criterion=criterion, sigma=sigma, gamma=1.0, **options
    )
    return agent, agent.init(jax.random.key(0), ZEROS)


def mean_targets(agent, state, *target_critics):
    state = state._replace(target_critic=tuple(map(jnp.array, target_critics)))
    state, _ = jax.jit(agent.update)(state, BATCH, jax.random.key(1))
    return [float(weights[0]) for weights in state.critic]


@pytest.mark.parametrize(
    ("name", "variance"), [("baseline", 0.04), ("surrogate", 0.04), ("expected", 0.05)]
)
def test_smoothing_reaches_every_criterion_and_sigma_only_the_expected_one(name, variance):
    agent, state = make(agents.CRITERIA[name], lambda obs: 0.1 * obs, smoothing_clip=9.0)
    found = mean_targets(agent, state, [5.0, 0, 0], [0.0, 0, 1])
    assert found == pytest.approx([variance] * 2, rel=0.03)


def test_the_lower_critic_is_taken_at_each_draw():
    agent, state = make(agents.EXPECTED, smoothing=None)
    found = mean_targets(agent, state, [0.0, 1, 0], [0.0, -1, 0])
    assert found == pytest.approx([-0.1 * np.sqrt(2 / np.pi)] * 2, rel=0.01)


def test_the_actor_and_targets_move_at_every_second_update_by_the_first_critic():
    agent, state = make(agents.BASELINE, tau=0.25)
    assert not np.allclose(*state.critic)
    update = jax.jit(agent.update)
    once, _ = update(state, BATCH, jax.random.key(1))
    np.testing.assert_array_equal([once.actor, once.target_actor], 0)
    np.testing.assert_array_equal(once.target_critic, state.target_critic)
    twice, _ = update(once, BATCH, jax.random.key(2))
    np.testing.assert_allclose(twice.actor, 0.5 * state.critic[0][1], rtol=1e-3)
    np.testing.assert_allclose(twice.target_actor, 0.25 * twice.actor, rtol=1e-6)
    wanted = 0.75 * np.array(state.target_critic) + 0.25 * np.array(twice.critic)
    np.testing.assert_allclose(twice.target_critic, wanted, atol=1e-6)
