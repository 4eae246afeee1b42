"""Rows of metrics as they appear: for TensorBoard, and for a user's callback."""

import importlib.util
import math
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ecjax.errors import InputError
from ecjax.store import metrics
from ecjax.store.files import Location, reporting_failure
from ecjax.store.folder import Folder, Manifest
from ecjax.store.outputs import remove_matching
from ecjax.store.rows import measures

Callback = Callable[[dict[str, Any]], Any]
FEED_SECONDS = 1.0


def check_tensorboard(folder: Folder) -> None:
    if importlib.util.find_spec("tensorboard") is None:
        command = 'pip install ".[tensorboard]"'
        raise InputError(f"tensorboard is not installed; in your clone of ecjax run: {command}")
    if folder.path.is_remote:
        raise InputError("TensorBoard files need a local folder; give one, or use a callback")


class Feed:
    """Passes on the rows of this host's runs, from the thread that drives the sweep."""

    def __init__(
        self,
        folder: Folder,
        manifest: Manifest,
        metrics: Sequence[str],
        tensorboard: bool,
        callback: Callback | None,
    ) -> None:
        self._folder, self._manifest = folder, manifest
        self._tensorboard, self._callback = tensorboard, callback
        self._waiting: list[np.ndarray] = []
        self._due = 0.0
        self._measures = measures(metrics)
        self._files: dict[int, Path] = {}

    def restore(self, rows: np.ndarray) -> None:
        """Rows from before this start. The callback has had them already."""
        if self._tensorboard and len(rows):
            self._write_events(self._records([rows]))

    def add(self, rows: Sequence[np.ndarray]) -> None:
        if self._tensorboard or self._callback:
            self._waiting += rows

    def flush(self, now: bool = False) -> None:
        if not self._waiting or not (now or time.monotonic() >= self._due):
            return
        records, self._waiting = self._records(self._waiting), []
        if self._tensorboard:
            self._write_events(records)
        if self._callback:
            for record in records:
                self._callback(record)
        self._due = time.monotonic() + FEED_SECONDS

    def _records(self, rows: Sequence[np.ndarray]) -> list[dict[str, Any]]:
        """As in metrics.csv, less the empty cells."""
        return [
            {
                k: v
                for k, v in row.items()
                if v is not None and not (isinstance(v, float) and math.isnan(v))
            }
            for row in metrics.table(self._manifest, rows).to_dict("records")
        ]

    def _write_events(self, records: list[dict[str, Any]]) -> None:
        # TensorBoard's own writer would hold a thread and a file open for each of the runs.
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        for record in records:
            event = Event(wall_time=time.time(), step=record["step"])
            for name in self._measures:
                if name in record:
                    event.summary.value.add(tag=name, simple_value=record[name])
            with reporting_failure(self._folder.tensorboard), self._file(record).open("ab") as file:
                RecordWriter(file).write(event.SerializeToString())

    def _file(self, record: dict[str, Any]) -> Path:
        if (run := record["run"]) not in self._files:
            named = [f"{n}={record[n]}" for n in (*self._manifest.axes, "seed") if n in record]
            series = re.sub(r"[^\w.,=-]+", "_", ",".join(named), flags=re.ASCII)[:200]
            path = Path(self._folder.tensorboard, f"{run:04d},{series}")
            path.mkdir(parents=True, exist_ok=True)
            # Older files may hold rows past the checkpoint, which are about to be trained again.
            remove_matching(Location.of(path), r"events\.out\.tfevents\.\d{19}")
            self._files[run] = path / f"events.out.tfevents.{time.time_ns()}"
        return self._files[run]
