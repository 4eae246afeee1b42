"""Run both Slurm scripts through a real one-node Slurm, each past its time limit's warning.

apt-get install slurm-wlm && python experiments/faults/slurm.py    # as root; takes some minutes
"""

import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import isolation
import pandas as pd
import sweeps
from sweeps import ECJAX, SWEEP, flags, wait_for

from ecjax.store.folder import Folder

SCRIPTS = Path(__file__).resolve().parents[2] / "tpu_scripts"
NODE = "node"
CONFIGURATION = """
ClusterName=trial
SlurmctldHost={node}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={here}/munge.socket,cred_expire=10
StateSaveLocation={here}/state
SlurmdSpoolDir={here}/spool
SlurmctldPidFile={here}/slurmctld.pid
SlurmdPidFile={here}/slurmd.pid
SlurmctldLogFile={here}/slurmctld.log
SlurmdLogFile={here}/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=3000
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2
NodeName={node} NodeAddr=127.0.0.1 CPUs=2 RealMemory=6000
PartitionName=all Nodes={node} Default=YES State=UP
"""


def output_of(*command: object) -> str:
    return subprocess.run(list(map(str, command)), check=True, text=True, stdout=-1).stdout.strip()


def start_slurm(here: Path) -> None:
    socket.sethostname(NODE)
    (here / "hosts").write_text(f"127.0.0.1 localhost {NODE}\n")
    output_of("mount", "--bind", here / "hosts", "/etc/hosts")
    # Slurm resolves names only if some interface has an address other than 127.0.0.1.
    output_of("ip", "address", "add", "127.0.0.2/8", "dev", "lo")
    (here / "slurm.conf").write_text(CONFIGURATION.format(here=here, node=NODE))
    (here / "munge.key").write_bytes(os.urandom(64))
    (here / "munge.key").chmod(0o600)
    os.environ["SLURM_CONF"] = str(here / "slurm.conf")
    os.environ["PATH"] += f":/usr/sbin:{Path(sys.executable).parent}"
    files = [f"--{kind}-file={here}/munge.{kind}" for kind in ("key", "pid", "log", "seed")]
    output_of("munged", "--force", f"--socket={here}/munge.socket", *files)
    daemons = [
        subprocess.Popen([name, "-D"], stderr=subprocess.DEVNULL)
        for name in ("slurmctld", "slurmd")
    ]
    wait_for(lambda: output_of("sinfo", "--noheader", "--format=%t") == "idle", daemons)


def run_with_a_requeue(options: list[str], arguments: list[object], folders: list[str]) -> None:
    """A long sweep is warned of its time limit, saves, and goes on when it is started again."""
    job = output_of("sbatch", "--parsable", "--time=60", *options, *arguments)
    wait_for(lambda: all(Folder(name).manifest.exists() for name in folders) or not queued())
    # Slurm sends the script's own --signal once fewer than five minutes are left.
    output_of("scontrol", "update", f"JobId={job}", "TimeLimit=5")
    wait_for(lambda: set(queued()) <= {"PD"})
    assert len(queued()) == len(folders), "".join(log.read_text() for log in Path().glob("*.out"))
    output_of("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    while queued():
        time.sleep(1)
    for name in folders:
        manifest = Folder(name).read_manifest()
        steps = [launch["step"] for launch in manifest.launches]
        hosts = manifest.launches[0]["hardware"]["hosts"]
        print(f"{name}: {hosts} process(es), started from steps {steps}")
        assert manifest.finished and len(steps) == 2 and steps[1] > 0


def queued() -> list[str]:
    return output_of("squeue", "--array", "--noheader", "--format=%t").split()


def main() -> None:
    isolation.enter()
    settings = flags(SWEEP | {"steps": 12 * 10**6, "log_every": 10**5, "test_every": 10**6})
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        try:
            start_slurm(Path(scratch))
            job = [SCRIPTS / "slurm_job.sh", *settings, "--out", "job"]
            run_with_a_requeue(["--ntasks=2"], job, ["job"])
            shards = [f"array/shard-{index}" for index in range(2)]
            run_with_a_requeue(
                ["--array=0-1"], [SCRIPTS / "slurm_array.sh", 2, "array", *settings], shards
            )
        except BaseException:
            for log in [*Path().glob("*.log"), *Path().glob("*.out")]:
                print(log, *log.read_text().splitlines()[-20:], sep="\n", file=sys.stderr)
            raise
        sweeps.run([*ECJAX, "train", *settings, "--out", "unbroken"], hosts=2)
        print(f"Against an unbroken sweep, the job's {sweeps.assert_same('job', 'unbroken')},")
        merged = pd.concat(map(sweeps.rows, shards), ignore_index=True)
        pd.testing.assert_frame_equal(merged, sweeps.rows("unbroken"), check_exact=True)
        print(f"and so are the array's rows. This was {output_of('sinfo', '--version')}.")


if __name__ == "__main__":
    main()
