"""Testing a sweep's saved policies under other noise levels."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from concurrent import futures

import jax
import numpy as np
import pandas as pd

from ecjax.errors import InputError
from ecjax.planning.hardware import detect, refuse_fallback
from ecjax.planning.layout import Group, Part
from ecjax.planning.plan import Plan
from ecjax.store.folder import Folder
from ecjax.store.saved import SavedPart
from ecjax.training.hparams import TEST_NOISE

MAX_LEVELS = 32
DEFAULT_EPISODES = 10


def noise_levels(plan: Plan, given: Mapping[str, Sequence[float]]) -> dict[str, list[float]]:
    """Levels of `alpha` and `sigma`: those given, or else zero and the ones trained with."""
    trained = {
        kind: [v.settings[kind] for v in plan.variants if kind in v.settings]
        for kind in ("alpha", "sigma")
    }
    for kind in given:
        if not trained[kind]:
            other = "sigma" if kind == "alpha" else "alpha"
            raise InputError(f"no run of this sweep has the noise {kind}; use {other}")
    levels = given or {
        kind: [0.0, *(value for value in values if isinstance(value, float))]
        for kind, values in trained.items()
    }
    if any(len(set(values)) > MAX_LEVELS for values in levels.values()):
        raise InputError(f"one test takes up to {MAX_LEVELS} noise levels; name fewer")
    return {kind: sorted(set(values)) for kind, values in levels.items()}


def evaluate(
    folder: Folder,
    plan: Plan,
    groups: dict[int, Group],
    levels: Mapping[str, Sequence[float]],
    episodes: int | None,
) -> pd.DataFrame:
    """`run`, `step`, `test_noise`, `episodes` and `test_return`, for each run and level."""
    refuse_fallback()
    manifest, hardware = folder.read_manifest(), detect()
    parts = [Part(**part) for part in manifest.parts]
    devices = jax.local_devices()
    workers = min(len(devices) * hardware.slots, sum(len(part.blocks) for part in parts))

    def test_block(saved: SavedPart, part: Part, block: int) -> pd.DataFrame:
        runs = part.blocks[block]
        trained = groups[runs[0]]
        count = episodes or trained.static.settings.test_episodes or DEFAULT_EPISODES
        own = np.array(levels[_kind(trained)])
        # One batch: each run stands once per level, and meets the same starts at each.
        places = np.minimum(np.arange(part.block_size), len(runs) - 1).repeat(len(own))
        noise = np.tile(own, part.block_size)
        program, chosen = trained.program(part.block_size), [runs[place] for place in places]
        learners = program.of_runs(saved.learners(block, program), places)
        hparams = plan.hparams(chosen) | {TEST_NOISE: noise.astype(np.float32)}
        device = devices[block % len(devices)]
        learners, hparams = jax.device_put((learners, hparams), device)
        subjects = list(map(plan.seed, chosen)), learners, hparams
        step = saved.cycle(block) * trained.static.steps_per_cycle
        threads = max(hardware.cores // workers, 1)
        tested = dataclasses.replace(trained, static=trained.static.testing(count))
        testing = tested.program(len(chosen))
        returns = testing.test_means(trained.env, subjects, step, device, threads)["return"]
        columns = {"step": step, "test_noise": noise, "episodes": count, "test_return": returns}
        table = pd.DataFrame({"run": chosen, **columns})[: len(runs) * len(own)]
        table.loc[table["run"].isin(saved.failed_runs()), "test_return"] = np.nan
        return table

    def blocks() -> Iterator[tuple[SavedPart, Part, int]]:
        for number, part in enumerate(parts):
            if part.runs and _kind(groups[part.runs[0]]) in levels:
                saved = SavedPart(folder, manifest, number)
                yield from ((saved, part, b) for b in range(len(part.blocks)) if saved.cycle(b))

    with futures.ThreadPoolExecutor(workers) as threads:
        tables = list(threads.map(lambda task: test_block(*task), blocks()))
    if not tables:
        raise InputError(f"{folder.name} has no checkpoint; let it train first")
    return pd.concat(tables).sort_values(["run", "test_noise"], ignore_index=True)


def _kind(group: Group) -> str:
    return "sigma" if group.static.spec.num_actions is None else "alpha"
