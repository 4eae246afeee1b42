"""The cluster scripts, against stand-ins for gcloud and Slurm that reach no network."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT

SCRIPTS = ROOT / "tpu_scripts"
AWKWARD = ["--set", "hidden=[8, 8]", "a'b\"c", "$(touch ran)", "; touch ran", "*", "α"]
TO_BUCKET = [*AWKWARD, "--out", "gs://bucket/sweep"]

# Logs its call. As gcloud it plays the states in $STATES, and has `worker/` as its one worker.
STAND_IN = """
import json, os, shutil, subprocess, sys
from pathlib import Path

name, args, log = Path(sys.argv[0]).name, sys.argv[1:], Path(os.environ["CALLS"])
earlier = [json.loads(line) for line in log.read_text().splitlines()]
with log.open("a") as file:
    print(json.dumps([name, *args]), file=file)
if name == "srun":
    sys.exit(int(os.environ["SRUN_STATUS"]))
if name == "ecjax":
    sys.exit(int(os.environ.get("ECJAX_STATUS", 0)))
if "describe" in args:
    states = os.environ["STATES"].split()
    state = states[min(sum("describe" in call for call in earlier), len(states) - 1)]
    sys.exit(1) if state == "MISSING" else print(state)
elif "scp" in args:
    shutil.copy(args[4], "worker/ecjax.tgz")
elif "ssh" in args:
    sys.exit(subprocess.run(["bash", "-c", args[-1]], cwd="worker").returncode)
elif "venv" in args:
    Path(".venv/bin").mkdir(parents=True, exist_ok=True)
    shutil.copy(sys.argv[0], ".venv/bin/ecjax")
"""


@pytest.fixture
def script(tmp_path):
    for folder in ("bin", "worker"):
        Path(folder).mkdir()
    for name in ("gcloud", "srun", "scontrol", "python3"):
        Path("bin", name).write_text(f"#!{sys.executable}\n{STAND_IN}")
        Path("bin", name).chmod(0o755)
    log = tmp_path / "calls"
    log.touch()

    def run(name, *args, status=0, **variables):
        environment = os.environ | {
            "PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}",
            "CALLS": str(log),
            "TPU_NAME": "pod",
            "TPU_ZONE": "zone",
            "POLL_SECONDS": "0.05",
        }
        done = subprocess.run(
            [SCRIPTS / name, *args],
            env=environment | variables,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.returncode == status, done.stderr
        assert not list(tmp_path.rglob("ran"))
        return [
            json.loads(line) for line in log.read_text().splitlines()
        ], done.stdout + done.stderr

    return run


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="shellcheck is not installed")
def test_shellcheck():
    subprocess.run(["shellcheck", *SCRIPTS.glob("*.sh"), ROOT / ".ci/run"], check=True)


def test_create_queues_a_spot_tpu_and_waits(script):
    calls, _ = script(
        "tpu.sh", "create", STATES="WAITING_FOR_RESOURCES ACTIVE", TPU_TYPE="v5litepod-16"
    )
    assert " ".join(calls[0]) == (
        "gcloud compute tpus queued-resources create pod --zone zone --node-id pod "
        "--accelerator-type v5litepod-16 --runtime-version v2-alpha-tpuv5-lite --spot"
    )
    assert [call[4] for call in calls[1:]] == ["describe", "describe"]


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="set-up packs a git clone")
def test_keep_relaunches_after_preemption_with_the_arguments_as_text(script):
    calls, output = script(
        "tpu.sh", "keep", *TO_BUCKET, STATES="MISSING PROVISIONING ACTIVE SUSPENDED ACTIVE"
    )
    changes = [call for call in calls if call[0] == "gcloud" and call[4] in ("create", "delete")]
    assert [call[4] for call in changes] == ["create", "delete", "create"]
    assert "--force" in changes[1]
    launches = [call for call in calls if call[0] == "ecjax"]
    assert launches == [["ecjax", "train", *TO_BUCKET, "--distributed"]] * 2
    assert "finished" in output


def test_a_launch_needs_a_bucket(script):
    assert script("tpu.sh", "launch", "--out", "local", status=2)[0] == []


@pytest.mark.parametrize(
    ("name", "args", "shown"),
    [
        ("tpu.sh", ["create"], "--spot"),
        ("tpu.sh", ["setup"], "scp"),
        ("tpu.sh", ["keep", *TO_BUCKET], "--worker=all"),
        ("tpu.sh", ["logs"], "--worker=all"),
        ("tpu.sh", ["delete"], "--force"),
        ("worker.sh", ["install"], "uv"),
        ("slurm_job.sh", AWKWARD, "srun ecjax train"),
        ("slurm_array.sh", ["4", "out", *AWKWARD], "--shard 2/4"),
    ],
)
def test_a_dry_run_only_prints(script, name, args, shown):
    calls, output = script(name, *args, DRY_RUN="1", SLURM_ARRAY_TASK_ID="2")
    assert calls == []
    assert shown in output


@pytest.mark.parametrize("status", [0, 2, 143])
def test_a_slurm_job_is_requeued_only_after_sigterm(script, status):
    job = {"SLURM_JOB_ID": "77", "SLURM_NTASKS": "2", "SRUN_STATUS": str(status)}
    calls, _ = script("slurm_job.sh", *AWKWARD, status=status, **job)
    assert calls[0] == ["srun", "ecjax", "train", *AWKWARD, "--distributed"]
    assert calls[1:] == [["scontrol", "requeue", "77"]] * (status == 143)


def test_each_array_task_takes_its_shard(script):
    task = {"SLURM_ARRAY_JOB_ID": "77", "SLURM_ARRAY_TASK_ID": "2", "SRUN_STATUS": "143"}
    calls, _ = script("slurm_array.sh", "4", "my runs", *AWKWARD, status=143, **task)
    assert calls == [
        ["srun", "ecjax", "train", *AWKWARD, "--shard", "2/4", "--out", "my runs/shard-2"],
        ["scontrol", "requeue", "77_2"],
    ]


def test_a_job_on_two_nodes_is_one_sweep_even_if_no_tasks_are_asked_for(script):
    calls, _ = script("slurm_job.sh", "sweep.toml", SLURM_JOB_NUM_NODES="2", SRUN_STATUS="0")
    assert calls == [["srun", "ecjax", "train", "sweep.toml", "--distributed"]]


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="set-up packs a git clone")
@pytest.mark.parametrize(("status", "launches"), [("1", 1), ("134", 4)])
def test_keep_gives_up_on_a_sweep_that_fails(script, status, launches):
    calls, output = script(
        "tpu.sh", "keep", *TO_BUCKET, status=1, STATES="ACTIVE", ECJAX_STATUS=status
    )
    assert sum(call[0] == "ecjax" for call in calls) == launches
    assert "still billed" in output
