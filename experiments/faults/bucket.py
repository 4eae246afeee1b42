"""Take a two-process sweep on gs:// through a kill, a resume and its report, against an emulator.

pip install gcp-storage-emulator && python experiments/faults/bucket.py
"""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import isolation
import sweeps
from sweeps import ECJAX, SWEEP, finish, flags, wait_for

import ecjax
from ecjax.store.files import Location
from ecjax.store.folder import Folder

PORT = 9023
# With its queue of five, a request that finds it busy waits for a second.
EMULATOR = """
import runpy, socketserver
socketserver.TCPServer.request_queue_size = 256
runpy.run_module("gcp_storage_emulator", run_name="__main__")
"""
FOLDER = "gs://bucket/some sweep"


def is_served() -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", PORT)) == 0


def main() -> None:
    isolation.enter()
    os.environ |= {
        "STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{PORT}",
        "FSSPEC_GS_TOKEN": "anon",
        "FSSPEC_GCS_TOKEN": "anon",
        # The emulator does not serve the gRPC call that asks for a bucket's type.
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    }
    emulator = [sys.executable, "-c", EMULATOR, "start", "--host", "127.0.0.1"]
    emulator += ["--port", str(PORT), "--default-bucket", "bucket", "--in-memory", "--quiet"]
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        server = subprocess.Popen(emulator, stderr=subprocess.DEVNULL)
        wait_for(is_served, [server])
        for content in (b"", b"ends\r", b"ends\n", bytes(range(256)) * 999):
            file = Location.of("gs://bucket/file")
            file.write(content)
            assert file.read() == content
        train = [*ECJAX, "train", *flags(SWEEP | {"steps": 3 * 10**6})]
        command = [*train, "--out", FOLDER]

        first, second = sweeps.start([*command, "--set", "checkpoint_seconds=1"], hosts=2)
        wait_for(lambda: all(sweeps.newest_numbers(FOLDER) >= 2), [first, second])
        second.kill()
        finish(second, -signal.SIGKILL)
        print("After the kill:", finish(first, 1).splitlines()[-1])
        assert not Folder(FOLDER).read_manifest().finished

        outputs = [finish(host) for host in sweeps.start(command, hosts=2)]
        print(outputs[0])
        assert "Resuming" in outputs[0]
        sweeps.run([*train, "--out", "unbroken"], hosts=2)
        same = sweeps.assert_same(FOLDER, "unbroken")

        for more in (["report"], ["eval", "--alpha", 0], ["export", "--run", 5]):
            sweeps.run([*ECJAX, more[0], FOLDER, *more[1:]])
        sweeps.run([*ECJAX, "report", "unbroken"])
        path = Folder(FOLDER).path
        assert (path / "report/table.csv").read() == Path("unbroken/report/table.csv").read_bytes()
        assert {"report.html", "eval", "policy-5.jax"} <= set(path.names())
        assert ecjax.Results(FOLDER).summary()["seeds"].tolist() == [3, 3]
    print(f"Against an unbroken sweep on a disk, {same}, and so is the report's table.")


if __name__ == "__main__":
    main()
