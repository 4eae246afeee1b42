"""The runs of one or more sweep folders, merged for comparison.

Runs are pooled only if all their settings and their task's version agree, and only at one length.
"""

import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ecjax.config.settings import SETTINGS
from ecjax.errors import InputError
from ecjax.store import metrics
from ecjax.store.folder import Folder, Manifest

Settings = dict[str, Any]
LIBRARY = "library"
"""Stands among a variant's settings, and names its task's library, version and back end."""
RUN = ["variant", "seed"]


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

    @property
    def task_axes(self) -> list[str]:
        """The axes that say what the criteria are compared on."""
        return [axis for axis in self.axes if axis not in self.line_axes]

    def keys(self, names: Sequence[str]) -> np.ndarray:
        """A number for each variant, shared by those that agree in these settings."""
        return _keys(self.variants, names)


@dataclass(frozen=True)
class Study:
    sources: Sequence[Source]
    design: Design
    rows: pd.DataFrame
    """Of the scored runs, up to the step that they are scored at."""
    final: pd.DataFrame
    """One row per scored run. `test_return` is from its latest test."""
    absent: pd.DataFrame
    """Planned runs that have no score: `variant`, `seed`, and `why`."""
    duplicates: int
    conflicts: int
    """Duplicates whose copies differ."""


def load(folders: Sequence[Folder]) -> Study:
    sources = []
    for folder in folders:
        manifest = folder.read_manifest()
        has_rows = manifest.finished or folder.metrics.exists()
        rows = metrics.read(folder) if has_rows else metrics.table(manifest, [])
        sources.append(Source(folder.name, manifest, rows))
    return merge(sources)


def design_of(manifests: Sequence[Manifest]) -> tuple[Design, list[np.ndarray]]:
    """The design, and for each manifest the places of its variants in it."""
    numbered: dict[str, int] = {}
    variants: list[Settings] = []
    families, places = [], []
    for manifest in manifests:
        own = []
        for settings, task in zip(manifest.variants, manifest.environments, strict=True):
            variant = settings | {LIBRARY: _library(task["details"])}
            own.append(numbered.setdefault(_identity(variant, list(variant)), len(numbered)))
            if own[-1] == len(variants):
                variants.append(variant)
                families.append(task["spec"]["family"])
        places.append(np.array(own))

    cases = [case for manifest in manifests for case in manifest.config.get("case", [])]
    by_criterion = {"criterion"} | {n for n, s in SETTINGS.items() if "criterion" in s.only}
    by_criterion |= {name for case in cases if "criterion" in case["when"] for name in case}
    # Settings that move the defaults of others come first, as the likeliest cause of a difference.
    add_ons = (name for name, setting in SETTINGS.items() if setting.add_on)
    names = list(dict.fromkeys(["env", "agent", "steps", *add_ons, *SETTINGS, LIBRARY]))
    shared = [name for name in names if name not in by_criterion]
    axes = {axis for manifest in manifests for axis in manifest.axes}
    if len(manifests) > 1:
        axes |= _deciding(variants, axes - by_criterion, shared)
        axes |= _deciding(variants, axes, names)
    ordered = [name for name in (*SETTINGS, LIBRARY) if name in axes]
    return Design(variants, families, ordered, [a for a in ordered if a in by_criterion]), places


def merge(sources: Sequence[Source]) -> Study:
    design, places = design_of([source.manifest for source in sources])
    planned, logged = [], []
    for number, ((_, manifest, rows), place) in enumerate(zip(sources, places, strict=True)):
        count, first = manifest.config["seeds"], manifest.config["seed_start"]
        planned.append(pd.MultiIndex.from_product([place, range(first, first + count)], names=RUN))
        if len(rows):
            measured = rows[rows.columns.intersection(["seed", *metrics.COLUMNS])]
            logged.append(measured.assign(source=number, variant=place[rows["run"] // count]))
    if not logged:
        raise InputError(f"{sources[0].name} has no results yet; let it train first")

    rows = pd.concat(logged, ignore_index=True).sort_values("step", kind="stable")
    # Of a run that stands in several folders, the copy that has come furthest counts.
    copies = rows.groupby(["source", "run"]).tail(1)
    copies = copies.sort_values(["step", "source", "run"], ascending=[False, True, True])
    last = copies.drop_duplicates(RUN)
    versions = copies.drop_duplicates([*RUN, "step", "train_return", "test_return"])

    scored = last.assign(scored_at=_scoring_steps(design, last)).query("step >= scored_at")
    rows = rows.merge(scored[["source", "run", "scored_at"]]).query("step <= scored_at")
    tests = rows.groupby(RUN)["test_return"].ffill().where(rows["failed_step"].isna())
    final = rows.assign(test_return=tests).groupby(RUN).tail(1).sort_values(RUN, ignore_index=True)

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
    )


def _scoring_steps(design: Design, last: pd.DataFrame) -> pd.Series:
    """Each run's end, once all variants of its task have a finished run; else a shared step."""
    schedule = ["steps", "log_every", "test_every", "num_envs", "rollout"]
    task = design.keys([*design.task_axes, *schedule])[last["variant"]]
    length = np.array([variant["steps"] for variant in design.variants])[last["variant"]]
    furthest = last.groupby("variant")["step"].transform("max")
    is_done = (furthest >= length).groupby(task).transform("all")
    return furthest.where(is_done, last.groupby(task)["step"].transform("min"))


def _deciding(variants: list[Settings], axes: set[str], names: list[str]) -> set[str]:
    """Those of `names` that `axes` needs, to tell apart all variants that differ in `names`."""
    found = sorted(axes)
    distinct = _keys(variants, found).max()
    for name in names:
        if (more := _keys(variants, [*found, name]).max()) > distinct:
            found, distinct = [*found, name], more
    return set(found)


def _keys(variants: list[Settings], names: Sequence[str]) -> np.ndarray:
    return pd.factorize(pd.Series([_identity(variant, names) for variant in variants]))[0]


def _identity(variant: Settings, names: Sequence[str]) -> str:
    """An add-on that is given as off equals one that is not given."""
    kept = (n for n in names if n in variant and (n == LIBRARY or not _is_off(n, variant[n])))
    return json.dumps({name: variant[name] for name in kept}, sort_keys=True)


def _is_off(name: str, value: Any) -> bool:
    return SETTINGS[name].add_on and value == SETTINGS[name].default


def _library(details: dict[str, Any]) -> str:
    words = [str(details[key]) for key in ("library", "version", "backend") if key in details]
    if "map" in details:
        words.append(f"(map {zlib.crc32(details['map'].encode()):08x})")
    return " ".join(words)
