"""A block of runs as the host sees it: its state, its place in the schedule and its rows."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from ecjax.config.settings import Schedule
from ecjax.envs import HostEnv, Pool
from ecjax.errors import InputError
from ecjax.store.metrics import ROW
from ecjax.sweep import loop, seeding, testing
from ecjax.sweep.layout import Group, Part
from ecjax.sweep.numbers import stacked_numbers
from ecjax.sweep.plan import Plan
from ecjax.sweep.program import HostStages

# Short enough to answer a signal at once, long enough to hide the host's work.
CHUNK_SECONDS = 0.4


@dataclass(frozen=True)
class Timetable:
    """A schedule in whole cycles. Its counts are Python's, so they cannot overflow."""

    schedule: Schedule
    steps_per_cycle: int

    @property
    def last(self) -> int:
        return -(-self.schedule.steps // self.steps_per_cycle)

    def next_row(self, cycle: int, testing: bool) -> int:
        """The first cycle after `cycle` at which a row is due."""
        periods = [self.schedule.log_every, *([self.schedule.test_every] if testing else [])]
        return min(self.last, *(self._next_multiple(cycle, period) for period in periods))

    def test_is_due(self, cycle: int) -> bool:
        return cycle in (self.last, self._next_multiple(cycle - 1, self.schedule.test_every))

    def _next_multiple(self, cycle: int, period: int) -> int:
        step = (cycle * self.steps_per_cycle // period + 1) * period
        return -(-step // self.steps_per_cycle)


@dataclass(frozen=True)
class Placement:
    device: Any
    memory_device: Any
    threads: int
    """For the block's simulators, if they are on the host."""


class Block:
    def __init__(
        self, plan: Plan, group: Group, part: Part, runs: list[int], placement: Placement
    ) -> None:
        self.runs, self.group, self.part, self.placement = runs, group, part, placement
        self.program = group.program(part.block_size)
        self.timetable = Timetable(group.schedule, group.recipe.steps_per_cycle)
        self.lock = threading.Lock()
        """Held while the state, the cycle and the rows change."""
        self.state: loop.State | None = None
        self.cycle = 0
        self.rows: list[np.ndarray] = []
        self._news: list[np.ndarray] = []

        padded = runs + runs[-1:] * (part.block_size - len(runs))
        self._seeds = [plan.seed(run) for run in padded]
        numbers = stacked_numbers([plan.variant(run) for run in padded])
        self._numbers = jax.device_put(numbers, placement.device)
        self._device_seeds = jax.device_put(np.array(self._seeds, np.int32), placement.device)
        self._testing = group.recipe.shapes.test_episodes > 0
        self._chunk_cycles = 1
        self._pool: Pool | None = None
        self._stages: HostStages | None = None

    @property
    def progress(self) -> float:
        return self.cycle / self.timetable.last

    @property
    def finished(self) -> bool:
        return self._logged_cycle >= self.timetable.last

    @property
    def _logged_cycle(self) -> int:
        return int(self.rows[-1]["step"][0]) // self.timetable.steps_per_cycle if self.rows else 0

    def advance(self, halted: Callable[[], bool], clock: Callable[[], float]) -> None:
        """Train for a moment, and add a row if one is due. Once `halted`, nothing changes."""
        if self.state is None:
            self._start()
        due = self.timetable.next_row(self._logged_cycle, self._testing)
        if self.cycle < due and not halted():
            self._train(due, halted)
        if self.cycle == due and not halted():
            self._measure(halted, clock)

    def take_news(self) -> list[np.ndarray]:
        """The rows added since the last call."""
        with self.lock:
            news, self._news = self._news, []
        return news

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()
        self.state = self._pool = self._stages = None

    def _start(self) -> None:
        device, memory_device = self.placement.device, self.placement.memory_device
        state = self.program.init(device, self._device_seeds, self._numbers)
        if self.program.stages.replay is not None:
            seeds = jax.device_put(self._device_seeds, memory_device)
            state = state._replace(memory=self.program.init_memory(memory_device, seeds))
        with self.lock:
            self.state = state

    def _train(self, due: int, halted: Callable[[], bool]) -> None:
        if isinstance(self.group.env, HostEnv) or self.part.host_replay:
            self._train_in_stages(due, halted)
            return
        cycles = min(self._chunk_cycles, due - self.cycle)
        inputs = self._numbers, np.int32(cycles)
        chunk = self.program.chunk.prepare(self.placement.device, self.state, *inputs)
        with self.lock:
            if halted():
                return
            began = time.perf_counter()
            self.state = jax.block_until_ready(chunk(self.state, *inputs))
            self.cycle += cycles
        # Chunks are sized by the clock, which is safe because their ends change no number.
        fitting = int(cycles * CHUNK_SECONDS / (time.perf_counter() - began))
        # Cycles before learning starts are far cheaper than those after it.
        warm_up = -(-self.group.recipe.shapes.learning_starts // self.timetable.steps_per_cycle)
        if self.cycle - cycles < warm_up:
            fitting = min(fitting, warm_up - self.cycle)
        self._chunk_cycles = max(min(fitting, 8 * self._chunk_cycles), 1)

    def _train_in_stages(self, due: int, halted: Callable[[], bool]) -> None:
        if self._stages is None:
            if isinstance(self.group.env, HostEnv):
                count = self.group.recipe.shapes.num_envs
                each = [seeding.training_seeds(seed, count, self.cycle) for seed in self._seeds]
                self._pool = self.group.env.open(np.ravel(each).tolist(), self.placement.threads)
            devices = self.placement.device, self.placement.memory_device
            self._stages = HostStages(self.program, *devices, self._pool, self._numbers)
        deadline = time.perf_counter() + CHUNK_SECONDS
        with self.lock:
            while self.cycle < due and time.perf_counter() < deadline and not halted():
                assert self.state is not None
                self.state = loop.cycle(self._stages, self.state, self._numbers, self.part.overlap)
                self.cycle += 1
            jax.block_until_ready(self.state)

    def _measure(self, halted: Callable[[], bool], clock: Callable[[], float]) -> None:
        assert self.state is not None
        state, device = self.state, self.placement.device
        counts = jax.tree.map(np.array, state.tally)
        totals, steps_per_cycle = counts.totals, self.timetable.steps_per_cycle
        if totals.bad_noise is not None and totals.bad_noise.any():
            raise InputError(self.group.recipe.user.noise_complaint)
        row = np.full(self.part.block_size, np.nan, ROW)
        row["step"] = self.cycle * steps_per_cycle
        with np.errstate(invalid="ignore"):
            row["train_return"] = counts.recent_returns.sum(axis=1, dtype=float) / counts.filled
            row["loss"], row["mean_q"] = (
                totals.loss / totals.updates,
                totals.mean_q / totals.updates,
            )
        tested = self._testing and self.timetable.test_is_due(self.cycle)
        if tested:
            subjects = testing.Subjects(self._seeds, state.learner, self._numbers)
            step, threads = self.cycle * steps_per_cycle, self.placement.threads
            row["test_return"] = testing.mean_returns(
                self.group, subjects, step, device, threads, halted
            )
        if (exact_gap := self.group.env.exact_gap) is not None:
            tables = self.program.policy_tables(device, state.learner, self._numbers)
            row["gap_greedy"], row["gap_mixture"] = exact_gap(np.stack(tables))

        failed = totals.broken | ~np.asarray(self.program.is_finite(device, state.learner))
        failed |= tested & ~np.isfinite(row["test_return"])
        first_bad = np.minimum(
            self._logged_cycle + 1 + totals.healthy_cycles.astype(int), self.cycle
        )
        row["failed_step"] = np.where(failed, first_bad * steps_per_cycle, np.nan)
        for name in ("episodes", "updates", "invalid_steps"):
            row[name] = getattr(totals, name)
        row = row[: len(self.runs)]
        row["run"], row["seconds"] = self.runs, clock()
        _carry_on(row, self.rows[-1] if self.rows else None)

        zeros = jax.device_put(jax.tree.map(np.zeros_like, totals), device)
        with self.lock:
            if not halted():
                self.rows.append(row)
                self._news.append(row)
                self.state = state._replace(tally=state.tally._replace(totals=zeros))


def _carry_on(row: np.ndarray, previous: np.ndarray | None) -> None:
    """Add up the counts, and blank the measurements of runs that have failed."""
    if previous is not None:
        for name in ("episodes", "updates", "invalid_steps"):
            row[name] += previous[name]
        row["failed_step"] = np.fmin(row["failed_step"], previous["failed_step"])
    for name in ("train_return", "test_return", "gap_greedy", "gap_mixture", "loss", "mean_q"):
        row[name][~np.isnan(row["failed_step"])] = np.nan
