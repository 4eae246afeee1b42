"""The host loop: it hands blocks to threads, saves them, logs and hears signals.

Blocks share nothing, so the order in which they are served changes no number.
"""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from ecjax.errors import Stopped
from ecjax.store import metrics
from ecjax.store.checkpoints import HISTORY, PartCheckpoints
from ecjax.store.folder import Folder, Manifest
from ecjax.sweep import memory, signals, snapshot
from ecjax.sweep.block import Block, Placement, Timetable
from ecjax.sweep.compiling import side_by_side
from ecjax.sweep.hardware import Hardware, host_device
from ecjax.sweep.layout import Group, Part
from ecjax.sweep.live import Feed
from ecjax.sweep.plan import Plan
from ecjax.sweep.progress import Progress, say
from ecjax.sweep.team import Team

CHECKPOINT_SECONDS = 600.0
SAVING_SHARE = 0.03
METRICS_SECONDS = 10.0
METRICS_SHARE = 0.02
TICK_SECONDS = 0.1


@dataclass(eq=False)
class Job:
    """A part, waiting for room, at work on a device, or finished."""

    number: int
    part: Part
    group: Group
    checkpoints: PartCheckpoints
    history: np.ndarray = field(default_factory=lambda: np.empty(0, metrics.ROW))
    """As last saved. While the part is at work, its blocks hold newer rows."""
    blocks: list[Block] = field(default_factory=list)
    saved: list[tuple[int, int]] = field(default_factory=list)
    needs: list[memory.Need] = field(default_factory=list)

    @property
    def steps_per_run(self) -> int:
        timetable = Timetable(self.group.schedule, self.group.recipe.steps_per_cycle)
        return timetable.last * timetable.steps_per_cycle

    @property
    def steps_done(self) -> int:
        if self.blocks:
            cycles = sum(block.cycle * len(block.runs) for block in self.blocks)
            return cycles * self.group.recipe.steps_per_cycle
        return int(self.history["step"].max(initial=0)) * len(self.part.runs)

    @property
    def marks(self) -> list[tuple[int, int]]:
        return [(block.cycle, len(block.rows)) for block in self.blocks]

    def is_finished(self) -> bool:
        return np.count_nonzero(self.history["step"] >= self.steps_per_run) == len(self.part.runs)


class Shortage(NamedTuple):
    """Why a sweep cannot go on as it is laid out."""

    too_large: list[int]
    """Parts that do not fit on a device."""
    failed_at: int | None
    """The bytes that a device held when it ran out of memory."""


