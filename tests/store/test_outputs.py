"""ecjax overwrites and deletes only what it wrote, and metrics.csv is an output."""

import shutil
import subprocess
from pathlib import Path

import pytest

import ecjax
from ecjax import InputError, cli
from ecjax.errors import StorageError
from ecjax.store.files import Location
from ecjax.store.outputs import Outputs
from tests.helpers import contents, refusal, train

GRID = {"env": "grid/cliff", "agent": "tabular", "criterion": "expected", "seeds": 2}
GRID |= {"steps": 200, "log_every": 50, "time_limit": 10}


def plant(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("mine")
    return dict.fromkeys(map(Path, names), b"mine")


@pytest.mark.reports
def test_no_command_touches_the_users_files(capsys):
    mine = plant("paper/report/table.tex", "paper/report/noise.pdf", "paper/eval/noise.png")
    mine |= plant("paper/policy-0.jax", "figure.png", "merged/curves.png", "notes.txt")
    train("paper", **GRID)
    before = contents(".")
    assert mine.items() <= before.items()
    for argv in (
        ["report", "paper"],
        ["report", "paper", "--out", "merged"],
        ["eval", "paper"],
        ["export", "paper", "--run", 0],
        ["export", "paper", "--run", 0, "--out", "notes.txt"],
        ["export", "paper", "--run", 0, "--out", "paper/metrics.csv"],
        ["export", "paper", "--run", 0, "--out", "paper/sweep.json"],
        ["solve", "cliff", "--out", "figure.png"],
        ["solve", "cliff", "--out", "paper/curves.png"],
    ):
        assert "is left alone" in refusal(capsys, argv)
    assert contents(".") == before

    # ecjax's own files are replaced, and one that the user has edited is kept.
    Path("paper/report/table.tex").unlink()
    assert cli.run(["report", "paper"]) == 0
    Path("paper/report/table.md").write_text("edited")
    ecjax.resume("paper", steps=400, progress=False)
    assert "after 400 steps" in Path("paper/report/table.md").read_text(encoding="utf-8")
    assert contents("paper/replaced") == {Path("paper/replaced/report/table.md"): b"edited"}
    assert Path("paper/report/noise.pdf").read_text() == "mine"


def test_a_crash_between_a_record_and_its_file_makes_no_file_the_users(monkeypatch):
    outputs, write = Outputs(Location.of("out"), "report"), Location.write
    outputs.write({"table": b"first"})

    def crash_at_the_file(file, content):
        if file.name == "table":
            raise StorageError
        write(file, content)

    with monkeypatch.context() as patch, pytest.raises(StorageError):
        patch.setattr(Location, "write", crash_at_the_file)
        outputs.write({"table": b"second"})
    outputs.write({"table": b"third"})
    assert Path("out/table").read_bytes() == b"third"
    assert not Path("out/replaced").exists()


EDITS = {
    "semicolons": lambda text: text.replace(",", ";").replace(".", ","),
    "averages": lambda text: text + "mean,,,,,,1.5\n",
    "emptied": lambda text: "",
    "filtered": lambda text: "".join(x for x in text.splitlines(True) if ",200," not in x),
}


@pytest.mark.parametrize("has_own_copy", [True, False])
@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_metrics_file_changes_no_result_and_is_rebuilt(edit, has_own_copy):
    wanted = train("out", **GRID).metrics
    file = Path("out/metrics.csv")
    original, edited = file.read_text(), EDITS[edit](file.read_text())
    file.write_text(edited)
    if not has_own_copy:
        shutil.rmtree("out/.ecjax")
        shutil.copytree("out", "bare", ignore=shutil.ignore_patterns("checkpoints"))
        with pytest.raises(InputError, match="gone or changed"):
            ecjax.Results("bare").summary()
    assert ecjax.Results("out").metrics.equals(wanted)
    ecjax.resume("out", progress=False)
    assert file.read_text() == original
    assert Path("out/replaced/metrics.csv").read_text() == edited


def test_results_outlive_the_checkpoints_and_the_records(capsys):
    wanted = train("out", **GRID).metrics
    for name in ("checkpoints", ".ecjax"):
        shutil.rmtree(f"out/{name}")
        assert train("out", **GRID).metrics.equals(wanted)
        assert "has lost its checkpoints" in refusal(capsys, ["eval", "out"])


def test_hidden_records_that_outlive_their_sweep_are_not_believed():
    def empty_as_a_shell_does():
        subprocess.run("rm -r out/*", shell=True, check=True)

    other = train("other", **GRID | {"gamma": 0.5}).metrics
    train("out", **GRID)
    empty_as_a_shell_does()
    subprocess.run("cp -r other/* out", shell=True, check=True)
    assert ecjax.Results("out").metrics.equals(other)
    empty_as_a_shell_does()
    assert train("out", **GRID | {"steps": 100}).metrics["step"].max() == 100
