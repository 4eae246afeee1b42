"""The host loop: it hands blocks to threads, saves them, logs and hears signals.

Blocks share nothing, so the order in which they are served changes no number.
"""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any, NamedTuple

import jax

from ecjax.compiling import side_by_side
from ecjax.errors import Stopped, StorageError, describe
from ecjax.messages import say
from ecjax.planning import memory
from ecjax.planning.hardware import Hardware
from ecjax.planning.layout import Part
from ecjax.planning.repeating import Tried
from ecjax.platforms import host_device
from ecjax.runtime import signals
from ecjax.runtime.block import Block, Placement
from ecjax.runtime.hosts import Hosts, failure_from
from ecjax.runtime.job import Job
from ecjax.runtime.live import Feed
from ecjax.runtime.progress import Progress
from ecjax.store import files, metrics
from ecjax.store.checkpoints import PartCheckpoints
from ecjax.store.folder import METRICS, Folder, Manifest
from ecjax.store.rows import joined

CHECKPOINT_SECONDS = 600.0
SAVING_SHARE = 0.03
# About what a slow disk takes in two seconds, which bounds the save after a signal.
UNSAVED_BYTES = 400 * 2**20
METRICS_SECONDS = 10.0
METRICS_SHARE = 0.02
TICK_SECONDS = 0.1
# NFS may hide another host's new files for a minute.
VISIBLE_SECONDS = 90.0


class Shortage(NamedTuple):
    """Why a sweep cannot go on as it is laid out."""

    too_large: list[int]
    """Parts that do not fit on a device."""
    failed_at: int | None
    """The bytes that a device held when it ran out of memory."""


