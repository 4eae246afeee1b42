"""Which cycles make how many updates, worked out on the host.

A CPU decides that as it goes. An accelerator would have to make the host wait for each decision, so
its programs are compiled for a pattern of updates that is known ahead.
"""

import functools
import itertools
import math
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

# The host decides something for an accelerator at most once in this many steps.
STEPS_PER_DECISION = 64
# Each change of bout within a pattern compiles the whole cycle once more.
MOST_CHANGES = 4


class Bout(NamedTuple):
    """The updates that follow one rollout."""

    updates: int
    actor_phase: int = 0
    """Updates since a delayed actor last moved, before the first of these."""


class Chunk(NamedTuple):
    """A fixed number of cycles, as one program."""

    cycles: int
    bouts: tuple[Bout | None, ...]
    """Repeated in turn. For None the device makes as many updates as any cycle can earn, and
    discards those that are not due, which is right for every cycle."""


@dataclass(frozen=True)
class Cadence:
    steps_per_cycle: int
    steps_per_update: Fraction
    learning_starts: int
    actor_period: int
    log_every: int
    unrolled_cycles: int = 1

    def bout(self, cycle: int) -> Bout:
        """The bout of a cycle, counting from 0."""
        before, after = self._updates_in(cycle), self._updates_in(cycle + 1)
        return Bout(after - before, before % self.actor_period) if after > before else Bout(0)

    @property
    def warm_up(self) -> int:
        """The cycles that begin before learning does."""
        return -(-self.learning_starts // self.steps_per_cycle)

    @functools.cached_property
    def usual_chunk(self) -> Chunk:
        """The chunk that nearly all of training is made of."""
        bouts = self._pattern() or (None,)
        turn = len(bouts) if len(bouts) > 1 else self.unrolled_cycles
        shortest = math.ceil(STEPS_PER_DECISION / (turn * self.steps_per_cycle))
        lengths = [turn * count for count in range(shortest, 16 * shortest)]
        between_rows = Fraction(self.log_every, self.steps_per_cycle)

        def calls_per_row(length: int) -> float:
            """Cycles that are left over take a call each."""
            spans = math.floor(between_rows), math.ceil(between_rows)
            calls = max(sum(divmod(span, length)) for span in spans)
            return calls + (len(bouts) - 1) * bool(between_rows % len(bouts))

        # The shortest that is called seldom enough, since a signal has to wait for its end.
        enough = self.log_every / STEPS_PER_DECISION if lengths[0] > 1 else math.inf
        return Chunk(min(lengths, key=lambda n: max(calls_per_row(n), enough)), bouts)

    def next_chunk(self, cycle: int, limit: int) -> Chunk:
        """The chunk to run from `cycle`, which ends at `limit` or before."""
        cycles, bouts = usual = self.usual_chunk
        if cycle + cycles <= limit:
            if cycles > 1 and self._updates_in(cycle) == self._updates_in(cycle + cycles):
                return Chunk(cycles, (Bout(0),))
            if bouts == (None,) or (cycle >= self.warm_up and cycle % len(bouts) == 0):
                return usual
        return Chunk(1, (None,))

    def _updates_in(self, cycles: int) -> int:
        return max(cycles * self.steps_per_cycle - self.learning_starts, 0) // self.steps_per_update

    def _pattern(self) -> tuple[Bout, ...] | None:
        """The bouts that repeat once learning has started, if they are few and simple."""
        period = (self.steps_per_cycle / self.steps_per_update / self.actor_period).denominator
        if period > STEPS_PER_DECISION:
            return None
        bouts = tuple(self.bout(self.warm_up * period + cycle) for cycle in range(period))
        changes = sum(before != after for before, after in itertools.pairwise(bouts))
        return bouts if changes <= MOST_CHANGES else None
