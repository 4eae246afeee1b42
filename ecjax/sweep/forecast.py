"""What a sweep would need, worked out without compiling or allocating."""

import dataclasses
import math

import pandas as pd
from tqdm import tqdm

from ecjax.config.parse import Config
from ecjax.sweep import hardware as machine
from ecjax.sweep import layout
from ecjax.sweep.plan import make_plan

# A checkpoint is written before the older of the two kept ones is removed.
CHECKPOINTS_ON_DISK = 3
UNLIMITED = 2**60


def describe(config: Config, device_gb: float | None = None, devices: int | None = None) -> str:
    """The plan for this machine, or for `devices` accelerators of `device_gb` each."""
    plan = make_plan(config)
    groups = layout.find_groups(plan)
    hardware = machine.detect(plan.machine.memory_gb)
    if device_gb:
        stated = {"device_bytes": int(device_gb * 1e9), "host_bytes": UNLIMITED}
        hardware = dataclasses.replace(hardware, accelerated=True, device_count=1, **stated)
    hardware = dataclasses.replace(hardware, device_count=devices or hardware.device_count)
    parts = layout.lay_out(plan, groups, hardware)

    rows = []
    for group, runs in layout.runs_by_group(groups):
        own = [part for part in parts if groups[part.runs[0]] is group]
        variants = (plan.variant(run).settings for run in runs)
        rows.append(
            {
                "env": plan.variant(runs[0]).settings["env"],
                "agent": group.recipe.agent,
                "criteria": " ".join(dict.fromkeys(v["criterion"] for v in variants)),
                "runs": len(runs),
                "steps": f"{group.schedule.steps:,}",
                "blocks": f"{sum(len(part.blocks) for part in own)} × {own[0].block_size}",
                "replay on": "host" if own[0].host_replay else "device",
                "per run": _size(group.footprint.on_device(host_replay=False)),
            }
        )

    needs = [part.bytes_needed(groups[part.runs[0]]) for part in parts]
    on_device, on_host = (sum(column) for column in zip(*needs, strict=True))
    count = hardware.hosts * hardware.device_count
    waves = math.ceil(_loads(needs, hardware.budget) / count)
    disk = sum(g.footprint.state + g.footprint.replay for g in groups.values())
    kind = "accelerator" if hardware.accelerated else f"CPU device with {hardware.slots} core(s)"
    return "\n".join(
        [
            f"{len(plan.runs):,} runs in {len(rows)} group(s)",
            pd.DataFrame(rows).to_string(index=False),
            f"Devices: {count} × {kind}, {_size(hardware.budget[0])} usable on each",
            f"Memory for all runs: {_size(on_device)} on devices, {_size(on_host)} on hosts",
            f"Waves: {waves}",
            f"Disk: at most {_size(CHECKPOINTS_ON_DISK * disk)} of checkpoints, before compression",
        ]
    )


def _loads(needs: list[tuple[int, int]], budget: tuple[int, int]) -> int:
    """How many times a device is filled, taking the parts in order."""
    count, held = 1, (0, 0)
    for need in needs:
        held = (held[0] + need[0], held[1] + need[1])
        if held[0] > budget[0] or held[1] > budget[1]:
            count, held = count + 1, need
    return count


def _size(count: int) -> str:
    return tqdm.format_sizeof(count, "B")
