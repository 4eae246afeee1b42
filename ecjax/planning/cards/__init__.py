"""Compiling for a card that is not at hand, and what a sweep would cost on it."""

import re
from collections import Counter
from importlib import resources
from importlib.metadata import version
from typing import Any, NamedTuple

from jax.experimental import topologies

from ecjax.envs import HostEnv
from ecjax.errors import InputError
from ecjax.planning import hardware, kernels
from ecjax.planning.layout import Group, Part
from ecjax.training.cadence import STEPS_PER_DECISION
from ecjax.training.loop import UPDATING


class Cost(NamedTuple):
    kernels: float
    waits: float


class Costs(NamedTuple):
    """For a whole block, since its runs share each kernel."""

    step: Cost
    """Per environment step of one run. It includes storing and sampling."""
    update: Cost
    """Per gradient step."""
    test_step: Cost | None
    """Per step of all test episodes together."""
    has_open_loops: bool


def compiler_packages() -> list[str]:
    return [f"jax-cuda13-plugin=={version('jaxlib')}", "nvidia-cuda-nvcc"]


def open_card(name: str) -> tuple[Any, int]:
    """A device that can only be compiled for, and its bytes of memory."""
    if not hardware.NVIDIA.is_installed:
        command = f"pip install {' '.join(compiler_packages())}"
        raise InputError(f"XLA's GPU compiler is not installed; on Linux, run: {command}")
    text = resources.files(__name__).joinpath(f"{name}.txtpb").read_text(encoding="utf-8")
    topology = topologies.get_topology_desc(name, "cuda", target_config=text, topology="1x1x1")
    return topology.devices[0], int(re.findall(r"device_memory_size: (\d+)", text)[0])


def costs(group: Group, part: Part, device: Any) -> Costs:
    static, on_host = group.static, isinstance(group.env, HostEnv)
    counted = {
        call.name: kernels.count(call.compile().as_text() or "", (UPDATING,))
        for call in group.calls(part.block_size, part.host_replay, device)
        if call.device == device
    }
    test = counted.pop("test", None)
    launched: Counter[str] = Counter()
    waits: Counter[str] = Counter()
    for name, counts in counted.items():
        for _ in range(static.settings.rollout if name == "act" else 1):
            launched += counts.kernels
            waits += counts.waits
    has_open_loops = waits.total() > 0

    steps = static.steps_per_cycle
    if group.is_staged(part.host_replay):
        updates: float = group.program(part.block_size).stages.max_updates
        # The host reads each step's actions, or else the rollout that it stores.
        waits[""] += static.settings.rollout if on_host else 1
        waits[""] += part.host_replay and static.settings.prioritized
    else:
        steps *= group.cadence.usual_chunk.cycles
        updates = float(steps / static.steps_per_update)
    updates *= group.program(part.block_size).stages.agent.gradient_steps

    test_step = None
    if test is not None:
        length = 1 if on_host else min(static.spec.time_limit, STEPS_PER_DECISION)
        test_step = Cost(test.kernels.total() / length, (test.waits.total() + on_host) / length)
    return Costs(
        Cost(launched[""] / steps, waits[""] / steps),
        Cost(launched[UPDATING] / updates, waits[UPDATING] / updates),
        test_step,
        has_open_loops,
    )
