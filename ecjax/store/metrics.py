"""metrics.csv: one row per run and logging point."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from ecjax.errors import InputError
from ecjax.store.folder import Folder, Manifest, write_whole

MEASURES = ("train_return", "test_return", "gap_mixture", "gap_greedy", "loss", "mean_q")
COUNTS = ("episodes", "updates", "invalid_steps", "failed_step")
COLUMNS = ("run", "step", *MEASURES, *COUNTS, "seconds")
ROW = np.dtype([(name, np.float64) for name in COLUMNS])
"""NaN stands for "not measured". Counts stay exact, being far below 2⁵³."""


def variant_table(variants: Sequence[dict[str, Any]], axes: list[str]) -> pd.DataFrame:
    """The swept settings of each variant, with None where one does not apply."""
    rows = [[_cell(variant.get(axis)) for axis in axes] for variant in variants]
    return pd.DataFrame(rows, columns=axes, dtype=object)


def with_settings(manifest: Manifest, measured: pd.DataFrame) -> pd.DataFrame:
    """Put each row's swept settings and seed after its `run`."""
    variant, offset = np.divmod(measured["run"].to_numpy(int), manifest.config["seeds"])
    settings = variant_table(manifest.variants, manifest.axes).iloc[variant].reset_index(drop=True)
    settings["seed"] = manifest.config["seed_start"] + offset
    return pd.concat([measured[["run"]], settings, measured.drop(columns="run")], axis=1)


def table(manifest: Manifest, history: Sequence[np.ndarray]) -> pd.DataFrame:
    rows = np.concatenate([np.empty(0, ROW), *history])
    measured = pd.DataFrame(rows[np.lexsort((rows["step"], rows["run"]))])
    if not any("map" in task["details"] for task in manifest.environments):
        measured = measured.drop(columns=["gap_mixture", "gap_greedy"])
    measured = measured.astype(dict.fromkeys(("run", "step", *COUNTS), "Int64"))
    return with_settings(manifest, measured.round({"seconds": 3}))


def as_csv(rows: pd.DataFrame) -> bytes:
    return rows.to_csv(index=False, float_format="%.9g", lineterminator="\n").encode()


def write(folder: Folder, manifest: Manifest, history: Sequence[np.ndarray]) -> None:
    write_whole(folder.metrics, as_csv(table(manifest, history)))


def read(folder: Folder) -> pd.DataFrame:
    if not folder.metrics.exists():
        raise InputError(f"{folder.name} has no metrics.csv; `ecjax resume` writes it again")
    with folder.metrics.open("rb") as file:
        return pd.read_csv(file, low_memory=False)


def _cell(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, list | tuple) else value
