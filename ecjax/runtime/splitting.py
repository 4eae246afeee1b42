"""Splitting parts that no longer fit on a device, with their checkpoints.

The new parts follow all others, and the old one keeps its number but no runs. The manifest changes
only once the new checkpoints are whole, so a crash at any point loses nothing.
"""

import dataclasses

import numpy as np

from ecjax.messages import say
from ecjax.planning import layout
from ecjax.planning.hardware import Hardware
from ecjax.planning.layout import Group, Part
from ecjax.store import snapshot
from ecjax.store.checkpoints import Checkpoint, PartCheckpoints
from ecjax.store.folder import Folder, Manifest


def split(
    folder: Folder,
    manifest: Manifest,
    numbers: list[int],
    groups: dict[int, Group],
    hardware: Hardware,
) -> Manifest:
    """Make each block of these parts a part of its own, or several if it is too large."""
    parts = [Part(**part) for part in manifest.parts]
    for number in numbers:
        old = parts[number]
        group = groups[old.runs[0]]
        size = layout.fitting_size(group, old.block_size, old.block_size, old.host_replay, hardware)
        if size < old.block_size:
            say(
                f"Blocks of {old.block_size} runs do not fit in memory. Going on in blocks of "
                f"{size}, which changes their rounding."
            )
        source = PartCheckpoints(folder, number).find_latest()
        for block, runs in enumerate(old.blocks):
            for some in layout.in_slices(runs, size):
                target = PartCheckpoints(folder, len(parts))
                parts.append(dataclasses.replace(old, runs=some, block_size=size))
                # An earlier split may have been cut short.
                target.remove()
                if source is not None:
                    _copy(source, target, group, old, block, parts[-1])
        parts[number] = dataclasses.replace(old, runs=[])

    manifest = dataclasses.replace(manifest, parts=[dataclasses.asdict(part) for part in parts])
    folder.write_manifest(manifest)
    for number in numbers:
        PartCheckpoints(folder, number).remove()
    return manifest


def _copy(
    source: Checkpoint, target: PartCheckpoints, group: Group, old: Part, block: int, new: Part
) -> None:
    saved, history = source.state(), source.history()
    if not (cycle := int(saved["cycles"][block])):
        return
    assert history is not None
    rows = [old.blocks[block].index(run) for run in new.padded(new.runs)]
    program = group.program(old.block_size)
    whole = snapshot.fill(program.abstract_state, snapshot.of_block(saved, block))
    state = snapshot.named(program.of_runs(whole, rows))
    pieces = (
        piece._replace(block=0, first=piece.first[rows], slots=piece.slots[rows])
        for piece in source.replay()
        if piece.block == block
    )
    own = history[np.isin(history["run"], new.runs)]
    target.save(snapshot.stacked([state], [cycle]), own, [], pieces)
