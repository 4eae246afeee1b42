"""metrics.csv: one row per run and logging point.

It is an output, which users open and edit. So ecjax reads a compressed copy of its own, or else the
rows in the checkpoints.
"""

import contextlib
import io
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import zstandard

from ecjax.config import differences
from ecjax.errors import InputError
from ecjax.store.checkpoints import PartCheckpoints
from ecjax.store.folder import METRICS, Folder, Manifest
from ecjax.store.migrations import SINCE_FORMAT_3
from ecjax.store.rows import COLUMNS, COUNTS, joined


def variant_table(variants: Sequence[dict[str, Any]], axes: list[str]) -> pd.DataFrame:
    """The swept settings of each variant, with None where one does not apply."""
    rows = [[_cell(variant.get(axis)) for axis in axes] for variant in variants]
    return pd.DataFrame(rows, columns=axes, dtype=object)


def with_settings(manifest: Manifest, measured: pd.DataFrame) -> pd.DataFrame:
    """Put each row's swept settings and seed after its `run`."""
    runs, seeds = measured["run"].to_numpy(int), manifest.seeds
    known = manifest.variants, manifest.environments, manifest.axes, manifest.declared
    settings = variant_table(manifest.variants, differences.shown(*known))
    settings = settings.iloc[seeds.variant_of(runs)].reset_index(drop=True)
    # Such as `loss`, which is also measured.
    settings = settings.rename(columns=lambda name: f"{name}_setting" if name in measured else name)
    settings["seed"] = seeds.seed_of(runs)
    return pd.concat([measured[["run"]], settings, measured.drop(columns="run")], axis=1)


def table(manifest: Manifest, history: Sequence[np.ndarray]) -> pd.DataFrame:
    rows = joined(history)
    measured = pd.DataFrame(rows[np.lexsort((rows["step"], rows["run"]))])
    if not any("map" in task["details"] for task in manifest.environments):
        measured = measured.drop(columns=["gap_mixture", "gap_greedy"])
    measured = measured.astype(dict.fromkeys(("run", "step", *COUNTS), "Int64"))
    if manifest.first_format < 3:
        measured = measured.drop(columns=[n for n in SINCE_FORMAT_3 if measured[n].isna().all()])
    return with_settings(manifest, measured.round({"seconds": 3}))


def as_csv(rows: pd.DataFrame) -> bytes:
    return rows.to_csv(index=False, float_format="%.9g", lineterminator="\n").encode()


def write(folder: Folder, manifest: Manifest, history: Sequence[np.ndarray]) -> None:
    content = as_csv(table(manifest, history))
    folder.own_metrics.write(zstandard.ZstdCompressor(1, write_checksum=True).compress(content))
    folder.sweep_files.write({METRICS: content})


def read(folder: Folder, manifest: Manifest) -> pd.DataFrame:
    rows = pd.read_csv(io.BytesIO(_true_csv(folder, manifest)), low_memory=False)
    always = (
        name for name in COLUMNS if name not in SINCE_FORMAT_3 and not name.startswith("gap_")
    )
    unmeasured = [name for name in always if name not in rows]
    return rows.assign(**dict.fromkeys(unmeasured, np.nan))


def restore(folder: Folder, manifest: Manifest) -> bool:
    """Write a finished sweep's metrics.csv again if it is gone or changed, and say if it was."""
    content = _true_csv(folder, manifest)
    if is_changed := (folder.path / METRICS).read() != content:
        folder.sweep_files.write({METRICS: content})
    return is_changed


def unfinished_runs(manifest: Manifest, rows: Any) -> list[int]:
    """The runs whose last row is not among these."""
    lengths = np.array([variant["steps"] for variant in manifest.variants])
    runs = np.asarray(rows["run"], int)
    ended = runs[np.asarray(rows["step"]) >= lengths[manifest.seeds.variant_of(runs)]]
    return np.setdiff1d(manifest.runs, ended).tolist()


def _true_csv(folder: Folder, manifest: Manifest) -> bytes:
    with contextlib.suppress(zstandard.ZstdError):
        if folder.has_own_records():
            return zstandard.decompress(folder.own_metrics.read() or b"")
    numbers = [number for number, part in enumerate(manifest.parts) if part["runs"]]
    found = (PartCheckpoints(folder, number).newest_history() for number in numbers)
    saved = table(manifest, [history for history in found if history is not None])
    if not unfinished_runs(manifest, saved):
        return as_csv(saved)
    # Format 1 kept no copy, and its metrics.csv may be all that is left, or ahead of the rest.
    content = (folder.path / METRICS).read() or b""
    if _extends(content, saved, manifest):
        return content
    if manifest.finished and len(saved["run"].unique()) < len(manifest.runs):
        raise InputError(
            f"{folder.name} has lost its checkpoints, and {METRICS} is gone or changed; "
            "restore one of them from a copy"
        )
    return as_csv(saved)


def _extends(content: bytes, saved: pd.DataFrame, manifest: Manifest) -> bool:
    """Whether a CSV file is as ecjax writes them, and holds every saved row."""
    try:
        rows = pd.read_csv(io.BytesIO(content), low_memory=False)
        numbers = rows[[name for name in COLUMNS if name in saved]].astype(float)
        keys = numbers[["run", "step"]].astype(int)
    except (ValueError, KeyError):
        return False
    index = pd.MultiIndex.from_frame(keys)
    if not (
        index.is_unique and index.is_monotonic_increasing and keys["run"].isin(manifest.runs).all()
    ):
        return False
    known = saved[numbers.columns].astype(float)
    found = numbers.set_index(index).reindex(
        pd.MultiIndex.from_frame(known[["run", "step"]].astype(int))
    )
    is_whole = not manifest.finished or not unfinished_runs(manifest, keys)
    return is_whole and np.allclose(found, known, rtol=1e-7, atol=0, equal_nan=True)


def _cell(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, list | tuple) else value
