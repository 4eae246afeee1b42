"""The files of a sweep's folder, local or on Google Cloud Storage."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import tomli_w
from etils import epath

from ecjax.config import parse
from ecjax.errors import InputError, StorageError

FORMAT = 1


@dataclass
class Manifest:
    """What sweep.json holds: all that is needed to read or go on with a sweep."""

    config: dict[str, Any]
    axes: list[str]
    variants: list[dict[str, Any]]
    """The settings of each point of the sweep. Run r belongs to variant r // seeds."""
    environments: list[dict[str, Any]]
    """For each variant, the task's spaces, library and protocol."""
    parts: list[dict[str, Any]]
    sittings: list[dict[str, Any]] = field(default_factory=list)
    """Versions and hardware, each time that the sweep was started."""
    finished: bool = False
    format: int = FORMAT


class Folder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        text = os.fspath(path)
        if "://" in text and not text.startswith("gs://"):
            raise InputError(f"cannot use {text}; give a local folder or a gs:// path")
        self.name = text
        # Orbax takes no relative paths.
        self.path = epath.Path(text) if self.is_remote else epath.Path(text).expanduser().resolve()
        self.manifest = self.path / "sweep.json"
        self.config = self.path / "config.toml"
        self.metrics = self.path / "metrics.csv"
        self.curves = self.path / "curves.png"
        self.report = self.path / "report.html"
        self.report_files = self.path / "report"
        self.tensorboard = self.path / "tensorboard"
        self.checkpoints = self.path / "checkpoints"

    @property
    def is_remote(self) -> bool:
        return self.name.startswith("gs://")

    def holds_sweep(self) -> bool:
        """Whether there is a sweep here. Files that a new sweep would overwrite are an error."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.name} is a file; give a folder")
        if self.manifest.exists():
            return True
        for own in (self.config, self.metrics, self.curves, self.report, self.checkpoints):
            if own.exists():
                raise InputError(
                    f"{self.name} holds {own.name} but no sweep.json, so ecjax will not write "
                    "there; choose another folder"
                )
        return False

    def read_manifest(self) -> Manifest:
        if not self.manifest.exists():
            raise InputError(
                f"{self.name} holds no sweep; give the folder that `ecjax train` wrote"
            )
        try:
            content = json.loads(self.manifest.read_bytes())
            if content["format"] <= FORMAT:
                return Manifest(**content)
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{self.manifest} is damaged; restore it from a copy") from None
        raise InputError(
            f"{self.name} has format {content['format']}, and this ecjax reads up to {FORMAT}; "
            "upgrade ecjax"
        )

    def write_manifest(self, manifest: Manifest) -> None:
        write_whole(self.manifest, json.dumps(dataclasses.asdict(manifest), indent=1).encode())

    def write_settings(self, manifest: Manifest) -> None:
        """Write the manifest, and config.toml from it. A crash never leaves them at odds."""
        with reporting_failure(self.config):
            self.config.unlink(missing_ok=True)
        self.write_manifest(manifest)
        write_whole(self.config, tomli_w.dumps(manifest.config).encode())

    def read_config(self) -> parse.Config | None:
        if not self.config.exists():
            return None
        text = self.config.read_bytes().decode("utf-8-sig", errors="replace")
        return parse.from_text(text, str(self.config))


def write_files(path: epath.Path, files: dict[str, bytes]) -> None:
    with reporting_failure(path):
        path.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        write_whole(path / name, content)


def write_whole(path: epath.Path, content: bytes) -> None:
    """Replace a file in one step, so that readers and crashes never see half of it."""
    draft = path.with_name(f".{path.name}.draft")
    with reporting_failure(path):
        with draft.open("wb") as file:
            file.write(content)
            if "://" not in str(path):
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)


@contextlib.contextmanager
def reporting_failure(path: epath.Path) -> Iterator[None]:
    try:
        yield
    except StorageError:
        raise
    # TensorStore reports a full disk as a ValueError.
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or str(error).split(" [")[0]
        raise StorageError(
            f"cannot write {path}: {cause}; make room or grant access, then repeat the command"
        ) from error