class Driver:
    def __init__(
        self,
        plan: Plan,
        groups: dict[int, Group],
        folder: Folder,
        manifest: Manifest,
        hardware: Hardware,
        team: Team,
        check_hold: Callable[[], None],
        feed: Feed,
        began: float,
    ) -> None:
        self._feed = feed
        self._plan, self._folder, self._manifest = plan, folder, manifest
        self._hardware, self._team, self._check_hold = hardware, team, check_hold
        parts = [Part(**part) for part in manifest.parts]
        self._jobs = [
            Job(number, part, groups[part.runs[0]], PartCheckpoints(folder, number))
            for number, part in enumerate(parts)
            if part.runs
        ]
        self._own = self._jobs[team.rank :: team.size]
        self._waiting: list[Job] = []
        self._resident: dict[Any, list[Job]] = {device: [] for device in jax.local_devices()}
        self._busy: dict[futures.Future[None], Block] = {}
        self._halt = threading.Event()
        self._signal = 0
        self._began, self._last_save = began, time.monotonic()
        self._next_metrics = self._last_save
        self._out_of_memory: list[int] = []
        """The bytes that devices held when they ran out."""
        self._save_round = 0

    def run(self, show_progress: bool) -> Shortage | None:
        """Train until all runs are finished or memory is short. A signal raises `Stopped`.

        In each case, all that can be saved has been.
        """
        self._find_checkpoints()
        if too_large := self._team.pool("too large", self._size_up()):
            return Shortage(too_large, None)
        total = sum(job.steps_per_run * len(job.part.runs) for job in self._jobs)
        done = sum(self._team.gather("began", self._steps_done()))
        progress = Progress(total, done, show_progress and self._team.leads)
        threads = futures.ThreadPoolExecutor(self._hardware.workers // self._hardware.hosts)
        try:
            with signals.hearing(self._hear), contextlib.closing(progress):
                with self._surviving_shortage():
                    self._work(threads, progress)
                self._halt.set()
                for job in itertools.chain(*self._resident.values()):
                    with self._surviving_shortage():
                        self._save(job)
                self._pass_on(now=True)
                heard = max(self._team.gather("saved", self._signal))
                failed_at = self._team.pool("failed at", self._out_of_memory)
                self._team.decide("metrics", self._write_metrics)
        finally:
            # A thread that is still compiling or testing will change nothing.
            self._halt.set()
            threads.shutdown(wait=False)
        if heard:
            raise Stopped(heard)
        if not failed_at:
            return None
        futures.wait(self._busy)
        for job in self._own:
            for block in job.blocks:
                block.close()
        return Shortage([], min(failed_at))

    @contextlib.contextmanager
    def _surviving_shortage(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not memory.ran_out(error):
                raise
            loads = (
                memory.load(self._needs_on(device), self._hardware) for device in self._resident
            )
            self._out_of_memory.append(max(load[0] for load in loads))
            self._team.post("out of memory", True)

    def _find_checkpoints(self) -> None:
        for job in self._own:
            if checkpoint := job.checkpoints.find_latest(say):
                job.history = checkpoint.history()
                self._feed.restore(job.history)
            if not job.is_finished():
                self._waiting.append(job)
        self._began -= max((job.history["seconds"].max(initial=0) for job in self._own), default=0)

    def _size_up(self) -> list[int]:
        """Compile for the unfinished parts, and name those that do not fit on a device."""

        def fits(job: Job) -> bool:
            # A block far too large may not even compile.
            for hardware in (self._hardware.without_compiler, self._hardware):
                job.needs = job.part.needs(job.group, hardware)
                if memory.fitting_share(job.needs, hardware) < 1:
                    return False
            return True

        fitting = zip(self._waiting, side_by_side(fits, self._waiting), strict=True)
        return [job.number for job, does_fit in fitting if not does_fit]

    def _work(self, threads: futures.Executor, progress: Progress) -> None:
        team = self._team
        while True:
            if self._signal:
                team.post("stop", self._signal)
            if stops := team.notes("stop"):
                self._signal = stops[0]
                return
            if team.notes("out of memory"):
                return
            self._admit()
            team.post("steps", self._steps_done())
            team.post("idle", not self._waiting and not any(self._resident.values()))
            if team.leads:
                progress.update(sum(team.notes("steps")))
            if team.notes("idle") == [True] * team.size:
                return

            self._hand_out(threads)
            if not self._busy:
                time.sleep(TICK_SECONDS)
            for future in futures.wait(self._busy, TICK_SECONDS, futures.FIRST_COMPLETED).done:
                self._feed.add(self._busy.pop(future).take_news())
                future.result()
            self._hand_out(threads)
            self._pass_on()
            self._retire()
            self._save_if_due()
            if team.leads and time.monotonic() >= self._next_metrics:
                self._write_metrics()

    def _pass_on(self, now: bool = False) -> None:
        for block in self._busy.values() if now else ():
            self._feed.add(block.take_news())
        try:
            self._feed.flush(now)
        except BaseException:
            # A tracker's fault must not cost any training.
            self._halt.set()
            self._save_resident()
            raise

    def _hear(self, number: int) -> None:
        self._signal = number
        self._halt.set()

    def _steps_done(self) -> int:
        return sum(job.steps_done for job in self._own)

    def _needs_on(self, device: Any) -> list[memory.Need]:
        return [need for job in self._resident[device] for need in job.needs]

    def _admit(self) -> None:
        """Start waiting parts, in order, while some device has room for the next."""
        while self._waiting and not self._halt.is_set():
            held, more = {d: self._needs_on(d) for d in self._resident}, self._waiting[0].needs
            roomy = [
                device for device in held if memory.has_room(held[device], more, self._hardware)
            ]
            if not roomy:
                return
            self._start(self._waiting.pop(0), min(roomy, key=lambda device: len(held[device])))

    def _start(self, job: Job, device: Any) -> None:
        hardware = self._hardware
        count = sum(len(other.part.blocks) for other in self._own)
        # An accelerator's blocks take turns to emulate.
        at_once = min(
            count, hardware.device_count * (1 if hardware.accelerated else hardware.slots)
        )
        memory_device = host_device() if job.part.host_replay else device
        placement = Placement(device, memory_device, max(hardware.cores // at_once, 1))
        self._resident[device].append(job)
        blocks = [Block(self._plan, job.group, job.part, r, placement) for r in job.part.blocks]
        if job.checkpoints.latest:
            snapshot.restore(blocks, job.checkpoints.latest)
        job.blocks = blocks
        job.saved = job.marks

    def _hand_out(self, threads: futures.Executor) -> None:
        """Give each free slot the block that is furthest behind."""
        busy = set(self._busy.values())
        for device, jobs in self._resident.items():
            free = self._hardware.slots - sum(block.placement.device == device for block in busy)
            ready = [b for job in jobs for b in job.blocks if b not in busy and not b.finished]
            for block in sorted(ready, key=lambda block: block.progress)[:free]:
                self._busy[threads.submit(block.advance, self._halt.is_set, self._clock)] = block

    def _clock(self) -> float:
        return time.monotonic() - self._began

    def _retire(self) -> None:
        for jobs in self._resident.values():
            for job in [job for job in jobs if all(block.finished for block in job.blocks)]:
                self._save(job)
                for block in job.blocks:
                    block.close()
                job.blocks = []
                jobs.remove(job)

    def _save_if_due(self) -> None:
        if self._team.leads:
            slowest = max(self._team.notes("save_seconds"), default=0.0)
            default = max(CHECKPOINT_SECONDS, slowest / SAVING_SHARE)
            interval = self._plan.machine.checkpoint_seconds or default
            if time.monotonic() - self._last_save >= interval:
                self._team.post("save", self._save_round + 1)
        if (called := max(self._team.notes("save"), default=0)) > self._save_round:
            began = time.monotonic()
            self._save_resident()
            self._save_round, self._last_save = called, time.monotonic()
            self._team.post("save_seconds", self._last_save - began)

    def _save_resident(self) -> None:
        for jobs in self._resident.values():
            for job in jobs:
                self._save(job)

    def _save(self, job: Job) -> None:
        with contextlib.ExitStack() as paused:
            for block in job.blocks:
                paused.enter_context(block.lock)
            if job.marks != job.saved and all(block.is_sound for block in job.blocks):
                self._check_hold()
                history = snapshot.history(job.blocks)
                job.checkpoints.save(snapshot.items(job.blocks), history)
                job.history, job.saved = history, job.marks

    def _write_metrics(self) -> None:
        began = time.monotonic()
        for job in self._jobs:
            if job not in self._own:
                job.history = _others_history(job)
        rows = [snapshot.history(job.blocks) if job.blocks else job.history for job in self._jobs]
        self._check_hold()
        metrics.write(self._folder, self._manifest, rows)
        now = time.monotonic()
        self._next_metrics = now + max(METRICS_SECONDS, (now - began) / METRICS_SHARE)


def _others_history(job: Job) -> np.ndarray:
    """Another host's rows, as of its last checkpoint."""
    for checkpoint in job.checkpoints.newest_first():
        # Its owner may prune it at any moment.
        with contextlib.suppress(OSError):
            if checkpoint.is_sound(only=[HISTORY]):
                return checkpoint.history()
    return job.history
