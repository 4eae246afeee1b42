"""An installed copy, not the clone, runs a sweep from another folder."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT

PIP = [sys.executable, "-m", "pip", "-q", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]
SWEEP = ["--env", "grid/t-cliff", "--agent", "tabular", "--criterion", "expected", "--steps", "50"]


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def wheel():
    run(*PIP, "wheel", *OFFLINE, "--wheel-dir", "dist", ROOT)
    return next(Path("dist").glob("ecjax-*.whl"))


def git_url():
    shutil.copytree(ROOT / "ecjax", "repository/ecjax")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, "repository")
    git = ["git", "-C", "repository", "-c", "user.name=ecjax", "-c", "user.email="]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Copy the source"]):
        run(*git, *command)
    return f"git+{Path('repository').resolve().as_uri()}"


@pytest.mark.parametrize("source", [wheel, pytest.param(git_url, marks=pytest.mark.slow)])
def test_an_installed_copy_runs_a_sweep(source):
    run(*PIP, "install", *OFFLINE, "--target", "site", source())
    site = Path("site").resolve()
    Path("elsewhere").mkdir()
    there = {"cwd": "elsewhere", "env": os.environ | {"PYTHONPATH": str(site)}}
    assert run(sys.executable, "-c", "import ecjax; print(ecjax.__file__)", **there).startswith(
        str(site)
    )
    run(site / "bin/ecjax", "train", *SWEEP, "--out", "out", **there)
    assert "t-cliff" in Path("elsewhere/out/report.html").read_text(encoding="utf-8")
