import jax
import jax.numpy as jnp
import numpy as np
import pytest
from brax import envs as brax_envs

import ecjax
from ecjax import InputError, envs, platforms
from ecjax.envs.brax_env import BraxEnv
from tests.helpers import (
    assert_same_metrics,
    compilations,
    first_block,
    lower_chunk,
    saved,
    train,
    weights,
)
from tests.probes import Drift

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]
TINY = {
    "num_envs": 1,
    "criterion": "surrogate",
    "hidden": [8],
    "rollout": 10,
    "replay_size": 400,
    "batch_size": 8,
}


def rollout(env, actions, key=0, ahead=False):
    keys = jax.random.split(jax.random.key(key), actions.shape[1])
    state, first = env.reset(keys)
    starts = env.draw_ahead(state, len(actions)) if ahead else None

    def step(state, action):
        return env.step(state, action, keys, ahead=starts)

    return first, jax.lax.scan(step, env.essentials(state), actions)[1]


def test_final_observations_are_real_and_starts_are_fresh():
    env = envs.make("brax/inverted_pendulum", backend="positional", time_limit=12)
    actions = jnp.broadcast_to(jnp.array([[1.0], [0.0]]), (60, 2, 1))
    _, steps = jax.device_get(jax.jit(lambda: rollout(env, actions))())
    np.testing.assert_array_equal(steps.terminated, np.abs(steps.final_obs[..., 1]) > 0.2)
    assert steps.terminated[:, 0].any()
    assert np.flatnonzero(steps.ended[:, 1] & ~steps.terminated[:, 1]).tolist() == [
        11,
        23,
        35,
        47,
        59,
    ]
    starts = steps.obs[steps.ended]
    assert np.abs(starts).max() < 0.02
    assert len(np.unique(starts, axis=0)) == len(starts)


def test_resets_are_rare_and_do_not_depend_on_neighbours():
    calls = []

    class Counted(BraxEnv):
        def _starts(self, key_data):
            jax.debug.callback(lambda: calls.append(1))
            return super()._starts(key_data)

    # Ten environments with episodes of ten steps, one of which ends at every step.
    staggered = jnp.zeros((100, 10, 1)).at[jnp.arange(10), jnp.arange(10)].set(1.0)
    _, steps = rollout(Counted("drift", Drift(), 10), staggered)
    assert steps.ended.any(axis=1).all()
    assert len(calls) <= 12
    _, others = rollout(BraxEnv("drift", Drift(), 10), staggered.at[:, 1:].set(0))
    np.testing.assert_array_equal(steps.obs[:, 0], others.obs[:, 0])


def test_starts_drawn_ahead_are_the_same_even_if_every_step_ends_an_episode():
    env = BraxEnv("drift", Drift(), 7)
    # An action of 1 ends the episode: always, never, and at random.
    actions = np.random.default_rng(0).random((30, 3, 1), np.float32) < [[1], [0], [0.3]]
    (_, lazily), (_, ahead) = (rollout(env, 1.0 * actions, ahead=flag) for flag in (False, True))
    np.testing.assert_array_equal(ahead.obs, lazily.obs)
    assert len(np.unique(ahead.obs[:, 0])) == 30


class Delayed(Drift):
    """Pays the action of two steps ago, which reaches the reward only through `info`."""

    def reset(self, rng):
        return super().reset(rng).replace(info=dict.fromkeys(("last", "older", "unread"), 0.0))

    def step(self, state, action):
        info = {"last": action[0], "older": state.info["last"], "unread": action[0]}
        return state.replace(reward=state.info["older"], info=info)


def test_a_loop_carries_all_that_later_steps_read_and_nothing_else():
    env = BraxEnv("delayed", Delayed(), 4)
    _, steps = rollout(env, jnp.arange(1.0, 9.0).reshape(8, 1, 1))
    assert steps.reward.ravel().tolist() == [0, 0, 1, 2, 0, 0, 5, 6]
    state = env.reset(jax.random.split(jax.random.key(0)))[0]
    assert env.essentials(state).sim.info["unread"] is None


def test_a_nan_step_is_counted_and_kept_out_of_learning():
    settings = TINY | {"seeds": 1, "steps": 300, "time_limit": 50, "block_size": 2}
    results = train("out", env=Drift(), sigma=[0.01, 1.0], **settings)
    final = results.metrics.groupby("run").tail(1)
    calm, wild = final["invalid_steps"]
    assert calm == 0
    assert wild > 20
    assert final["episodes"].iloc[1] >= wild
    assert final["failed_step"].isna().all()
    assert np.isfinite(weights("out")).all()
    for count in ("memory.replay.size", "learner.moments.seen"):
        assert saved("out", count)[count].tolist() == [300, 300 - wild]
    assert f"broke down in {wild} training step" in str(results)

    train("calm", env=Drift(), sigma=[0.01, 0.02], **settings)
    np.testing.assert_array_equal(weights("calm")[0], weights("out")[0])


