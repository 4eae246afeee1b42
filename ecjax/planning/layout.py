"""How runs are divided into blocks and parts for the hardware at hand.

A block is the runs that are vmapped together. A part is some blocks of one group: it lives on one
device, and is saved as one checkpoint. Runs exchange nothing, so neither do blocks.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

from ecjax import platforms
from ecjax.compiling import side_by_side
from ecjax.config.settings import Schedule, section_of
from ecjax.envs import JaxEnv
from ecjax.errors import InputError
from ecjax.planning import loading, memory
from ecjax.planning.hardware import Hardware
from ecjax.planning.memory import Footprint, Need
from ecjax.planning.plan import Plan, Variant
from ecjax.planning.trial import Trial
from ecjax.training.cadence import Bout, Cadence
from ecjax.training.hparams import Signature, signature
from ecjax.training.program import Call, Program, program_for
from ecjax.training.static_config import StaticConfig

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

    static: StaticConfig
    env: Any
    hparams: Signature
    schedule: Schedule

    def program(self, block_size: int) -> Program:
        env = self.env if isinstance(self.env, JaxEnv) else None
        return program_for(self.static, env, self.hparams, block_size)

    def is_staged(self, host_replay: bool) -> bool:
        """Whether the host calls a cycle's stages one by one."""
        return host_replay or not isinstance(self.env, JaxEnv)

    @functools.cached_property
    def cadence(self) -> Cadence:
        static, period = self.static, self.program(1).stages.agent.actor_period
        updates = static.steps_per_update, static.settings.learning_starts, period
        return Cadence(
            static.steps_per_cycle, *updates, self.schedule.log_every, static.unrolled_cycles
        )

    def footprint(self, padded: bool = False) -> Footprint:
        return self._footprints[padded]

    def calls(self, block_size: int, host_replay: bool, device: Any) -> list[Call]:
        """What a block runs on a device once learning has started, its test included."""
        program, accelerated = self.program(block_size), platforms.is_accelerator(device)
        if self.is_staged(host_replay):
            bout = Bout(program.stages.max_updates) if accelerated else None
            calls = program.stage_calls(device, bout, host_replay)
        else:
            calls = [program.chunk_call(device, self.cadence.usual_chunk if accelerated else None)]
        return calls + ([program.test_call(device)] if self.static.settings.test_episodes else [])

    def need(self, block_size: int, host_replay: bool, hardware: Hardware) -> Need:
        """A block's memory. This compiles its programs, if the hardware has a device."""
        each, device = self.footprint(hardware.pads), hardware.device
        held = block_size * (each.state + each.replay * (not host_replay))
        on_host = block_size * self.footprint().replay * host_replay
        if device is None:
            return Need(held, 0, on_host)
        if (key := (block_size, host_replay, device)) not in self._sized:
            calls = self.calls(*key)
            self._sized[key] = memory.working_bytes(calls, hardware), self.program(block_size)
        return Need(held, self._sized[key][0], on_host)

    @functools.cached_property
    def _footprints(self) -> list[Footprint]:
        state = self.program(1).abstract_state
        return [memory.footprint(state, padded) for padded in (False, True)]

    @functools.cached_property
    def _sized(self) -> dict[Any, tuple[int, Program]]:
        """Programs are held with their sizes, so that none is compiled again for training."""
        return {}


@dataclass(frozen=True)
class Part:
    """Saved with the sweep, because rounding depends on it."""

    runs: list[int]
    """Empty once the part has been split into later ones."""
    block_size: int
    host_replay: bool
    overlap: bool

    @property
    def blocks(self) -> list[list[int]]:
        return in_slices(self.runs, self.block_size)

    def padded(self, block: list[int]) -> list[int]:
        """A block's runs, with the last repeated to fill it."""
        return block + block[-1:] * (self.block_size - len(block))

    def needs(self, group: Group, hardware: Hardware) -> list[Need]:
        return [group.need(self.block_size, self.host_replay, hardware)] * len(self.blocks)


def in_slices(runs: list[int], size: int) -> list[list[int]]:
    return [runs[start : start + size] for start in range(0, len(runs), size)]


def find_groups(plan: Plan) -> dict[int, Group]:
    """The group of each run, once its task and the user's code have passed a short trial."""
    for env in dict.fromkeys(variant.env for variant in plan.variants):
        env.try_out()
    loader, trial = loading.Loader(plan.config.objects), Trial()
    known: dict[Group, Group] = {}

    def group_of(variant: Variant) -> Group:
        settings, env = variant.settings, variant.env
        static = loader.static(variant.agent, settings | {"track": env.tracked}, env.spec)
        schedule = section_of(Schedule, settings)
        group = Group(static, env.generic, signature(variant.hparams), schedule)
        trial.add(variant, static, group.hparams)
        return known.setdefault(group, group)

    by_variant = [group_of(variant) for variant in plan.variants]
    trial.finish()
    return {run: by_variant[plan.seeds.variant_of(run)] for run in plan.runs}


