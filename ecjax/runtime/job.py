"""A part of a sweep, from its checkpoint to a device and back."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ecjax.envs import HostEnv
from ecjax.errors import InputError
from ecjax.messages import say
from ecjax.planning import memory
from ecjax.planning.layout import Group, Part
from ecjax.planning.repeating import Tried
from ecjax.replay.n_step import close_episodes
from ecjax.runtime.block import Block, Placement, Timetable
from ecjax.runtime.measuring import is_tested
from ecjax.store import saved_replay, snapshot
from ecjax.store.checkpoints import PartCheckpoints
from ecjax.store.pieces import Entry, Piece
from ecjax.store.rows import joined
from ecjax.store.saved_replay import Head
from ecjax.training.loop import State


class Unsaved(NamedTuple):
    """Bytes of replay, roughly."""

    written: int
    filled: int
    """Of those, the ones in slots that were empty."""


class Job:
    """A part that waits for room, is at work on a device, or is finished."""

    def __init__(self, number: int, part: Part, group: Group, checkpoints: PartCheckpoints) -> None:
        self.number, self.part, self.group, self.checkpoints = number, part, group, checkpoints
        self.timetable = Timetable(group.schedule, group.static.steps_per_cycle)
        self.history = joined()
        """As last saved. While the part is at work, its blocks hold newer rows."""
        self.blocks: list[Block] = []
        self.needs: list[memory.Need] = []
        self.saved_cycles = [0] * len(part.blocks)
        self.is_lost = False
        """Whether it was saved once, and must start again all the same."""
        self._saved_marks: list[tuple[int, ...]] = []
        self._heads: dict[int, Head] = {}
        self._entries: list[Entry] | None = []

    @property
    def steps_per_run(self) -> int:
        return self.timetable.last * self.timetable.steps_per_cycle

    @property
    def steps_done(self) -> int:
        cycles = [block.cycle for block in self.blocks] or self.saved_cycles
        sizes = map(len, self.part.blocks)
        return (
            sum(c * n for c, n in zip(cycles, sizes, strict=True)) * self.timetable.steps_per_cycle
        )

    @property
    def rows(self) -> np.ndarray:
        if not self.blocks:
            return self.history
        return joined(row for block in self.blocks for row in block.rows)

    @property
    def unsaved(self) -> Unsaved:
        slots, each = self.group.static.settings.replay_size, self.group.footprint().replay
        per_slot, steps = self.part.block_size * each // slots, self.timetable.steps_per_cycle
        # A checkpoint in format 1 has no pieces to build on.
        saved = [0] * len(self.blocks) if self._entries is None else self.saved_cycles
        spans = [(b.cycle * steps, c * steps) for b, c in zip(self.blocks, saved, strict=False)]
        written = sum(min(now - then, slots) for now, then in spans)
        filled = sum(min(now, slots) - min(then, slots) for now, then in spans)
        return Unsaved(written * per_slot, filled * per_slot)

    def is_finished(self) -> bool:
        last = self.history[self.history["step"] >= self.steps_per_run]
        is_testing = self.group.static.settings.test_episodes > 0
        return len(last) == len(self.part.runs) and (is_tested(last) or not is_testing)

    def find_checkpoint(self, may_retrain: bool) -> None:
        """Find where to go on from, and refuse what cannot. Nothing is written."""
        found = self.checkpoints
        # A finished part needs no replay.
        for with_replay in (False, True):
            checkpoint = found.find_latest(with_replay)
            history = checkpoint.history() if checkpoint else None
            self.history = joined() if history is None else history
            if self.is_finished():
                break
        self.is_lost = checkpoint is None and found.was_saved()
        if self.is_lost and not may_retrain:
            what = "holds no sound checkpoint" if found.passed_over else "has lost its checkpoints"
            raise InputError(
                f"{found.path} {what}, so nothing was changed; restore it from a copy, or train "
                "its runs from their start with --set retrain_lost=true"
            )
        if found.passed_over:
            numbers = ", ".join(each.path.name for each in found.passed_over)
            instead = f"checkpoint {checkpoint.path.name}" if checkpoint else "its start"
            say(
                f"Checkpoint {numbers} of {found.path.name} is damaged or incomplete; "
                f"going on from {instead}."
            )
        if checkpoint is None:
            return
        saved = checkpoint.state()
        self.saved_cycles = saved["cycles"].tolist()
        if (furthest := max(self.saved_cycles)) > self.timetable.last:
            steps = furthest * self.timetable.steps_per_cycle
            raise InputError(f"the sweep is {steps:,} steps long already; give at least that many")
        template = self.group.program(self.part.block_size).abstract_state
        snapshot.fill(template, snapshot.of_block(saved, self.saved_cycles.index(furthest)))

    def check_first_weights(self, tried: Tried) -> None:
        for runs, cycle in zip(self.part.blocks, self.saved_cycles, strict=True):
            for run in () if cycle else set(runs).difference(tried.first_weights):
                if name := tried.plan.variant(run).settings.get("init_from"):
                    raise InputError(
                        f"run {run} has yet to start from {name}, which is gone; restore it"
                    )

    def start(self, tried: Tried, placement: Placement, halted: Callable[[], bool]) -> None:
        """Load the part. Once `halted`, it stays without blocks."""
        blocks = [
            Block(tried.plan, self.group, self.part, runs, placement, tried.first_weights)
            for runs in self.part.blocks
        ]
        if checkpoint := self.checkpoints.latest:
            saved = checkpoint.state()
            for index in np.flatnonzero(self.saved_cycles).tolist():
                block = blocks[index]
                block.state = _restored(block, snapshot.of_block(saved, index))
                block.cycle = self.saved_cycles[index]
                own = self.history[np.isin(self.history["run"], block.runs)]
                block.rows = list(own.reshape(-1, len(block.runs)))
            for piece in checkpoint.replay():
                if halted():
                    return
                state = blocks[piece.block].state
                assert state is not None and state.memory is not None
                columns = saved_replay.put(state.memory.replay, piece).columns
                blocks[piece.block].state = snapshot.with_columns(state, columns)
            self._entries = checkpoint.entries()
        self.blocks = blocks
        self._note_saved(dict(enumerate(blocks)))

    def close(self) -> None:
        for block in self.blocks:
            block.close()
        self.blocks = []

    def save(self) -> None:
        with contextlib.ExitStack() as paused:
            for block in self.blocks:
                paused.enter_context(block.lock)
            sound = {i: b for i, b in enumerate(self.blocks) if b.is_sound and b.cycle}
            if any(block.mark != self._saved_marks[index] for index, block in sound.items()):
                self._save(sound)

    def _save(self, sound: dict[int, Block]) -> None:
        """A block that failed half way through a change stays as it was last saved."""
        stale = [i for i, cycle in enumerate(self.saved_cycles) if cycle and i not in sound]
        old = self._entries
        can_share = old is not None and self.checkpoints.pieces.secure(old)
        arrays: dict[int, snapshot.Arrays] = {}
        shared = [entry for entry in old or [] if entry.block in stale]
        new: list[Iterator[Piece]] = []
        if stale:
            latest = self.checkpoints.latest
            if latest is None or not latest.is_sound(with_replay=not can_share):
                return
            saved = latest.state()
            template = self.group.program(self.part.block_size).abstract_state
            states = {i: snapshot.fill(template, snapshot.of_block(saved, i)) for i in stale}
            arrays = {index: snapshot.named(state) for index, state in states.items()}
            if not can_share:
                new.append(piece for piece in latest.replay() if piece.block in stale)
        for index, block in sound.items():
            assert block.state is not None
            arrays[index] = snapshot.named(block.state)
            if block.state.memory is not None:
                own = [entry for entry in old or [] if entry.block == index]
                head = self._heads.get(index) if can_share else None
                kept, pieces = saved_replay.changes(
                    block.state.memory.replay, self.group.static, block.cycle, index, head, own
                )
                shared += kept
                new.append(pieces)

        cycles = [sound[i].cycle if i in sound else c for i, c in enumerate(self.saved_cycles)]
        stale_runs = [run for index in stale for run in self.part.blocks[index]]
        rows = [row for block in sound.values() for row in block.rows]
        history = joined([self.history[np.isin(self.history["run"], stale_runs)], *rows])
        state = snapshot.stacked([arrays[index] for index in sorted(arrays)], cycles)
        self._entries = self.checkpoints.save(state, history, shared, itertools.chain(*new))
        self.history, self.saved_cycles = history, cycles
        self._note_saved(sound)

    def _note_saved(self, blocks: dict[int, Block]) -> None:
        self._saved_marks = [block.mark for block in self.blocks]
        for index, block in blocks.items():
            if block.state is not None and block.state.memory is not None:
                position = np.array(block.state.memory.replay.position, np.int64)
                self._heads[index] = Head(block.cycle, position)


def _restored(block: Block, saved: snapshot.Arrays) -> State:
    """A block's saved state on its devices, with empty slots."""
    template, where = block.program.abstract_state, block.placement
    state = snapshot.fill(template, saved, functools.cache(block.first_state))
    if isinstance(block.group.env, HostEnv):
        # The simulators start anew, so their open episodes are dropped unscored.
        dropped: Any = np.zeros_like(state.counts.open_sums)
        state = state._replace(counts=state.counts._replace(open_sums=dropped))
        if state.memory is not None:
            closed = close_episodes(state.memory.replay)
            state = state._replace(memory=state.memory._replace(replay=closed))
    kept = jax.device_put(state.memory, where.memory_device)
    state = jax.device_put(state._replace(memory=None), where.device)._replace(memory=kept)
    columns = template.memory.replay.columns if template.memory else ()
    empty = (jnp.zeros(c.shape, c.dtype, device=where.memory_device) for c in columns)
    return snapshot.with_columns(state, tuple(empty))
