import itertools
from fractions import Fraction

import numpy as np
import pytest

from ecjax.training.cadence import Bout, Cadence


def counted_bouts(cadence, cycles):
    """Pay for one update at a time."""
    credit, made = Fraction(-cadence.learning_starts), 0
    for _ in range(cycles):
        credit, before = credit + cadence.steps_per_cycle, made
        while credit >= cadence.steps_per_update:
            credit, made = credit - cadence.steps_per_update, made + 1
        yield Bout(made - before, before % cadence.actor_period if made > before else 0)


def chunks(cadence, rows):
    cycle = 0
    for row in rows:
        while cycle < row:
            chunk = cadence.next_chunk(cycle, row)
            yield chunk
            cycle += chunk.cycles
        assert cycle == row


def test_chunks_make_exactly_the_updates_that_are_due():
    rng, known = np.random.default_rng(0), 0
    for _ in range(200):
        steps, above, below, period = rng.integers(1, [9, 13, 4, 4]).tolist()
        cadence = Cadence(steps, Fraction(above, below), int(rng.integers(300)), period, 1000)
        found = list(chunks(cadence, [*sorted(rng.integers(600, size=2).tolist()), 600]))
        assert len(set(found)) <= 3
        bouts = (b for c in found for b in itertools.islice(itertools.cycle(c.bouts), c.cycles))
        for cycle, (bout, wanted) in enumerate(
            zip(bouts, counted_bouts(cadence, 600), strict=True)
        ):
            assert cadence.bout(cycle) == wanted
            assert bout in (None, wanted)
            known += bout is not None
    assert known > 0.5 * 200 * 600


@pytest.mark.parametrize(
    ("steps", "update_every", "period", "log_every"),
    [
        (4, 4, 1, 10_000),
        (1, 4, 1, 10_000),
        (1, 1, 2, 20_000),
        (7, 4, 1, 10_000),
        (4, Fraction(37, 10), 2, 10_000),
        (1, 1000, 1, 10_000),
        (1, 1, 1, 10_007),
        (100, 2, 1, 4000),
    ],
)
def test_the_host_decides_at_most_once_in_64_steps(steps, update_every, period, log_every):
    cadence = Cadence(steps, Fraction(update_every), 1000, period, log_every)
    rows = [-(-row * log_every // steps) for row in range(1, 51)]
    assert len(list(chunks(cadence, rows))) <= 50 * log_every / 64
