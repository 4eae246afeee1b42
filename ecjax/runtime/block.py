"""A block of runs as the host sees it: its state, its place in the schedule and its rows."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from ecjax import platforms
from ecjax.config.settings import Schedule
from ecjax.envs import HostEnv, Pool
from ecjax.errors import InputError
from ecjax.planning.layout import Group, Part
from ecjax.planning.plan import Plan
from ecjax.runtime import measuring
from ecjax.runtime.host_stages import HostStages
from ecjax.store import snapshot
from ecjax.training import loop, seeding
from ecjax.training.hparams import AS_TRAINED, TEST_NOISE, HParams
from ecjax.training.program import Readings

# Short enough to answer a signal at once, long enough to hide the host's work.
TURN_SECONDS = 0.4

Chunks = list[tuple[Callable[..., loop.State], int]]
"""Compiled chunks, each with its number of cycles."""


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
        self,
        plan: Plan,
        group: Group,
        part: Part,
        runs: list[int],
        placement: Placement,
        first_weights: Mapping[int, snapshot.Arrays] | None = None,
    ) -> None:
        self.runs, self.group, self.part, self.placement = runs, group, part, placement
        self.program = group.program(part.block_size)
        self.timetable = Timetable(group.schedule, group.static.steps_per_cycle)
        self.lock = threading.Lock()
        """Held while the state, the cycle and the rows change."""
        self.is_sound = True
        """False once such a change has failed half way. The block must then not be saved."""
        self.state: loop.State | None = None
        self.cycle = 0
        self.rows: list[np.ndarray] = []
        self._news: list[np.ndarray] = []

        padded = part.padded(runs)
        self._seeds = [plan.seed(run) for run in padded]
        hparams = plan.hparams(padded)
        self._hparams = jax.device_put(hparams, placement.device)
        self._device_seeds = jax.device_put(np.array(self._seeds, np.int32), placement.device)
        self._first_weights = [(first_weights or {}).get(run, {}) for run in padded]
        self._testing = group.static.settings.test_episodes > 0
        self._envs = [plan.variant(run).env for run in padded]
        self._is_accelerated = platforms.is_accelerator(placement.device)
        self._is_staged = group.is_staged(part.host_replay)
        self._cycles_per_turn = 1
        self._pool: Pool | None = None
        self._stages: HostStages | None = None

    @property
    def progress(self) -> float:
        return self.cycle / self.timetable.last

    @property
    def finished(self) -> bool:
        is_at_end = self._logged_cycle >= self.timetable.last
        return is_at_end and (not self._testing or measuring.is_tested(self.rows[-1]))

    @property
    def mark(self) -> tuple[int, ...]:
        """Differs whenever there is something new to save."""
        return self.cycle, len(self.rows), self.finished

    @property
    def _logged_cycle(self) -> int:
        return int(self.rows[-1]["step"][0]) // self.timetable.steps_per_cycle if self.rows else 0

    def advance(self, halted: Callable[[], bool], clock: Callable[[], float]) -> None:
        """Train for a moment, and add a row if one is due. Once `halted`, nothing changes."""
        if self.state is None:
            state = self.first_state()
            with self.lock:
                self.state = state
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

    def first_state(self) -> loop.State:
        device, memory_device = self.placement.device, self.placement.memory_device
        state = self.program.init(device, self._device_seeds, self._hparams)
        if any(self._first_weights):
            state = jax.device_put(snapshot.overwritten(state, self._first_weights), device)
        if self.program.stages.replay is not None:
            seeds = jax.device_put(self._device_seeds, memory_device)
            state = state._replace(memory=self.program.init_memory(memory_device, seeds))
        return state

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        with self.lock:
            self.is_sound = False
            yield
            self.is_sound = True

    def _train(self, due: int, halted: Callable[[], bool]) -> None:
        if self._is_staged:
            self._train_in_stages(due, halted)
            return
        chunks, before = self._next_chunks(due, self._cycles_per_turn), self.cycle
        with self._changing():
            if halted():
                return
            began = time.perf_counter()
            self._queue(chunks)
            jax.block_until_ready(self.state)
        # Turns are sized by the clock, which is safe because their ends change no number.
        fitting = int((self.cycle - before) * TURN_SECONDS / (time.perf_counter() - began))
        # Cycles before learning starts are far cheaper than those after it.
        if before < self.group.cadence.warm_up:
            fitting = min(fitting, self.group.cadence.warm_up - self.cycle)
        self._cycles_per_turn = max(min(fitting, 8 * self._cycles_per_turn), 1)
        if ahead := self._chunks_ahead(due):
            with self._changing():
                if not halted():
                    self._queue(ahead)

    def _next_chunks(self, limit: int, wanted: int) -> Chunks:
        """About `wanted` cycles that end by `limit`. This may compile, so hold no lock."""
        device, end = self.placement.device, min(self.cycle + wanted, limit)
        if not self._is_accelerated:
            count = np.int32(min(end - self.cycle, 2**31 - 1))
            any_length = self.program.chunk.prepare(device, self.state, self._hparams, count)
            return [(lambda *inputs: any_length(*inputs, count), int(count))]
        chunks: Chunks = []
        cycle = self.cycle
        while cycle < end:
            chunk = self.group.cadence.next_chunk(cycle, limit)
            compiled = self.program.fixed_chunk(chunk).prepare(device, self.state, self._hparams)
            chunks.append((compiled, chunk.cycles))
            cycle += chunk.cycles
        return chunks

    def _chunks_ahead(self, limit: int) -> Chunks:
        """Work that keeps an accelerator busy while the host reads metrics and ends the turn."""
        if self._is_staged or not self._is_accelerated:
            return []
        return self._next_chunks(limit, self._cycles_per_turn // 4 + 1)

    def _queue(self, chunks: Chunks) -> None:
        for chunk, cycles in chunks:
            self.state = chunk(self.state, self._hparams)
            self.cycle += cycles

    def _train_in_stages(self, due: int, halted: Callable[[], bool]) -> None:
        if self._stages is None:
            if isinstance(self.group.env, HostEnv):
                count = self.group.static.settings.num_envs
                each = [seeding.training_seeds(seed, count, self.cycle) for seed in self._seeds]
                self._pool = self.group.env.open(np.ravel(each).tolist(), self.placement.threads)
            devices = self.placement.device, self.placement.memory_device
            self._stages = HostStages(
                self.program, *devices, self._pool, self._hparams, self.part.overlap
            )
        deadline, overlap = time.perf_counter() + TURN_SECONDS, self.part.overlap
        failure = None
        with self._changing():
            try:
                while self.cycle < due and time.perf_counter() < deadline and not halted():
                    assert self.state is not None
                    earned_in = self.cycle - overlap
                    bout = self.group.cadence.bout(earned_in) if self._is_accelerated else None
                    self.state = loop.cycle(self._stages, self.state, self._hparams, overlap, bout)
                    self.cycle += 1
            except BaseException as error:
                # A simulator fails before its cycle has given any of the state away.
                if any(leaf.is_deleted() for leaf in jax.tree.leaves(self.state)):
                    raise
                failure = error
            jax.block_until_ready(self.state)
        if failure is not None:
            raise failure

    def _measure(self, halted: Callable[[], bool], clock: Callable[[], float]) -> None:
        assert self.state is not None
        state, cycle, device = self.state, self.cycle, self.placement.device
        is_due = self._testing and self.timetable.test_is_due(cycle)
        tests = self._test(state.learner, halted) if is_due else {}
        if cycle == self._logged_cycle:
            # The sweep was shortened to this row, which lacks only its tests.
            with self._changing():
                if not halted():
                    self.rows[-1] = measuring.with_tests(self.rows[-1], tests)
            return
        readings, zeros = self.program.read(device, state.learner, state.counts, self._hparams)
        ahead = self._chunks_ahead(self.timetable.next_row(cycle, self._testing))
        # Exact gaps can take long, so a save waits for them only where that keeps a device busy.
        row = None if ahead else self._row(cycle, readings, tests, clock)
        with self._changing():
            if halted():
                return
            self.state = state._replace(counts=state.counts._replace(totals=zeros))
            self._queue(ahead)
            self.rows.append(self._row(cycle, readings, tests, clock) if row is None else row)
            self._news.append(self.rows[-1])

    def _test(self, learner: loop.Learner, halted: Callable[[], bool]) -> measuring.Columns:
        """The usual test and, at the end, those at the training noise."""
        static, where = self.group.static, self.placement

        def means(kind: str, hparams: HParams, repeats: Iterable[int]) -> dict[str, np.ndarray]:
            subjects, step = (self._seeds, learner, hparams), self.cycle * static.steps_per_cycle
            found = self.program.test_means(
                self.group.env, subjects, step, where.device, where.threads, halted, repeats
            )
            return {f"{kind}_{name}": values for name, values in found.items()}

        columns = means("test", self._hparams, [0])
        if self.cycle == self.timetable.last:
            each, runs = static.settings.test_episodes, self.part.block_size
            count = measuring.noisy_tests(self.group.schedule, static.spec.time_limit, each)
            noise = jax.device_put(np.full(runs, AS_TRAINED, np.float32), where.device)
            columns |= means("noisy", self._hparams | {TEST_NOISE: noise}, range(1, count + 1))
            columns["noisy_episodes"] = np.full(runs, count * each)
        return columns

    def _row(
        self, cycle: int, readings: Readings, tests: measuring.Columns, clock: Callable[[], float]
    ) -> np.ndarray:
        counts, is_finite, policies = jax.device_get(readings)
        totals, steps_per_cycle = counts.totals, self.timetable.steps_per_cycle
        if totals.bad_noise is not None and totals.bad_noise.any():
            # What it has learned since its last save is wrong.
            self.is_sound = False
            raise InputError(self.group.static.user.noise_complaint)
        track = self.group.static.settings.track
        row = measuring.counted(counts, track)
        row["step"] = cycle * steps_per_cycle
        if policies is not None:
            for env in dict.fromkeys(self._envs):
                assert env.exact_gap is not None
                own = np.array([each is env for each in self._envs])
                gaps = env.exact_gap(np.stack(policies)[:, own])
                row["gap_greedy"][own], row["gap_mixture"][own] = gaps
        first_bad = np.minimum(self._logged_cycle + 1 + totals.healthy_cycles.astype(int), cycle)
        failed = totals.broken | ~is_finite
        row["failed_step"] = np.where(failed, first_bad * steps_per_cycle, np.nan)
        row = row[: len(self.runs)]
        row["run"], row["seconds"] = self.runs, clock()
        row = measuring.carried_on(row, self.rows[-1] if self.rows else None, track)
        return measuring.with_tests(row, tests)
