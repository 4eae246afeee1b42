"""One test of a block's policies, whichever side its environments are on."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ecjax.envs import HostEnv
from ecjax.planning.layout import Group
from ecjax.training import evaluation, seeding
from ecjax.training.hparams import HParams
from ecjax.training.loop import Learner


class Subjects(NamedTuple):
    seeds: list[int]
    learner: Learner
    hparams: HParams


def mean_returns(
    group: Group,
    subjects: Subjects,
    step: int,
    device: Any,
    threads: int,
    halted: Callable[[], bool] = lambda: False,
) -> np.ndarray:
    """Each run's mean over its test episodes."""
    seeds, learner, hparams = subjects
    program, shape = group.program(len(seeds)), (len(seeds), group.static.settings.test_episodes)
    links = program.test_keys(device, np.array(seeds, np.int32), np.uint32(step % 2**32))
    if not isinstance(group.env, HostEnv):
        return np.asarray(program.test(device, links, learner, hparams)).mean(axis=1, dtype=float)

    def act(obs: np.ndarray) -> np.ndarray:
        nonlocal links
        by_run = obs.reshape(*shape, *obs.shape[1:])
        links, actions = program.test_act(device, links, learner, hparams, by_run)
        return np.asarray(actions).reshape(len(obs), *actions.shape[2:])

    simulators = [value for seed in seeds for value in seeding.testing_seeds(seed, shape[1])]
    with contextlib.closing(group.env.open(simulators, threads)) as pool:
        return evaluation.play_on_host(pool, act, halted).reshape(shape).mean(axis=1)
