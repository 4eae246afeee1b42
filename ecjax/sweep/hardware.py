"""What the machine offers."""

import math
import os
import platform
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import psutil

import ecjax

# The rest is left for compilation, checkpoints and errors in the estimates.
USABLE_SHARE = 0.8
LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")


@dataclass(frozen=True)
class Hardware:
    accelerated: bool
    hosts: int
    device_count: int
    """Per host."""
    cores: int
    device_bytes: int
    host_bytes: int

    @property
    def slots(self) -> int:
        """Blocks that one device works on at once."""
        return 1 if self.accelerated else max(self.cores // self.device_count, 1)

    @property
    def workers(self) -> int:
        return self.hosts * self.device_count * self.slots

    @property
    def budget(self) -> tuple[int, int]:
        """Bytes that a sweep may take on a device, and on the host for that device."""
        host_share = self.host_bytes / self.device_count
        return int(USABLE_SHARE * self.device_bytes), int(USABLE_SHARE * host_share)


def detect(memory_gb: float | None = None) -> Hardware:
    devices = jax.local_devices()
    accelerated = devices[0].platform != "cpu"
    host_bytes = free_host_bytes()
    device_bytes = host_bytes // len(devices)
    if stats := accelerated and devices[0].memory_stats():
        device_bytes = stats["bytes_limit"]
    if memory_gb:
        device_bytes = int(memory_gb * 1e9)
    hosts = jax.process_count()
    return Hardware(accelerated, hosts, len(devices), usable_cores(), device_bytes, host_bytes)


def usable_cores() -> int:
    """The cores of this job, which a scheduler or a container may hold below the machine's."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()]
    limits.append(int(os.environ.get("SLURM_CPUS_PER_TASK", 0)))
    limits += [math.ceil(int(quota) / int(period)) for quota, period in _cgroup_limits("cpu.max")]
    return min(limit for limit in limits if limit)


def free_host_bytes() -> int:
    own = psutil.Process().memory_info().rss
    limits = [int(limit) - own for (limit,) in _cgroup_limits("memory.max")]
    return min([psutil.virtual_memory().available, *limits])


def describe(hardware: Hardware) -> dict[str, Any]:
    """The versions and hardware that are saved with the results."""
    versions = {"ecjax": ecjax.__version__, "python": platform.python_version()}
    return {
        "versions": versions | {name: version(name) for name in LIBRARIES},
        "hardware": {
            "system": platform.platform(),
            "device": jax.local_devices()[0].device_kind,
            "hosts": hardware.hosts,
            "devices_per_host": hardware.device_count,
            "cores_per_host": hardware.cores,
        },
    }


def _cgroup_limits(name: str) -> list[list[str]]:
    """The limits set in this process's control group and those above it."""
    membership = Path("/proc/self/cgroup")
    lines = membership.read_text().splitlines() if membership.exists() else []
    groups = [Path(line[4:]) for line in lines if line.startswith("0::/")]
    files = [Path("/sys/fs/cgroup", up, name) for group in groups for up in (group, *group.parents)]
    values = [file.read_text().split() for file in files if file.exists()]
    return [value for value in values if value[0] != "max"]