def check_kept(parts: list[dict[str, Any]], groups: dict[int, Group]) -> None:
    if any(groups[run] is not groups[part["runs"][0]] for part in parts for run in part["runs"]):
        raise InputError(
            "runs that were saved together no longer share a program, as when an agent's setting "
            "stops being traced; restore the agent, or train in another folder"
        )


def runs_by_group(groups: dict[int, Group]) -> list[tuple[Group, list[int]]]:
    found: dict[int, tuple[Group, list[int]]] = {}
    for run, group in groups.items():
        found.setdefault(id(group), (group, []))[1].append(run)
    return list(found.values())


def lay_out(plan: Plan, groups: dict[int, Group], hardware: Hardware) -> list[Part]:
    found = runs_by_group(groups)
    shares = [hardware.devices] * len(found)
    if hardware.accelerated:
        # A card takes about as long over half a group as over all of it, so a group is split only
        # to use devices that would else be idle.
        each, spare = divmod(hardware.devices, len(found))
        largest = set(sorted(range(len(found)), key=lambda i: -len(found[i][1]))[:spare])
        shares = [max(each + (i in largest), 1) for i in range(len(found))]
    is_alone = len(found) < hardware.workers

    def divide(group_and_runs: tuple[Group, list[int]], devices: int) -> list[Part]:
        return _divide(plan, *group_and_runs, hardware, devices, is_alone)

    return [part for parts in side_by_side(divide, found, shares) for part in parts]


def fitting_size(
    group: Group, runs: int, largest: int, host_replay: bool, hardware: Hardware, at_once: int = 1
) -> int:
    """A block size that divides `runs` evenly, and at which `at_once` blocks fit on a device."""
    size = largest
    for sizing in (hardware.without_compiler, hardware):
        while True:
            size = math.ceil(runs / math.ceil(runs / size))
            need = group.need(size, host_replay, sizing)
            share = memory.fitting_share([need] * min(at_once, math.ceil(runs / size)), hardware)
            if size == 1:
                memory.check_fits(need, hardware, "a single run")
            if size == 1 or share >= 1:
                break
            size = max(int(size * share), 1)
    return size


def _divide(
    plan: Plan, group: Group, runs: list[int], hardware: Hardware, devices: int, is_alone: bool
) -> list[Part]:
    """Divide a group for some of the devices. It `is_alone` if it may find no other on them."""
    each, given = group.footprint(), plan.layout_options
    host_replay = each.replay > 0 and _wants_host_replay(plan, group, len(runs) / devices, hardware)
    is_staged = group.is_staged(host_replay)
    overlap = is_staged and each.replay > 0 and bool(given.overlap)

    if given.block_size:
        size = min(given.block_size, len(runs))
        for sizing in (hardware.without_compiler, hardware):
            need = group.need(size, host_replay, sizing)
            memory.check_fits(need, hardware, f"a block of {size} runs")
    else:
        at_once = hardware.slots if is_staged or not hardware.accelerated else 1
        per_device = at_once if is_alone or not hardware.accelerated else 1
        largest = math.ceil(len(runs) / (devices * per_device))
        if not hardware.accelerated:
            largest = min(largest, _largest_on_cpu(group))
        size = fitting_size(group, len(runs), largest, host_replay, hardware, at_once)

    # Equal blocks share one program; the last is padded.
    need = group.need(size, host_replay, hardware)
    count = min(
        math.ceil(len(runs) / size / devices),
        PART_BLOCKS,
        max(
            PART_BYTES // (need.held + need.on_host), hardware.slots if hardware.accelerated else 1
        ),
    )
    while count > 1 and memory.fitting_share([need] * count, hardware) < 1:
        count -= 1
    return [Part(some, size, host_replay, overlap) for some in in_slices(runs, count * size)]


def _largest_on_cpu(group: Group) -> int:
    spec = group.static.spec
    is_simulator = not isinstance(group.env, JaxEnv) or spec.family == "body"
    # vmap makes convolutions slow, so they gain nothing from a larger block.
    room = CPU_SIMULATOR_BLOCK_BYTES if is_simulator and not spec.image_side else CPU_BLOCK_BYTES
    return min(CPU_BLOCK_RUNS, max(room // group.footprint().learner, 1))


def _wants_host_replay(
    plan: Plan, group: Group, runs_per_device: float, hardware: Hardware
) -> bool:
    if plan.layout_options.replay_location is not None:
        return plan.layout_options.replay_location == "host"
    device_bytes, host_bytes = hardware.budget
    each = group.footprint(hardware.pads)
    on_device = each.state + each.replay
    # A fused program is much faster, so it is worth running in waves.
    at_once = 1 if isinstance(group.env, JaxEnv) else math.ceil(runs_per_device)
    holds_more = host_bytes // group.footprint().replay > device_bytes // on_device
    return hardware.accelerated and at_once * on_device > device_bytes and holds_more