@pytest.mark.slow
def test_the_other_back_ends_and_the_action_bounds():
    for backend in ("generalized", "spring"):
        env = envs.make("brax/inverted_pendulum", backend=backend)
        _, steps = jax.jit(rollout, static_argnums=0)(env, jnp.ones((20, 1, 1)))
        assert steps.valid.all()
        assert steps.terminated.any()
        # The task itself scales these to its motor's range of ±3.
        assert (env.spec.action_low, env.spec.action_high) == ((-1,), (1,))


@pytest.mark.slow
def test_the_swimmer_is_held_back_by_its_fluid():
    env, keys = envs.make("brax/swimmer"), jax.random.split(jax.random.key(0), 1)

    def coast():
        state = env.reset(keys)[0]
        physics = state.sim.pipeline_state
        pushed = physics.replace(qd=physics.qd.at[:, 1].set(1.0))
        state = state._replace(sim=state.sim.replace(pipeline_state=pushed))
        return env.step(state, jnp.zeros((1, 2)), keys, restart=False)[0].sim.pipeline_state.qd

    assert 0 < jax.jit(coast)()[0, 1] < 0.9


def test_a_nan_that_the_ant_calls_healthy_ends_the_episode():
    env, keys = envs.make("brax/ant", backend="spring"), jax.random.split(jax.random.key(0))
    actions = jnp.zeros((2, 8)).at[1].set(jnp.nan)
    state, step = jax.jit(lambda: env.step(env.reset(keys)[0], actions, keys, restart=False))()
    assert state.sim.done.tolist() == [0, 0]
    assert step.valid.tolist() == [True, False]
    assert step.ended.tolist() == [False, True]
    assert step.score[1] == 0


def test_physics_keeps_full_precision_and_stays_on_the_device():
    def lowered(precision):
        settings = {"env": "brax/inverted_pendulum", "backend": "spring", "precision": precision}
        block = first_block(**TINY, **settings, seeds=1)
        text = lower_chunk(block, "tpu")
        assert "callback" not in text
        products = [line for line in text.splitlines() if "dot_general" in line]
        return sum("HIGHEST" in line for line in products), len(products)

    (full, count), (physics, _) = lowered("float32"), lowered("bfloat16")
    assert 0 < physics < full == count


def test_a_wrapped_environment_is_refused():
    with pytest.raises(InputError, match="hide the true final observation"):
        train("out", env=brax_envs.create("fast"))


def test_an_mjx_sweep_compiles_once_and_resumes_bit_identical():
    settings = TINY | {
        "env": "brax/hopper",
        "seeds": 1,
        "test_episodes": 0,
        "log_every": 50,
        "test_every": 200,
    }
    train("unbroken", steps=200, **settings)
    with compilations() as compiled:
        train("broken", steps=100, **settings)
        results = ecjax.resume("broken", steps=200, progress=False)
    assert "jit(chunk)" not in compiled
    assert_same_metrics("unbroken", "broken")
    np.testing.assert_array_equal(weights("unbroken"), weights("broken"))
    assert results.metrics["episodes"].max() > 1
    assert " mjx" in " ".join(str(results).split())


@pytest.mark.slow
def test_mjx_stops_its_line_search_early_on_a_cpu_and_moves_the_same():
    env = envs.make("brax/inverted_pendulum")
    bare = brax_envs.get_environment("inverted_pendulum", backend="mjx")
    keys, pushes = jax.random.split(jax.random.key(0), 2), jnp.array([[1.0], [-0.3]])
    state = jax.jit(env.reset)(keys)[0]
    ours = jax.jit(lambda sim: env.step(state._replace(sim=sim), pushes, keys, False)[0].sim)
    theirs = jax.jit(jax.vmap(bare.step))
    fixed_search = f"length={bare.sys.opt.ls_iterations}"
    with platforms.accelerated(True):
        assert fixed_search in str(ours.trace(state.sim).jaxpr)
    with platforms.accelerated(False):
        assert fixed_search not in str(ours.trace(state.sim).jaxpr)
        ours = ours.lower(state.sim).compile()
    assert fixed_search in str(theirs.trace(state.sim, pushes).jaxpr)

    sim = state.sim
    for _ in range(60):
        sim, wanted = ours(sim), theirs(sim, pushes)
        np.testing.assert_allclose(sim.obs, wanted.obs, atol=1e-4)
    # Both carts are at the rail's end, where the solver has work to do.
    assert np.all(np.abs(sim.pipeline_state.qfrc_constraint[:, 0]) > 1)
