"""The runs of one or more sweep folders, merged for comparison.

Runs are pooled only if all their settings and origins agree, and only at one length.
"""

import collections
import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ecjax import fingerprint
from ecjax.config import differences
from ecjax.config.declaring import Setting
from ecjax.errors import InputError
from ecjax.store import metrics
from ecjax.store.folder import Folder, Manifest

Settings = dict[str, Any]
Declared = dict[str, Setting]
LIBRARY = "library"
"""Stands among a variant's settings, and names its task's library, version and back end."""
ORIGINS = ("overlap", "x64", "code", "ecjax", LIBRARY)
"""What else made a variant's numbers. These too stand among its settings, where they apply."""
NOISY_TARGET = "has a noisy target"
"""Stands there too, if even a baseline with those settings values some noise."""
ONLY_MEASURING = ("track", "noisy_episodes")
"""These are left out of a variant's settings, since runs that differ in them learn the same."""
RUN = ["variant", "seed"]
_NO_MEASURES = ("run", "step", "failed_step", "noisy_episodes", "source", "variant", "scored_at")


class Source(NamedTuple):
    name: str
    manifest: Manifest
    rows: pd.DataFrame


@dataclass(frozen=True)
class Design:
    """The distinct variants, and the settings that tell them apart."""

    variants: list[Settings]
    families: list[str]
    axes: list[str]
    line_axes: list[str]
    """The criterion, and the axes that differ only between or within criteria."""
    baselines: dict[int, int]
    """The variant that each conscious one is paired with, if there is one."""
    is_repeatable: bool
    """Whether a seed fixes the randomness of every task."""
    declared: Declared

    @property
    def task_axes(self) -> list[str]:
        """The axes that say what the criteria are compared on."""
        return [axis for axis in self.axes if axis not in self.line_axes]

    def follows_the_task(self, axis: str) -> bool:
        """Whether an axis has one value for each task."""
        return self.keys(["env", axis]).max() == self.keys(["env"]).max()

    def keys(self, names: Sequence[str]) -> np.ndarray:
        """A number for each variant, shared by those that agree in these settings."""
        return _keys(self.variants, names, self.declared)


@dataclass(frozen=True)
class Study:
    sources: Sequence[Source]
    design: Design
    rows: pd.DataFrame
    """Of the scored runs, up to the step that they are scored at."""
    final: pd.DataFrame
    """One row per scored run. What a test measures is from its latest test."""
    absent: pd.DataFrame
    """Planned runs that have no score: `variant`, `seed`, and `why`."""
    duplicates: int
    conflicts: int
    """Duplicates whose copies differ."""
    measures: list[str]
    """The measured columns of `rows` and `final`."""
    tracked: list[str]
    """The keys that some folder tracks."""


def scores(rows: pd.DataFrame, measure: str) -> pd.Series:
    """A measure's column. A run that has failed goes on counting, but has no score."""
    return rows[measure].astype(float).where(rows["failed_step"].isna())


def values_of(design: Design, name: str) -> str:
    found = dict.fromkeys(variant[name] for variant in design.variants if name in variant)
    return " or ".join(f"{value:g}" if isinstance(value, float) else str(value) for value in found)


def load(folders: Sequence[Folder]) -> Study:
    sources = []
    for folder in folders:
        manifest = folder.read_manifest()
        sources.append(Source(folder.name, manifest, metrics.read(folder, manifest)))
    return merge(sources)


def of_criteria(declared: Declared) -> set[str]:
    """The criterion, and the settings that belong to one."""
    return {"criterion"} | {name for name, setting in declared.items() if setting.criterion}


def design_of(manifests: Sequence[Manifest]) -> tuple[Design, list[np.ndarray]]:
    """The design, and for each manifest the places of its variants in it."""
    numbered: dict[str, int] = {}
    variants: list[Settings] = []
    declared = {name: each for manifest in manifests for name, each in manifest.declared.items()}
    tasks, places, edited = [], [], _edited_versions(manifests)
    for manifest in manifests:
        own = []
        for variant, task in zip(
            _with_origins(manifest, edited), manifest.environments, strict=True
        ):
            own.append(
                numbered.setdefault(_identity(variant, list(variant), declared), len(numbered))
            )
            if own[-1] == len(variants):
                variants.append(variant)
                tasks.append(task)
        places.append(np.array(own))

    points = _sweep_points(manifests, places)
    by_criterion = of_criteria(declared) | {
        name
        for point in points
        for name in differences.varying([variants[v] for v in point], declared)
    }
    by_criterion -= {*differences.WITHOUT_EFFECT, *ORIGINS}
    # Settings that move the defaults of others come first, as the likeliest cause of a difference.
    add_ons = (name for name, setting in declared.items() if setting.add_on)
    names = list(dict.fromkeys(["env", "agent", "steps", *add_ons, *declared, *ORIGINS]))
    swept = {axis for manifest in manifests for axis in manifest.axes} - {*ONLY_MEASURING}
    axes = set(differences.shown(variants, tasks, swept, declared))
    axes |= _differing_origins(variants)
    axes |= _deciding(
        variants, axes - by_criterion, [n for n in names if n not in by_criterion], declared
    )
    axes |= _deciding(variants, axes, names, declared)
    ordered = [name for name in dict.fromkeys((*declared, *ORIGINS)) if name in axes]
    line_axes = [axis for axis in ordered if axis in by_criterion]
    families = [task["spec"]["family"] for task in tasks]
    is_repeatable = all(task["details"].get("repeatable", True) for task in tasks)
    baselines = _baselines(variants, points, declared)
    return Design(
        variants, families, ordered, line_axes, baselines, is_repeatable, declared
    ), places


