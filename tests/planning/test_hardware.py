"""The limits that a scheduler or a container sets."""

import os
from pathlib import Path
from types import SimpleNamespace

import jax
import psutil
import pytest

from ecjax import InputError, envs
from ecjax.planning import hardware

GB = 2**30


@pytest.fixture(autouse=True)
def _a_large_empty_node(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=512 * GB))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda self: SimpleNamespace(rss=0))
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    monkeypatch.setattr(hardware, "OWN_CGROUPS", Path("own"))
    monkeypatch.setattr(hardware, "CGROUPS", Path("groups"))
    monkeypatch.delenv("SLURM_CPUS_PER_TASK")


@pytest.mark.parametrize(
    ("variables", "sharing", "gigabytes"),
    [
        ({}, 1, 512),
        ({}, 4, 128),
        ({"STEP_TASKS_PER_NODE": "4(x2),3"}, 1, 128),
        ({"MEM_PER_NODE": "65536", "NTASKS_PER_NODE": "4"}, 4, 16),
        ({"MEM_PER_CPU": "1024", "CPUS_ON_NODE": "8"}, 1, 8),
        ({"MEM_PER_NODE": "0"}, 1, 512),
    ],
)
def test_processes_share_their_jobs_memory(monkeypatch, variables, sharing, gigabytes):
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert hardware.detect(sharing=sharing).host_bytes == gigabytes * GB


@pytest.mark.parametrize(
    "files",
    [
        {
            "own": "0::/job/step",
            "groups/job/memory.max": 3 * GB,
            "groups/job/step/memory.max": "max",
            "groups/job/step/cpu.max": "250000 100000",
        },
        {
            "own": "4:memory:/job/step\n3:cpu,cpuacct:/job",
            "groups/memory/job/memory.limit_in_bytes": 3 * GB,
            "groups/memory/job/step/memory.limit_in_bytes": 2**63 - 4096,
            "groups/cpu/cpu.cfs_quota_us": -1,
            "groups/cpu/cpu.cfs_period_us": 100000,
            "groups/cpu/job/cpu.cfs_quota_us": 250000,
            "groups/cpu/job/cpu.cfs_period_us": 100000,
        },
    ],
    ids=["version 2", "version 1"],
)
def test_control_groups_limit_memory_and_cores(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"{content}\n")
    found = hardware.detect()
    assert (found.host_bytes, found.cores) == (3 * GB, 3)


def test_a_grid_without_the_cpu_back_end_says_how_to_add_it(monkeypatch):
    def no_cpu(backend):
        raise RuntimeError(f"Unknown backend {backend}")

    monkeypatch.setattr(jax, "local_devices", no_cpu)
    with pytest.raises(InputError, match="JAX_PLATFORMS=cuda,cpu"):
        envs.make("grid/cliff", gamma=0.123)
