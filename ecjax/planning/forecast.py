"""What a sweep would need, worked out without allocating."""

import dataclasses
import math

import pandas as pd
from tqdm import tqdm

from ecjax.config.parse import Config
from ecjax.planning import cards, layout, memory
from ecjax.planning.hardware import Hardware, detect, granted_share
from ecjax.planning.plan import make_plan

# Three checkpoints stand while a new one is written, and the replay that they share has a spare.
CHECKPOINTS_ON_DISK = 4
UNLIMITED = 2**60


def describe(
    config: Config,
    device_gb: float | None = None,
    devices: int | None = None,
    card: str | None = None,
) -> str:
    """The plan for this machine, or for `devices` accelerators of `device_gb` each.

    It compiles only for a `card`, whose own memory is then the default.
    """
    device, device_bytes = cards.open_card(card) if card else (None, 0)
    plan = make_plan(config)
    groups = layout.find_groups(plan)
    hardware = dataclasses.replace(detect(plan.launch_options.memory_gb), device=device)
    if device_gb or card:
        granted = int(granted_share() * (device_gb * 1e9 if device_gb else device_bytes))
        granted = min(granted, int((plan.launch_options.memory_gb or UNLIMITED) * 1e9))
        hardware = Hardware(True, 1, 1, hardware.cores, granted, UNLIMITED, device)
    hardware = dataclasses.replace(hardware, device_count=devices or hardware.device_count)
    parts = layout.lay_out(plan, groups, hardware)

    rows, costs = [], []
    for group, runs in layout.runs_by_group(groups):
        own = [part for part in parts if groups[part.runs[0]] is group]
        variants = (plan.variant(run).settings for run in runs)
        each = group.footprint(hardware.pads)
        names = {
            "env": plan.variant(runs[0]).settings["env"],
            "agent": plan.variant(runs[0]).settings["agent"],
            "criteria": " ".join(dict.fromkeys(v["criterion"] for v in variants)),
        }
        rows.append(
            names
            | {
                "runs": len(runs),
                "steps": f"{group.schedule.steps:,}",
                "blocks": f"{sum(len(part.blocks) for part in own)} × {own[0].block_size}",
                "replay on": "host" if own[0].host_replay else "device",
                "per run": _size(each.state + each.replay),
            }
        )
        if card:
            need = own[0].needs(group, hardware)[0]
            costs.append(_compiled(names, cards.costs(group, own[0], device), need))

    needs = [part.needs(groups[part.runs[0]], hardware) for part in parts]
    on_device, on_host = memory.load([need for each in needs for need in each], hardware)
    disk = sum(g.footprint().state + g.footprint().replay for g in groups.values())
    kind = "accelerator" if hardware.accelerated else f"CPU device with {hardware.slots} core(s)"
    lines = [
        f"{len(plan.runs):,} runs in {len(rows)} group(s)",
        pd.DataFrame(rows).to_string(index=False),
        f"Devices: {hardware.devices} × {device.device_kind if device else kind}, "
        f"{_size(hardware.budget[0])} usable on each",
        f"Memory for all runs: {_size(on_device)} on devices, {_size(on_host)} on hosts",
        f"Waves: {math.ceil(_fillings(needs, hardware) / hardware.devices)}",
        f"Disk: up to about {_size(CHECKPOINTS_ON_DISK * disk)} of checkpoints, before compression",
    ]
    if card:
        return "\n".join([*lines, *costs])
    if device_gb:
        padded = sum(sum(group.footprint(padded=True)[1:]) for group in groups.values())
        lines.append(f"A TPU pads its arrays, so there the runs take up to {_size(padded)}.")
    lines.append("Programs need working memory too, which `--compile-for h100` adds.")
    return "\n".join(lines)


def _compiled(names: dict[str, str], costs: cards.Costs, need: memory.Need) -> str:
    rows = {"environment step": costs.step, "update": costs.update, "test step": costs.test_step}
    table = pd.DataFrame(
        [(f"per {name}", *cost) for name, cost in rows.items() if cost is not None],
        columns=["", "kernels", "host waits"],
    )
    lines = [
        f"\n{', '.join(names.values())}",
        table.to_string(index=False, formatters=[str, "{:,.1f}".format, "{:.3g}".format]),
        f"Memory per block: {_size(need.held)} of state, {_size(need.working)} of working memory",
    ]
    if costs.has_open_loops:
        lines.append("The task has loops of unknown length, each counted as one turn and one wait.")
    return "\n".join(lines)


def _fillings(needs: list[list[memory.Need]], hardware: Hardware) -> int:
    """How many times a device is filled, taking the parts in order."""
    count = 1
    held: list[memory.Need] = []
    for more in needs:
        if not memory.has_room(held, more, hardware):
            count, held = count + 1, []
        held += more
    return count


def _size(count: int) -> str:
    return tqdm.format_sizeof(count, "B")
