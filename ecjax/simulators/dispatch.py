"""Whether a task's simulators run in this process or in workers. The numbers are the same."""

import os
from collections.abc import Sequence

import numpy as np

from ecjax.errors import describe
from ecjax.messages import say
from ecjax.simulators import shipment
from ecjax.simulators.batch import Batch
from ecjax.simulators.workers import RemoteBatch, crew

SWITCH = "ECJAX_WORKERS"
TIMED_STEPS = 10
# Below these, passing a step to a worker and back costs about what it saves.
SLOW_STEP_SECONDS = 150e-6
WORKER_SECONDS = 500e-6


class Dispatcher:
    def __init__(self, task: shipment.Task) -> None:
        self._task, self._packed, self._step_seconds = task, b"", 0.0
        self._obstacle: Exception | None = None
        self._has_said = False

    def prepare(self, actions: Sequence[np.ndarray], is_repeatable: bool) -> None:
        """Time the task on the trial's actions, and pack it if it is slow."""
        if os.environ.get(SWITCH) == "0" or os.name != "posix":
            return
        # Workers of an earlier sweep may hold older code, or another working folder.
        crew.retire()
        seconds = self._task.replay(actions[:TIMED_STEPS]).step_seconds
        self._step_seconds = WORKER_SECONDS if os.environ.get(SWITCH) == "1" else seconds
        if self._step_seconds < SLOW_STEP_SECONDS:
            return
        try:
            if not is_repeatable:
                # Copies of one generator in several workers would all draw the same numbers.
                raise shipment.Unfit("its randomness ignores the seed")
            self._packed = shipment.pack(self._task, actions)
        except Exception as error:
            self._obstacle = error

    def open(self, seeds: list[int], threads: int, private: bool) -> Batch | RemoteBatch:
        # Even one worker gains, since the blocks of this process share one interpreter.
        workers = min(threads, len(seeds), int(len(seeds) * self._step_seconds / WORKER_SECONDS))
        if workers and self._step_seconds >= SLOW_STEP_SECONDS:
            if self._packed:
                try:
                    return RemoteBatch(self._task.source.name, self._packed, seeds, workers)
                except Exception as error:
                    # If the task itself is at fault, it fails again below.
                    self._obstacle = error
            self._explain()
        return self._task.batch(seeds, private)

    def _explain(self) -> None:
        if (error := self._obstacle) and not self._has_said:
            self._has_said = True
            why = str(error) if isinstance(error, shipment.Unfit) else describe(error)
            say(f"{self._task.source.name} is simulated in one process, on one core: {why}.")
