"""A cycle driven from the host, where simulators or replay are not on the device."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from ecjax.envs import Pool, TimeStep
from ecjax.training import counters, loop
from ecjax.training.cadence import Bout
from ecjax.training.hparams import HParams
from ecjax.training.loop import Actor, Errors, Learner, Memory, Rollout
from ecjax.training.program import Program


class HostStages:
    """The stages as separate compiled calls."""

    def __init__(
        self,
        program: Program,
        device: Any,
        memory_device: Any,
        pool: Pool | None,
        hparams: HParams,
        overlap: bool,
    ) -> None:
        self._program, self._device, self._memory_device = program, device, memory_device
        self._pool = pool
        # With overlap a simulator may yet fail, and the state before the cycle is then saved.
        self._donated = () if overlap and pool is not None else (0,)
        self._memory_hparams = jax.device_put(hparams, memory_device)
        self._num_envs = program.stages.static.settings.num_envs
        self._track = program.stages.static.settings.track
        if pool is not None:
            self._obs = self._by_run(pool.reset())

    def collect(
        self, actor: Actor, world: Any, learner: Learner, hparams: HParams
    ) -> tuple[Actor, Callable[[], tuple[Any, Rollout]]]:
        if (pool := self._pool) is None:
            actor, *result = self._program.rollout(self._device, actor, world, learner, hparams)
            return actor, lambda: (result[0], result[1])

        act = self._program.act.prepare(self._device, actor, learner, hparams, self._obs)
        seen = [self._obs]
        decisions: list[loop.Decision] = []
        outcomes: list[TimeStep] = []

        def receive() -> None:
            outcomes.append(pool.receive())
            self._obs = self._by_run(outcomes[-1].obs)

        def finish() -> tuple[None, Rollout]:
            receive()
            # Arranged once per rollout, since Python's share of a step is large.
            by_env = jax.tree.map(_by_time, *(each._replace(obs=None) for each in outcomes))
            decided = jax.tree.map(_by_time, *decisions)
            outcome = jax.tree.map(lambda x: self._by_run(x).swapaxes(1, 2), by_env)
            amounts = counters.amounts(outcome, self._track, np)
            return None, loop.record(_by_time(*seen), decided, outcome, amounts)

        for index in range(self._program.stages.static.settings.rollout):
            if index:
                receive()
                seen.append(self._obs)
            actor, decision, env_action = act(actor, learner, hparams, self._obs)
            env_action = np.asarray(env_action)
            pool.send(env_action.reshape(-1, *env_action.shape[2:]))
            decisions.append(decision)
        return actor, finish

    def absorb(
        self, learner: Learner, counts: counters.Counts, rollout: Rollout
    ) -> tuple[Learner, counters.Counts]:
        return self._program.absorb(self._device, learner, counts, rollout)

    def store(self, memory: Memory, rollout: Rollout, hparams: HParams) -> Memory:
        if self._pool is None:
            rollout = jax.device_put(rollout, self._memory_device)
        return self._program.store(self._memory_device, memory, rollout, self._memory_hparams)

    def sample(self, memory: Memory, hparams: HParams) -> tuple[Array, Any]:
        key, batches = self._program.sample(self._memory_device, memory, self._memory_hparams)
        if self._memory_device != self._device:
            batches = jax.device_put(batches, self._device)
        return key, batches

    def learn(
        self,
        learner: Learner,
        counts: counters.Counts,
        batches: Any,
        hparams: HParams,
        bout: Bout | None,
    ) -> tuple[Learner, counters.Counts, Errors | None]:
        learn = self._program.learn(bout, self._donated)
        return learn(self._device, learner, counts, batches, hparams)

    def reprioritize(self, memory: Memory, errors: Errors, hparams: HParams) -> Memory:
        errors = jax.device_put(errors, self._memory_device)
        return self._program.reprioritize(self._memory_device, memory, errors, self._memory_hparams)

    def _by_run(self, flat: np.ndarray) -> np.ndarray:
        return flat.reshape(-1, self._num_envs, *flat.shape[1:])


def _by_time(*steps: Any) -> np.ndarray:
    return np.stack(steps, axis=1)
