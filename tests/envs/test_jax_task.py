"""ecjax's own contract for tasks in JAX, and the libraries that come in through it or as Brax."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ecjax import InputError, envs, platforms
from ecjax.envs import Box, Discrete, JaxTask
from tests.helpers import train


class Climb(JaxTask):
    """Starts at a random height below 1, rises by the action, and terminates from 2 on."""

    observation_space = Box(0, 9, (1,))
    action_space = Discrete(2)
    time_limit = 3

    def reset(self, key):
        height = jax.random.uniform(key, (1,))
        return height, height

    def step(self, height, action, key):
        return height + action, height + action, action, height + action >= 2, {}


def made(task, **options):
    env = envs.make("python/task", {"python/task": task}, **options)
    env.try_out()
    return env


@pytest.mark.parametrize("accelerated", [False, True])
def test_it_is_restarted_and_timed_and_keeps_its_true_last_observation(accelerated):
    env, keys = made(Climb), jax.random.split(jax.random.key(0), (4, 2))
    state, first = env.reset(keys[0])
    steps = []
    with platforms.accelerated(accelerated):
        for key in keys[1:]:
            state, outcome = env.step(state, jnp.array([0, 1]), key)
            steps.append(outcome)
    assert [s.ended.tolist() for s in steps] == [[False, False], [False, True], [True, False]]
    assert [s.terminated.tolist() for s in steps] == [[False, False], [False, True], [False, False]]
    assert steps[1].final_obs[1, 0] == pytest.approx(float(first[1, 0]) + 2)
    assert steps[2].final_obs[0] == first[0] != steps[2].obs[0] < 1
    assert first[1] != steps[1].obs[1] < 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"time_limit": None}, "has no time_limit"),
        ({"step": lambda self, s, a, key: (s, s, 0, False)}, r"must give \(state, obs, reward"),
        (
            {
                "reset": lambda self, key: (0, jnp.zeros(1)),
                "step": lambda self, s, a, key: (s + 0.5, jnp.zeros(1), 0, False, {}),
            },
            "its step makes it a float",
        ),
        ({"observation_space": Box(0, 9, (2,))}, r"shape \(1,\) but declares \(2,\)"),
        ({"observation_space": Box(0, 9, (1,), np.uint8)}, "uint8, their declared type, cannot"),
    ],
)
def test_a_task_that_would_be_misread_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        made(type("Faulty", (Climb,), changes))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Craftax-Classic-Symbolic-v1", "Craftax-Symbolic-v1"])
def test_craftax_trains_and_its_time_limit_is_no_termination(name):
    pytest.importorskip("craftax")
    from experiments.craftax_task import Craftax

    settings = {"criterion": "expected", "seeds": 1, "steps": 80, "time_limit": 10, "hidden": [8]}
    settings |= {"learning_starts": 20, "replay_size": 100, "test_episodes": 0}
    rows = train("out", env=Craftax, env_params={"name": name}, track="discount", **settings)
    last = rows.metrics.iloc[-1]
    assert (last["episodes"], last["terminations"], last["train_length"]) == (8, 0, 10)
    assert last["total_discount"] == 80 and np.isfinite(last["loss"])


@pytest.mark.slow
@pytest.mark.parametrize("number", range(25))
def test_each_task_of_playgrounds_control_suite_plays_to_its_time_limit(number):
    from mujoco_playground import dm_control_suite

    name = dm_control_suite.ALL_ENVS[number]
    assert envs.make(f"playground/{name}").spec.time_limit == 1000
    env = envs.make(f"playground/{name}", time_limit=4)
    _, steps = jax.jit(lambda: env.play_randomly(9))()
    assert steps.ended[:, 0].nonzero()[0].tolist() == [3, 7]
    assert steps.valid.all() and not steps.terminated.any()
    same = np.all(steps.obs == steps.final_obs, axis=(1, 2))
    assert same.tolist() == (~steps.ended[:, 0]).tolist()
