"""How runs are cut into blocks and parts for the hardware at hand.

A block is the runs that are vmapped together. A part is some blocks of one group: it lives on one
device, and is saved as one checkpoint. Runs exchange nothing, so neither do blocks.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import jax

from ecjax.config.settings import Schedule, section_of
from ecjax.envs import JaxEnv
from ecjax.errors import InputError
from ecjax.sweep.hardware import Hardware
from ecjax.sweep.numbers import traced_numbers
from ecjax.sweep.plan import Plan, Variant
from ecjax.sweep.program import Program, Signature, program_for, signature
from ecjax.sweep.recipe import Recipe, RecipeBook

# On a CPU a block's learners should stay in one core's cache.
CPU_BLOCK_BYTES = 1_200_000
# Unless each step of a simulator has a high fixed cost, which a larger block shares.
CPU_SIMULATOR_BLOCK_BYTES = 6_000_000
CPU_BLOCK_RUNS = 512
PART_BYTES = 2 * 10**9
PART_BLOCKS = 64


@dataclass(frozen=True)
class Group:
    """What runs must share to be vmapped together."""

    recipe: Recipe
    env: Any
    numbers: Signature
    schedule: Schedule

    def program(self, block_size: int) -> Program:
        env = self.env if isinstance(self.env, JaxEnv) else None
        return program_for(self.recipe, env, self.numbers, block_size)

    @functools.cached_property
    def footprint(self) -> "Footprint":
        program = self.program(1)
        state, shapes = program.abstract_state, self.recipe.shapes
        example = self.recipe.example_transition()
        rows = shapes.num_envs + program.stages.max_updates * shapes.batch_size
        as_floats = 4 * rows * sum(x.size for x in jax.tree.leaves(example))
        rollout = self.recipe.steps_per_cycle * _bytes(example)
        learner, worlds = _bytes(state.learner), _bytes(state.world)
        tests = worlds * shapes.test_episodes // shapes.num_envs
        scratch = learner + 2 * (worlds + tests) + 4 * (rollout + as_floats)
        return Footprint(
            learner, _bytes(state._replace(memory=None)), _bytes(state.memory), scratch
        )


@dataclass(frozen=True)
class Footprint:
    """Bytes per run."""

    learner: int
    state: int
    replay: int
    scratch: int
    """An estimate of what a cycle needs while it runs."""

    def on_device(self, host_replay: bool) -> int:
        return self.state + self.scratch + (0 if host_replay else self.replay)


@dataclass(frozen=True)
class Part:
    """Saved with the sweep, because rounding depends on it."""

    runs: list[int]
    block_size: int
    host_replay: bool
    overlap: bool

    @property
    def blocks(self) -> list[list[int]]:
        size = self.block_size
        return [self.runs[start : start + size] for start in range(0, len(self.runs), size)]

    def bytes_needed(self, group: Group) -> tuple[int, int]:
        """On the device and on the host."""
        padded, each = len(self.blocks) * self.block_size, group.footprint
        return padded * each.on_device(self.host_replay), padded * each.replay * self.host_replay


def find_groups(plan: Plan) -> dict[int, Group]:
    """The group of each run."""
    book = RecipeBook(plan.config.objects)
    known: dict[Group, Group] = {}

    def group_of(variant: Variant) -> Group:
        settings, env = variant.settings, variant.env
        numbers = signature(traced_numbers(settings, env.spec, env.alpha_map))
        group = Group(book.recipe(settings, env.spec), env, numbers, section_of(Schedule, settings))
        if group not in known:
            group.recipe.check_user_code()
        return known.setdefault(group, group)

    by_variant = [group_of(variant) for variant in plan.variants]
    return {run: by_variant[run // plan.seeds.seeds] for run in plan.runs}


def runs_by_group(groups: dict[int, Group]) -> list[tuple[Group, list[int]]]:
    found: dict[int, tuple[Group, list[int]]] = {}
    for run, group in groups.items():
        found.setdefault(id(group), (group, []))[1].append(run)
    return list(found.values())


def lay_out(plan: Plan, groups: dict[int, Group], hardware: Hardware) -> list[Part]:
    return [
        part for group, runs in runs_by_group(groups) for part in _cut(plan, group, runs, hardware)
    ]


def check_fits(needed: tuple[int, int], hardware: Hardware, what: str) -> None:
    for place, need, have in zip(("device", "host"), needed, hardware.budget, strict=True):
        if need > have:
            raise InputError(
                f"{what} needs {need:,} bytes of {place} memory, and {have:,} can be used; "
                "lower replay_size, hidden or block_size, or use a larger machine"
            )


def _cut(plan: Plan, group: Group, runs: list[int], hardware: Hardware) -> list[Part]:
    each, given = group.footprint, plan.layout
    is_fused = isinstance(group.env, JaxEnv)
    host_replay = each.replay > 0 and _wants_host_replay(plan, group, len(runs), hardware)
    staged = each.replay > 0 and (host_replay or not is_fused)
    overlap = staged and (hardware.accelerated if given.overlap is None else given.overlap)

    one_run = Part(runs[:1], 1, host_replay, overlap).bytes_needed(group)
    check_fits(one_run, hardware, "a single run")
    fitting = min(have // need for need, have in zip(one_run, hardware.budget, strict=True) if need)
    largest = max(fitting // hardware.slots, 1)
    if not hardware.accelerated:
        is_simulator = not is_fused or group.recipe.spec.family == "body"
        # vmap makes convolutions slow, so they gain nothing from a larger block.
        shares_cost = is_simulator and not group.recipe.spec.image_side
        room = CPU_SIMULATOR_BLOCK_BYTES if shares_cost else CPU_BLOCK_BYTES
        largest = min(largest, CPU_BLOCK_RUNS, max(room // each.learner, 1))
    # Equal blocks share one program; the last is padded.
    count = max(math.ceil(len(runs) / largest), hardware.workers)
    size = min(given.block_size or math.ceil(len(runs) / count), len(runs))
    check_fits((size * one_run[0], size * one_run[1]), hardware, f"a block of {size} runs")

    blocks = math.ceil(len(runs) / size)
    per_part = min(
        math.ceil(blocks / (hardware.hosts * hardware.device_count)),
        PART_BLOCKS,
        max(min(fitting, PART_BYTES // sum(one_run)) // size, 1),
    )
    step = per_part * size
    return [
        Part(runs[at : at + step], size, host_replay, overlap) for at in range(0, len(runs), step)
    ]


def _wants_host_replay(plan: Plan, group: Group, runs: int, hardware: Hardware) -> bool:
    if plan.layout.replay_location is not None:
        return plan.layout.replay_location == "host"
    device_bytes, host_bytes = hardware.budget
    each = group.footprint
    # A fused program is much faster, so it is worth running in waves.
    at_once = 1 if isinstance(group.env, JaxEnv) else math.ceil(runs / hardware.workers)
    holds_more = host_bytes // each.replay > device_bytes // each.on_device(False)
    return hardware.accelerated and at_once * each.on_device(False) > device_bytes and holds_more


def _bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