class Driver:
    def __init__(
        self,
        tried: Tried,
        folder: Folder,
        manifest: Manifest,
        hardware: Hardware,
        hosts: Hosts,
        check_hold: Callable[[], None],
        feed: Feed,
        began: float,
    ) -> None:
        self._feed = feed
        self._tried, self._plan = tried, tried.plan
        self._folder, self._manifest = folder, manifest
        self._hardware, self._hosts, self._check_hold = hardware, hosts, check_hold
        parts = [Part(**part) for part in manifest.parts]
        self._jobs = [
            Job(number, part, tried.groups[part.runs[0]], PartCheckpoints(folder, number))
            for number, part in enumerate(parts)
            if part.runs
        ]
        self._own = self._jobs[hosts.rank :: hosts.size]
        self._waiting: list[Job] = []
        self._resident: dict[Any, list[Job]] = {device: [] for device in jax.local_devices()}
        self._busy: dict[futures.Future[None], Block] = {}
        self._halt = threading.Event()
        self._signal = 0
        self._failures: list[BaseException] = []
        self._began, self._last_save = began, time.monotonic()
        self._next_metrics = self._last_save
        self._out_of_memory: list[int] = []
        """The bytes that devices held when they ran out."""
        self._save_round, self._save_seconds = 0, 0.0

    def find_checkpoints(self) -> int:
        """Refuse a sweep that cannot go on, before anything is written. Gives the step reached."""
        for job in self._own:
            job.find_checkpoint(self._plan.launch_options.retrain_lost)
            job.check_first_weights(self._tried)
        if any(self._hosts.pool("lost", [job.is_lost for job in self._own])) and self._hosts.leads:
            self._folder.sweep_files.keep(METRICS)
        self._waiting = [job for job in self._own if not job.is_finished()]
        self._began -= max((job.history["seconds"].max(initial=0) for job in self._own), default=0)
        steps = [max(job.saved_cycles) * job.timetable.steps_per_cycle for job in self._own]
        return max(self._hosts.pool("reached", steps))

    def run(self, show_progress: bool) -> Shortage | None:
        """Train until all runs are finished or memory is short.

        This is the one way out of training. A signal, an exception or a failure on another host
        is raised only once all that can be saved has been.
        """
        hosts = self._hosts
        for job in self._own:
            self._feed.restore(job.history)
        if too_large := hosts.pool("too large", self._size_up()):
            return Shortage(too_large, None)
        total = sum(job.steps_per_run * len(job.part.runs) for job in self._jobs)
        done = sum(hosts.gather("began", self._steps_done()))
        threads = futures.ThreadPoolExecutor(self._hardware.workers // self._hardware.host_count)
        with signals.hearing(self._hear):
            progress = Progress(total, done, show_progress and hosts.leads)
            with self._surviving():
                self._work(threads, progress)
            # A thread that is still compiling or testing will change nothing.
            self._halt.set()
            threads.shutdown(wait=False)
            self._save_resident()
            progress.close()
            with self._surviving():
                self._pass_on(now=True)
            failed_at = self._leave()
        if not failed_at:
            return None
        futures.wait(self._busy)
        for job in self._own:
            job.close()
        return Shortage([], min(failed_at))

    def _leave(self) -> list[int]:
        """Write the metrics once all hosts have saved, and raise what stopped any of them."""
        hosts, own = self._hosts, self._failures
        note = {"signal": self._signal, "failed at": self._out_of_memory}
        notes = hosts.gather("saved", note | {"failure": own and hosts.account_of(own[0])}, True)
        failures = own or [failure_from(note["failure"]) for note in notes if note["failure"]]
        heard = max(note["signal"] for note in notes)
        failed_at = [held for note in notes for held in note["failed at"]]
        if not failures:
            hosts.decide("metrics", lambda: self._write_metrics(not heard and not failed_at))
        elif hosts.leads:
            with self._surviving():
                self._write_metrics()
        for text in dict.fromkeys(map(describe, own[1:])):
            if text != describe(failures[0]):
                say(f"Also: {text}")
        if failures:
            raise failures[0]
        if heard:
            raise Stopped(heard)
        return failed_at

    @contextlib.contextmanager
    def _surviving(self) -> Iterator[None]:
        """Note a failure, and have all hosts stop for it."""
        try:
            yield
        except BaseException as error:
            if memory.ran_out(error):
                loads = (memory.load(self._needs_on(d), self._hardware) for d in self._resident)
                self._out_of_memory.append(max(load[0] for load in loads))
            else:
                self._failures.append(error)
            self._halt.set()
            self._hosts.post("stop", True)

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
        hosts = self._hosts
        while True:
            if self._signal:
                hosts.post("stop", True)
            if hosts.notes("stop"):
                return
            hosts.check()
            self._admit()
            if self._halt.is_set():
                continue
            hosts.post("steps", self._steps_done())
            hosts.post("idle", not self._waiting and not any(self._resident.values()))
            if hosts.leads:
                progress.update(sum(hosts.notes("steps")))
            if hosts.notes("idle") == [True] * hosts.size:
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
            if hosts.leads and time.monotonic() >= self._next_metrics:
                self._refresh_metrics()

    def _pass_on(self, now: bool = False) -> None:
        for block in self._busy.values() if now else ():
            self._feed.add(block.take_news())
        self._feed.flush(now)

    def _hear(self, number: int) -> None:
        self._signal = self._signal or number
        self._halt.set()

    def _steps_done(self) -> int:
        return sum(job.steps_done for job in self._own)

    def _needs_on(self, device: Any) -> list[memory.Need]:
        return [need for job in self._resident[device] for need in job.needs]

    def _at_work(self) -> list[Job]:
        return list(itertools.chain(*self._resident.values()))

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
        self._resident[device].append(job)
        placement = Placement(device, memory_device, max(hardware.cores // at_once, 1))
        job.start(self._tried, placement, self._halt.is_set)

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
                job.close()
                jobs.remove(job)

    def _save_if_due(self) -> None:
        hosts = self._hosts
        if hosts.leads:
            slowest = max(hosts.notes("save_seconds"), default=0.0)
            default = max(CHECKPOINT_SECONDS, slowest / SAVING_SHARE)
            interval = self._plan.launch_options.checkpoint_seconds or default
            if time.monotonic() - self._last_save >= interval:
                hosts.post("save", self._save_round + 1)
        called = max(hosts.notes("save"), default=0)
        if called > self._save_round or self._is_much_unsaved():
            began = time.monotonic()
            self._save_resident()
            self._save_round, self._last_save = called, time.monotonic()
            self._save_seconds = self._last_save - began
            hosts.post("save_seconds", self._save_seconds)

    def _is_much_unsaved(self) -> bool:
        jobs = self._at_work()
        unsaved = [job.unsaved for job in jobs]
        # Each save writes the rest of the state too, which should stay the smaller share.
        rest = sum(job.group.footprint().state * len(job.part.runs) for job in jobs)
        much = max(UNSAVED_BYTES, 4 * rest)
        is_cheap = self._save_seconds < SAVING_SHARE * (time.monotonic() - self._last_save)
        # A slot that is filled for the first time must be written some time, so now costs nothing.
        return sum(each.written if is_cheap else each.filled for each in unsaved) > much

    def _save_resident(self) -> None:
        """One part's failure does not keep the others from being saved."""
        for job in self._at_work():
            with self._surviving():
                self._save(job)

    def _save(self, job: Job) -> None:
        self._check_hold()
        job.save()

    def _refresh_metrics(self) -> None:
        """No training depends on metrics.csv, so a fault that may pass does not stop it."""
        try:
            self._write_metrics()
        except StorageError as error:
            if not files.may_pass(error):
                raise
            say(f"metrics.csv is behind, and training goes on: {str(error).partition(';')[0]}.")
            self._next_metrics = time.monotonic() + METRICS_SECONDS

    def _write_metrics(self, is_final: bool = False) -> None:
        began = time.monotonic()
        while True:
            for job in self._jobs:
                if job not in self._own and not job.is_finished():
                    # Its owner may be pruning it.
                    found = job.checkpoints.newest_history()
                    job.history = job.history if found is None else found
            rows = joined(job.rows for job in self._jobs)
            if not is_final or not (lacking := metrics.unfinished_runs(self._manifest, rows)):
                break
            if time.monotonic() - began > VISIBLE_SECONDS:
                raise StorageError(
                    f"the last rows of run {lacking[0]} cannot be seen in {self._folder.name}; "
                    "give all hosts a folder that they share, then repeat the command"
                )
            time.sleep(1)
        self._check_hold()
        metrics.write(self._folder, self._manifest, [rows])
        now = time.monotonic()
        self._next_metrics = now + max(METRICS_SECONDS, (now - began) / METRICS_SHARE)