def merge(sources: Sequence[Source]) -> Study:
    design, places = design_of([source.manifest for source in sources])
    planned, logged = [], []
    for number, ((_, manifest, rows), place) in enumerate(zip(sources, places, strict=True)):
        seeds = manifest.seeds
        planned.append(
            pd.MultiIndex.from_product([place, seeds.seed_of(np.arange(seeds.seeds))], names=RUN)
        )
        if len(rows):
            # The settings stand between `run` and `seed`.
            measured = rows.loc[:, "seed":].assign(run=rows["run"])
            logged.append(
                measured.assign(source=number, variant=place[seeds.variant_of(rows["run"])])
            )
    if not logged:
        raise InputError(f"{sources[0].name} has no results yet; let it train first")

    rows = pd.concat(logged, ignore_index=True).sort_values("step", kind="stable")
    # Older folders lack these.
    rows = rows.assign(**{n: np.nan for n in ("noisy_return", "noisy_episodes") if n not in rows})
    measures = [name for name in rows.columns.drop("seed") if name not in _NO_MEASURES]
    totals = (name.removeprefix("total_") for name in measures if name.startswith("total_"))
    tracked = [key for key in totals if f"train_{key}" in measures]
    # Of a run that stands in several folders, the copy that has come furthest counts.
    copies = rows.groupby(["source", "run"]).tail(1)
    copies = copies.sort_values(["step", "source", "run"], ascending=[False, True, True])
    last = copies.drop_duplicates(RUN)
    versions = copies.drop_duplicates([*RUN, "step", "train_return", "test_return"])

    scored = last.assign(scored_at=_scoring_steps(design, last)).query("step >= scored_at")
    rows = rows.merge(scored[["source", "run", "scored_at"]]).query("step <= scored_at")
    tested = rows.columns.intersection([f"test_{key}" for key in ("return", "length", *tracked)])
    latest = rows.assign(**rows.groupby(RUN)[tested].ffill())
    final = latest.groupby(RUN).tail(1).sort_values(RUN, ignore_index=True)

    absent = planned[0].append(planned[1:]).unique().difference(final.set_index(RUN).index)
    why = np.where(absent.isin(last.set_index(RUN).index), "unfinished", "missing")
    return Study(
        sources,
        design,
        rows,
        final,
        absent.to_frame(index=False).assign(why=why),
        duplicates=len(copies) - len(last),
        conflicts=int(versions.duplicated([*RUN, "step"]).sum()),
        measures=measures,
        tracked=tracked,
    )


def _scoring_steps(design: Design, last: pd.DataFrame) -> pd.Series:
    """Each run's end, once all variants of its task have a finished run; else a shared step."""
    schedule = ["steps", "log_every", "test_every", "num_envs", "rollout"]
    task = design.keys([*design.task_axes, *schedule])[last["variant"]]
    length = np.array([variant["steps"] for variant in design.variants])[last["variant"]]
    furthest = last.groupby("variant")["step"].transform("max")
    is_done = (furthest >= length).groupby(task).transform("all")
    return furthest.where(is_done, last.groupby(task)["step"].transform("min"))


def _sweep_points(manifests: Sequence[Manifest], places: list[np.ndarray]) -> list[list[int]]:
    """The variants that one sweep sets side by side, as its criteria."""
    points = collections.defaultdict(list)
    for number, (manifest, place) in enumerate(zip(manifests, places, strict=True)):
        declared = manifest.declared
        axes = [axis for axis in manifest.axes if axis not in of_criteria(declared)]
        for settings, variant in zip(manifest.variants, place.tolist(), strict=True):
            points[number, _identity(settings, axes, declared)].append(variant)
    return list(points.values())


