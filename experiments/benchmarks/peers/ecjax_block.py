"""ecjax as a side: all runs in one block on one device, logging rows as in a sweep."""

import jax
import timing

from ecjax.config import parse
from ecjax.planning import layout
from ecjax.planning.plan import make_plan
from ecjax.runtime.block import Block, Placement

settings, runs = timing.workload()
plan = make_plan(
    parse.from_table(settings | {"seeds": runs, "steps": 10**4 * settings["log_every"]})
)
device = jax.local_devices()[0]
blocks = [
    Block(plan, group, layout.Part(own, len(own), False, False), own, Placement(device, device, 1))
    for group, own in layout.runs_by_group(layout.find_groups(plan))
]


def to_the_next_row() -> None:
    for block in blocks:
        while not block.take_news():
            block.advance(lambda: False, lambda: 0.0)


timing.report(to_the_next_row, len(plan.runs) * settings["log_every"])
