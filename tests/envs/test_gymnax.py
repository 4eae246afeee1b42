import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ecjax import envs
from tests import probes


def test_the_final_observation_is_the_state_reached():
    env, key = envs.make("gymnax/CartPole-v1", time_limit=30), jax.random.key(0)

    def step(state, key):
        # Two environments push one way and fall. The others alternate, and may last.
        actions = jnp.where(jnp.arange(8) < 2, 1, state.time % 2)
        return env.step(state, actions, jax.random.split(key, 8))

    first = env.reset(jax.random.split(key, 8))[0]
    steps = jax.device_get(jax.lax.scan(step, first, jax.random.split(key, 100))[1])
    fallen = np.abs(steps.final_obs[..., 2]) > 12 * np.pi / 180
    np.testing.assert_array_equal(steps.terminated, fallen)
    assert fallen.any()
    assert (steps.ended & ~steps.terminated).any()
    assert np.abs(steps.obs[steps.ended]).max() <= 0.05
    np.testing.assert_array_equal(steps.obs[~steps.ended], steps.final_obs[~steps.ended])


def test_a_termination_at_the_time_limit_is_a_termination():
    env = envs.make("python/one", {"python/one": probes.OneStep(probes.two())})
    keys = jax.random.split(jax.random.key(0), 2)
    _, step = env.step(env.reset(keys)[0], jnp.zeros(2, jnp.int32), keys)
    assert step.terminated.all()


@pytest.mark.parametrize("game", ["Asterix", "Breakout", "Freeway", "Seaquest", "SpaceInvaders"])
@pytest.mark.slow
def test_minatar_cells_fit_in_a_bool(game):
    env, params = gymnax.make(f"{game}-MinAtar")

    def step(state, key):
        obs, state, *_ = env.step(key, state, env.action_space(params).sample(key), params)
        return state, jnp.all((obs == 0) | (obs == 1))

    keys = jax.random.split(jax.random.key(0), 3000)
    assert jax.lax.scan(step, env.reset(keys[0], params)[1], keys)[1].all()
    assert envs.make(f"gymnax/{game}-MinAtar").spec.obs_dtype == "bool"
