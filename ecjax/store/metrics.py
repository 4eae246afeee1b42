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
ROW = np.dtype([(name, np.float64) for name in ("run", "step", *MEASURES, *COUNTS, "seconds")])
"""NaN stands for "not measured". Counts stay exact, being far below 2⁵³."""


def variant_table(manifest: Manifest) -> pd.DataFrame:
    """The swept settings of each variant, with None where one does not apply."""
    rows = [[_cell(variant.get(axis)) for axis in manifest.axes] for variant in manifest.variants]
    return pd.DataFrame(rows, columns=manifest.axes, dtype=object)


def write(folder: Folder, manifest: Manifest, history: Sequence[np.ndarray]) -> None:
    rows = np.concatenate([np.empty(0, ROW), *history])
    measured = pd.DataFrame(rows[np.lexsort((rows["step"], rows["run"]))])
    if not any("map" in task["details"] for task in manifest.environments):
        measured = measured.drop(columns=["gap_mixture", "gap_greedy"])
    measured = measured.astype(dict.fromkeys(("run", "step", *COUNTS), "Int64"))
    variant, offset = np.divmod(measured["run"].to_numpy(int), manifest.config["seeds"])
    settings = variant_table(manifest).iloc[variant].reset_index(drop=True)
    settings["seed"] = manifest.config["seed_start"] + offset
    table = pd.concat([measured[["run"]], settings, measured.drop(columns="run")], axis=1)
    text = table.round({"seconds": 3}).to_csv(index=False, float_format="%.9g", lineterminator="\n")
    write_whole(folder.metrics, text.encode())


def read(folder: Folder) -> pd.DataFrame:
    if not folder.metrics.exists():
        raise InputError(f"{folder.name} has no metrics.csv; `ecjax resume` writes it again")
    with folder.metrics.open("rb") as file:
        return pd.read_csv(file, low_memory=False)


def _cell(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, list | tuple) else value
