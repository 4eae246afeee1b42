"""Every listed id trains for a few steps. `pytest -m slow` runs all those that are not sampled.

Larger families train by an id or two. test_envpool_families.py and test_jax_task.py play the rest.
"""

import numpy as np
import pytest

from ecjax import envs
from ecjax.envs.envpool_families import family_of
from tests.envs import test_envpool_families
from tests.helpers import train

SAMPLE = {
    "gymnax/Breakout-MinAtar",
    "gymnax/FrozenLake-misc",
    "gymnax/PointRobot-misc",
    "envpool/Frostbite-v5",
    "grid/cliff",
}
# MNISTBandit downloads its data.
IDS = [name for found in envs.available().values() for name in found if "MNIST" not in name]


def is_trained(env):
    library, _, name = env.partition("/")
    if library == "playground":
        # Those outside the control suite would download their models.
        return name in ("CartpoleBalance", "ReacherEasy")
    if library != "envpool" or name in test_envpool_families.SAMPLE:
        return True
    return family_of(name) in ("atari", "mujoco.gym", "classic_control", "box2d", "toy_text")


IDS = list(filter(is_trained, IDS))


@pytest.mark.parametrize(
    "env", [pytest.param(name, marks=() if name in SAMPLE else pytest.mark.slow) for name in IDS]
)
def test_it_trains_with_finite_results(env):
    settings = {
        "num_envs": 1,
        "rollout": 4,
        "batch_size": 4,
        "replay_size": 100,
        "learning_starts": 8,
    }
    settings |= {"time_limit": 8, "test_episodes": 1, "steps": 24, "log_every": 24}
    final = train("out", env=env, criterion="surrogate", seeds=1, **settings).metrics.iloc[-1]
    assert np.isfinite(final[["train_return", "test_return", "loss", "mean_q"]].astype(float)).all()
    assert final["updates"] >= 4
