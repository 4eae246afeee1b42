"""Testing a sweep's saved policies under other noise levels, and on other tasks."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from concurrent import futures
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

from ecjax.envs import Env, JaxEnv
from ecjax.errors import InputError
from ecjax.planning import loading
from ecjax.planning.hardware import detect, refuse_fallback
from ecjax.planning.layout import Part
from ecjax.policies.conditions import Condition, Tasks
from ecjax.store.folder import Folder, Manifest
from ecjax.store.saved import SavedPart
from ecjax.training.hparams import TEST_NOISE, HParams, Signature, hparams_of, signature
from ecjax.training.program import Program, program_for
from ecjax.training.static_config import StaticConfig

MAX_LEVELS = 32
DEFAULT_EPISODES = 10


class _Test(NamedTuple):
    """What runs must share to be tested in one batch."""

    static: StaticConfig
    env: Env
    hparams: Signature

    def program(self, runs: int) -> Program:
        env = self.env if isinstance(self.env, JaxEnv) else None
        return program_for(self.static, env, self.hparams, runs)


def noise_levels(
    manifest: Manifest, given: Mapping[str, Sequence[float]]
) -> dict[str, list[float]]:
    """Levels of `alpha` and `sigma`: those given, or else zero and the ones trained with."""
    trained = {
        kind: [v[kind] for v in manifest.variants if kind in v] for kind in ("alpha", "sigma")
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
    folder: Folder, tasks: Tasks, levels: Mapping[str, Sequence[float]], episodes: int | None
) -> pd.DataFrame:
    """One row for each run, condition and level.

    It holds `run`, the `condition`'s number, its `time_limit`, `step`, `test_noise`, `episodes`,
    `test_return`, `test_length` and `test_KEY` for each tracked key.
    """
    refuse_fallback()
    manifest, hardware = folder.read_manifest(), detect()
    variant_of, devices = manifest.seeds.variant_of, jax.local_devices()
    parts = [Part(**part) for part in manifest.parts]
    workers = min(len(devices) * hardware.slots, sum(len(part.blocks) for part in parts))
    threads = max(hardware.cores // workers, 1)
    variants = dict.fromkeys(map(variant_of, manifest.runs))
    kinds = {v: "alpha" if "alpha" in manifest.variants[v] else "sigma" for v in variants}
    loader = loading.Loader(tasks.objects)
    # Every task is built, and perhaps refused, before any is played.
    tests = {
        variant: [_prepare(tasks, loader, variant, each, episodes) for each in tasks.conditions]
        for variant in variants
        if kinds[variant] in levels
    }

    def test_block(saved: SavedPart, part: Part, block: int) -> list[pd.DataFrame]:
        runs, device = part.blocks[block], devices[block % len(devices)]
        own = np.array(levels[kinds[variant_of(runs[0])]])
        first = tests[variant_of(runs[0])][0][0]
        reader = program_for(first.static, None, first.hparams, part.block_size)
        learners = saved.learners(block, reader)
        step = saved.cycle(block) * first.static.steps_per_cycle
        batches, tables = collections.defaultdict(list), []
        for row, run in enumerate(runs):
            for number, (test, _) in enumerate(tests[variant_of(run)]):
                batches[number, test].append(row)
        for (number, test), rows in batches.items():
            # Each run stands once per level, and meets the same starts at each.
            places, noise = np.repeat(part.padded(rows), len(own)), np.tile(own, part.block_size)
            chosen = [runs[place] for place in places]
            each = (tests[variant_of(run)][number][1] for run in chosen)
            hparams = jax.tree.map(lambda *values: np.stack(values), *each)
            hparams[TEST_NOISE] = noise.astype(np.float32)
            placed = jax.device_put((reader.of_runs(learners, places), hparams), device)
            subjects: Any = list(map(manifest.seeds.seed_of, chosen)), *placed
            means = test.program(len(chosen)).test_means(test.env, subjects, step, device, threads)
            is_failed = np.isin(chosen, list(saved.failed_runs()))
            columns = {"run": chosen, "condition": number, "time_limit": test.env.spec.time_limit}
            columns |= {"step": step, "test_noise": noise}
            columns["episodes"] = test.static.settings.test_episodes
            columns |= {f"test_{k}": np.where(is_failed, np.nan, v) for k, v in means.items()}
            tables.append(pd.DataFrame(columns)[: len(rows) * len(own)])
        return tables

    def blocks() -> Iterator[tuple[SavedPart, Part, int]]:
        for number, part in enumerate(parts):
            if part.runs and variant_of(part.runs[0]) in tests:
                saved = SavedPart(folder, manifest, number)
                yield from ((saved, part, b) for b in range(len(part.blocks)) if saved.cycle(b))

    with futures.ThreadPoolExecutor(workers) as pool:
        tables = [t for found in pool.map(lambda task: test_block(*task), blocks()) for t in found]
    if not tables:
        raise InputError(f"{folder.name} has no checkpoint; let it train first")
    return pd.concat(tables).sort_values(["run", "condition", "test_noise"], ignore_index=True)


def _prepare(
    tasks: Tasks, loader: loading.Loader, variant: int, condition: Condition, episodes: int | None
) -> tuple[_Test, HParams]:
    settings, env = tasks.settings(variant), tasks.env(variant, condition)
    definition, spec = (
        loading.definition(settings["agent"], tasks.objects),
        tasks.spec(variant, env),
    )
    static = loader.static(definition, settings | {"track": env.tracked}, spec)
    count = episodes or static.settings.test_episodes or DEFAULT_EPISODES
    hparams = hparams_of(definition, settings, spec, env)
    return _Test(static.testing(count), env.generic, signature(hparams)), hparams
