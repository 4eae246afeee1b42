"""The files of a sweep's folder, local or on Google Cloud Storage."""

import dataclasses
import json
import os
from dataclasses import dataclass, field
from typing import Any

import tomli_w

from ecjax.config import parse
from ecjax.config.declaring import Setting
from ecjax.config.settings import SETTINGS, Seeds, section_of, task_parameters
from ecjax.errors import InputError
from ecjax.store.files import Location
from ecjax.store.migrations import FORMAT, migrated
from ecjax.store.outputs import RECORDS, Outputs

CONFIG, METRICS, CURVES, REPORT = "config.toml", "metrics.csv", "curves.png", "report.html"


@dataclass
class Manifest:
    """What sweep.json holds. A field with a default can be added without a new format."""

    config: dict[str, Any]
    axes: list[str]
    variants: list[dict[str, Any]]
    """The settings of each point of the sweep."""
    environments: list[dict[str, Any]]
    """For each variant, the task's spaces, library and protocol."""
    parts: list[dict[str, Any]]
    agent_settings: dict[str, dict[str, Any]]
    """How the agents declared their own settings, so that a report needs no agent's code."""
    noisy_targets: list[bool]
    """For each variant, whether even a baseline with its settings values some noise."""
    launches: list[dict[str, Any]] = field(default_factory=list)
    """Versions and hardware, each time that the sweep was started."""
    given: dict[str, Any] | None = None
    """The settings that the user gave, while they still describe the sweep."""
    code: dict[str, dict[str, str | None]] = field(default_factory=dict)
    """The fingerprint of each of the user's tasks, agents, networks and functions."""
    x64: bool | None = False
    changes: list[dict[str, Any]] = field(default_factory=list)
    """Code and tasks that changed on the way: the `name`, `how`, and the `step` reached by then."""
    finished: bool = False
    first_format: int = FORMAT
    format: int = FORMAT

    @property
    def seeds(self) -> Seeds:
        return section_of(Seeds, self.config)

    @property
    def declared(self) -> dict[str, Setting]:
        own = {name: Setting("", **how) for name, how in self.agent_settings.items()}
        return SETTINGS | own | task_parameters({name for v in self.variants for name in v})

    @property
    def runs(self) -> list[int]:
        return [run for part in self.parts for run in part["runs"]]

    def place_of(self, run: int, folder: str) -> tuple[int, int, int]:
        """The numbers of a run's part, of its block in that, and of its row in the block."""
        for number, part in enumerate(self.parts):
            if run in part["runs"]:
                block, row = divmod(part["runs"].index(run), part["block_size"])
                return number, block, row
        raise InputError(f"{folder} has no run {run}; take one from metrics.csv")


class Folder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.name, self.path = os.fspath(path), Location.of(path)
        self.manifest = self.path / "sweep.json"
        self.tensorboard = self.path / "tensorboard"
        self.checkpoints = self.path / "checkpoints"
        self.own_metrics = self.path / RECORDS / "metrics.csv.zst"
        self.saved_marks = self.path / RECORDS / "saved"
        """An empty file for each part that has had a checkpoint."""
        self.sweep_files = Outputs(self.path, "sweep file", lambda name: True)
        """config.toml and metrics.csv."""
        self._spare_manifest = self.path / RECORDS / "sweep.json"

    def outputs(self, kind: str) -> Outputs:
        """For what is made from a sweep's results, here or in a folder that holds no sweep."""
        if not self.manifest.exists():
            return Outputs(self.path, kind)
        is_unrecorded = self.read_manifest().first_format == 1
        return Outputs(self.path, kind, lambda name: is_unrecorded or name in (REPORT, CURVES))

    def holds_sweep(self) -> bool:
        """Whether there is a sweep here. Files that a new sweep would overwrite are an error."""
        if self.path.is_file():
            raise InputError(f"{self.name} is a file; give a folder")
        if self.manifest.exists():
            return True
        for name in (CONFIG, METRICS, CURVES, REPORT, self.checkpoints.name):
            # A start that was cut short leaves config.toml alone.
            if (self.path / name).exists() and (name != CONFIG or self._is_config_edited()):
                raise InputError(
                    f"{self.name} holds {name} but no sweep.json, so ecjax will not write "
                    "there; choose another folder"
                )
        return False

    def read_manifest(self) -> Manifest:
        if (content := self.manifest.read()) is None:
            raise InputError(
                f"{self.name} holds no sweep; give the folder that `ecjax train` wrote"
            )
        manifest = self._parsed(content) or self._parsed(self._spare_manifest.read() or b"")
        if manifest is None:
            raise InputError(f"{self.manifest} is damaged; restore it from a copy")
        return manifest

    def write_manifest(self, manifest: Manifest) -> None:
        content = json.dumps(dataclasses.asdict(manifest), indent=1).encode()
        for file in (self._spare_manifest, self.manifest):
            file.write(content)

    def write_settings(self, manifest: Manifest) -> None:
        self.sweep_files.write({CONFIG: tomli_w.dumps(manifest.config).encode()})
        self.write_manifest(manifest)

    def has_own_records(self) -> bool:
        """Not if `rm *` or `cp *` has changed the sweep and left the hidden records behind."""
        content = self.manifest.read()
        is_same = content == self._spare_manifest.read()
        return content is not None and (is_same or self._parsed(content) is None)

    def drop_foreign_records(self) -> None:
        if not self.has_own_records():
            self.own_metrics.remove()
        if not self.manifest.exists():
            self.saved_marks.remove()

    def edited_config(self) -> parse.Config | None:
        """config.toml, unless it is absent or known to be as ecjax wrote it."""
        if (content := (self.path / CONFIG).read()) is None or not self._is_config_edited():
            return None
        text = content.decode("utf-8-sig", errors="replace")
        return parse.from_text(text, str(self.path / CONFIG))

    def _is_config_edited(self) -> bool:
        return not self.sweep_files.is_intact(CONFIG)

    def _parsed(self, text: bytes) -> Manifest | None:
        known = {each.name for each in dataclasses.fields(Manifest)}
        try:
            content = json.loads(text)
            if content["format"] <= FORMAT:
                return Manifest(**{k: v for k, v in migrated(content).items() if k in known})
        except (ValueError, KeyError, TypeError):
            return None
        raise InputError(
            f"{self.name} has format {content['format']}, and this ecjax reads up to {FORMAT}; "
            "upgrade ecjax"
        )
