"""What the machine offers."""

import dataclasses
import importlib.util
import math
import os
import platform
import re
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import jax
import psutil

import ecjax
from ecjax import platforms
from ecjax.errors import InputError
from ecjax.messages import say

# The rest is left for compiling and saving.
USABLE_HOST_SHARE = 0.8
USABLE_DEVICE_SHARE = 0.9
SHARE_AFTER_RUNNING_OUT = 0.6
# While one block emulates, or its metrics are read, the other has the device.
ACCELERATOR_SLOTS = 2
LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")
DEVICE_FILES = Path("/dev")
OWN_CGROUPS, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


class Kind(NamedTuple):
    """A kind of accelerator, and how to tell without JAX that one is present."""

    name: str
    files: tuple[str, ...]
    packages: tuple[str, ...]
    """Any of these lets JAX use it."""

    @property
    def is_installed(self) -> bool:
        return any(map(importlib.util.find_spec, self.packages))


NVIDIA = Kind("an NVIDIA GPU", ("nvidia[0-9]*",), ("jax_cuda13_plugin", "jax_cuda12_plugin"))
TPU = Kind("a TPU", ("accel[0-9]*", "vfio/[0-9]*"), ("libtpu",))


@dataclass(frozen=True)
class Hardware:
    accelerated: bool
    host_count: int
    device_count: int
    """Per host."""
    cores: int
    device_bytes: int
    """What JAX grants, which on a GPU is only a share of the card."""
    host_bytes: int
    device: Any = None
    """Its compiler says what memory a program needs. If None, only the state's is counted."""
    pads: bool = False
    """Whether arrays are padded to whole tiles, as on a TPU."""

    @property
    def slots(self) -> int:
        """Blocks that one device works on at once."""
        return ACCELERATOR_SLOTS if self.accelerated else max(self.cores // self.device_count, 1)

    @property
    def devices(self) -> int:
        return self.host_count * self.device_count

    @property
    def workers(self) -> int:
        return self.devices * self.slots

    @property
    def budget(self) -> tuple[int, int]:
        """Bytes that a sweep may take on a device, and on the host for that device."""
        share = USABLE_DEVICE_SHARE if self.accelerated else USABLE_HOST_SHARE
        host_bytes = self.host_bytes / self.device_count
        return int(share * self.device_bytes), int(USABLE_HOST_SHARE * host_bytes)

    @property
    def without_compiler(self) -> "Hardware":
        """The same, sizing blocks by their state alone. That rules much out at once."""
        return dataclasses.replace(self, device=None)

    def after_running_out(self, held: int) -> "Hardware":
        """The same, with a budget well below the bytes that a device held when it ran out."""
        share = SHARE_AFTER_RUNNING_OUT * held / self.budget[0]
        return dataclasses.replace(self, device_bytes=int(share * self.device_bytes))

    @property
    def name(self) -> str:
        kind = f"{self.device_count} × {self.device.device_kind}"
        each = kind if self.accelerated else f"the CPU ({self.cores} core(s))"
        return each + (f" on each of {self.host_count} hosts" if self.host_count > 1 else "")


def detect(memory_gb: float | None = None, sharing: int = 1) -> Hardware:
    """`sharing` is the number of the sweep's processes on this host."""
    devices = jax.local_devices()
    tasks = _slurm_number("STEP_TASKS_PER_NODE") or _slurm_number("NTASKS_PER_NODE")
    first, host_bytes = devices[0], free_host_bytes() // max(sharing, tasks)
    device_bytes = int(memory_gb * 1e9) if memory_gb else host_bytes // len(devices)
    if stats := platforms.is_accelerator(first) and first.memory_stats():
        device_bytes = (
            min(device_bytes, stats["bytes_limit"]) if memory_gb else stats["bytes_limit"]
        )
    counts = jax.process_count(), len(devices), usable_cores()
    is_tpu = first.platform == "tpu"
    return Hardware(
        platforms.is_accelerator(first), *counts, device_bytes, host_bytes, first, is_tpu
    )


def granted_share() -> float:
    """The share of a GPU's memory that JAX gives to a process."""
    names = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"
    return float(next(filter(None, map(os.environ.get, names)), 0.75))


def present_kinds() -> list[Kind]:
    """The accelerators that this machine has, unless the user has ruled them out."""
    if jax.config.values["jax_platforms"]:
        return []
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return [
        kind
        for kind in (NVIDIA, TPU)
        if any(any(DEVICE_FILES.glob(pattern)) for pattern in kind.files)
        and not (is_hidden and kind is NVIDIA)
    ]


def refuse_fallback() -> None:
    """JAX goes on with the CPU when an accelerator's plugin is missing or fails to start."""
    for kind in present_kinds() if jax.default_backend() == "cpu" else ():
        if kind.is_installed:
            advice = "the `cuda` extra needs driver 580 or newer, and `cuda12` suits older ones; "
            raise InputError(
                f"this machine has {kind.name}, but JAX failed to start it; "
                + advice * (kind is NVIDIA)
                + "mend the installation, or set JAX_PLATFORMS=cpu to use the CPU"
            )
        # Other hardware has device files like a TPU's.
        if kind is NVIDIA:
            say(f"This machine has {kind.name}, which the `cuda` extra would use.")


def usable_cores() -> int:
    """The cores of this job, which a scheduler or a container may hold below the machine's."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()]
    limits.append(_slurm_number("CPUS_PER_TASK"))
    quotas = _cgroup_limits("", "cpu.max") + _cgroup_limits(
        "cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"
    )
    limits += [math.ceil(quota / period) for quota, period in quotas]
    return min(limit for limit in limits if limit)


def free_host_bytes() -> int:
    """What is free on this host, within the limits of the job or container."""
    found = _cgroup_limits("", "memory.max") + _cgroup_limits("memory", "memory.limit_in_bytes")
    by_cpu = _slurm_number("MEM_PER_CPU") * _slurm_number("CPUS_ON_NODE")
    limits = [limit for (limit,) in found] + [2**20 * (_slurm_number("MEM_PER_NODE") or by_cpu)]
    own = psutil.Process().memory_info().rss
    return min([psutil.virtual_memory().available, *(limit - own for limit in limits if limit)])


def describe(hardware: Hardware) -> dict[str, Any]:
    """The versions and hardware that are saved with the results."""
    versions = {"ecjax": ecjax.__version__, "python": platform.python_version()}
    return {
        "versions": versions | {name: version(name) for name in LIBRARIES},
        "hardware": {
            "system": platform.platform(),
            "device": hardware.device.device_kind,
            "hosts": hardware.host_count,
            "devices_per_host": hardware.device_count,
            "cores_per_host": hardware.cores,
        },
    }


def _slurm_number(name: str) -> int:
    """The largest, where Slurm lists one per node, as in "4(x2),3". Zero if it is unset."""
    return max(
        map(int, re.findall(r"(?:^|,)(\d+)", os.environ.get(f"SLURM_{name}", ""))), default=0
    )


def _cgroup_limits(controller: str, *names: str) -> list[list[int]]:
    """The limits set in this process's control group and those above it.

    Version 1 has a tree per controller. Version 2 has one, whose controller is "".
    """
    lines = OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []
    memberships = (line.split(":", 2) for line in lines)
    groups = [Path(path[1:]) for _, own, path in memberships if controller in own.split(",")]
    folders = [CGROUPS / controller / up for group in groups for up in (group, *group.parents)]
    values = [
        [word for name in names for word in (folder / name).read_text().split()]
        for folder in folders
        if (folder / names[0]).exists()
    ]
    return [list(map(int, value)) for value in values if value[0] not in ("max", "-1")]