def _baselines(
    variants: list[Settings], points: list[list[int]], declared: Declared
) -> dict[int, int]:
    """The baseline with the very same settings, or else the one that its own sweep gave it."""
    ignored = {*of_criteria(declared), *differences.WITHOUT_EFFECT}
    keys = [
        _identity(variant, [n for n in variant if n not in ignored], declared)
        for variant in variants
    ]
    is_baseline = [variant["criterion"] == "baseline" for variant in variants]
    alike = {keys[v]: v for v in reversed(range(len(variants))) if is_baseline[v]}
    beside = {v: b for point in reversed(points) for b in point if is_baseline[b] for v in point}
    found = {}
    for variant in (v for v in range(len(variants)) if not is_baseline[v]):
        own = beside.get(variant)
        is_own_alike = own is not None and keys[own] == keys[variant]
        if (baseline := own if is_own_alike else alike.get(keys[variant], own)) is not None:
            found[variant] = baseline
    return found


def _differing_origins(variants: list[Settings]) -> set[str]:
    seen = collections.defaultdict(set)
    for variant in variants:
        for name in ORIGINS:
            seen[name, variant["env"], variant["agent"]].add(variant.get(name))
    return {name for (name, *_), values in seen.items() if len(values) > 1}


def _with_origins(manifest: Manifest, edited: set[str]) -> list[Settings]:
    seeds, config = manifest.seeds, manifest.config
    overlaps = {
        seeds.variant_of(run): part["overlap"] for part in manifest.parts for run in part["runs"]
    }
    sources = dict.fromkeys(
        f"{version} ({source})" for version, source in _sources(manifest) if version in edited
    )
    codes = {name: fingerprint.in_short(items) for name, items in manifest.code.items()}
    for change in manifest.changes:
        codes[change["name"]] = f"{codes.get(change['name'], 'changed')} from step {change['step']}"
    found = []
    for number, (settings, task) in enumerate(
        zip(manifest.variants, manifest.environments, strict=True)
    ):
        # A shard has no part for the other shards' variants.
        is_staged = (
            task["details"]["library"] in ("envpool", "gymnasium")
            or config.get("replay_location") == "host"
        )
        planned = config.get("overlap") and is_staged and "replay_size" in settings
        origins = {
            "overlap": overlaps.get(number, planned),
            "x64": manifest.x64,
            "code": ", ".join(
                code for name, code in sorted(codes.items()) if name in settings.values()
            ),
            "ecjax": " then ".join(sources),
            NOISY_TARGET: manifest.noisy_targets[number],
            LIBRARY: _library(task["details"]),
        }
        learning = {name: value for name, value in settings.items() if name not in ONLY_MEASURING}
        found.append(learning | {name: value for name, value in origins.items() if value})
    return found


def _sources(manifest: Manifest) -> list[tuple[str, str]]:
    return [
        (each["versions"]["ecjax"], each["source"])
        for each in manifest.launches
        if "source" in each
    ]


def _edited_versions(manifests: Sequence[Manifest]) -> set[str]:
    """The versions of ecjax that stand for different source in different folders."""
    histories = collections.defaultdict(set)
    for manifest in manifests:
        sources = _sources(manifest)
        for version, _ in sources:
            histories[version].add(frozenset(s for v, s in sources if v == version))
    return {version for version, found in histories.items() if len(found) > 1}


def _deciding(
    variants: list[Settings], axes: set[str], names: list[str], declared: Declared
) -> set[str]:
    """Those of `names` that `axes` needs, to tell apart all variants that differ in `names`."""
    found = sorted(axes)
    distinct = _keys(variants, found, declared).max()
    for name in names:
        if (more := _keys(variants, [*found, name], declared).max()) > distinct:
            found, distinct = [*found, name], more
    return set(found)


def _keys(variants: list[Settings], names: Sequence[str], declared: Declared) -> np.ndarray:
    return pd.factorize(pd.Series([_identity(each, names, declared) for each in variants]))[0]


def _identity(variant: Settings, names: Sequence[str], declared: Declared) -> str:
    """An add-on that is given as off equals one that is not given."""

    def is_off(name: str) -> bool:
        return (
            name in declared and declared[name].add_on and variant[name] == declared[name].default
        )

    kept = (name for name in names if name in variant and not is_off(name))
    return json.dumps({name: variant[name] for name in kept}, sort_keys=True)


def _library(details: dict[str, Any]) -> str:
    words = [str(details[key]) for key in ("library", "version", "backend") if key in details]
    if "map" in details:
        words.append(f"(map {zlib.crc32(details['map'].encode()):08x})")
    if details.get("episodic_life") and "scoring" not in details:
        words.append("(points just after a lost life unscored)")
    return " ".join(words)
