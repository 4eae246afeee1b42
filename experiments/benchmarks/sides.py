"""One side of a comparison: a script in peers/, in a process that idles between timings."""

import json
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import environments

HERE = Path(__file__).resolve().parent
# For each workload, where its peer is installed, and its script.
PEERS = {
    "small": ("rejax", "rejax_agents"),
    "minatar": ("plain", "flashbax_dqn"),
    "mujoco": ("sbx", "sbx_agents"),
    "sac": ("sbx", "sbx_agents"),
    "atari": ("sb3", "sb3_dqn"),
    "mjx": ("plain", "flashbax_ddpg"),
    "td3": ("rejax", "rejax_agents"),
    "tabular": ("plain", "scan_tabular"),
}


class FailedError(Exception):
    """A side ended early. The message is what it printed."""


class Side:
    def __init__(
        self,
        home: str,
        script: str,
        workload: str,
        runs: int,
        changes: dict[str, Any] | None = None,
        prefix: Sequence[str] = (),
    ) -> None:
        python, variables = environments.python_of(home)
        arguments = [HERE / f"{workload}.toml", str(runs), json.dumps(changes or {})]
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115 (it lasts until `close`)
        self.process = subprocess.Popen(
            [*prefix, python, HERE / f"peers/{script}.py", *arguments],
            env=variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
        )

    def begin_timing(self) -> None:
        print(file=self.process.stdin, flush=True)

    def answer(self) -> dict[str, float]:
        """The first comes once it has compiled, and then one for each timing."""
        # Libraries print lines of their own.
        if line := next((line for line in self.process.stdout if line.startswith("{")), ""):
            return json.loads(line)
        self._log.seek(0)
        raise FailedError(f"{self.process.args} failed:\n{self._log.read()}")

    def close(self) -> None:
        self.process.kill()
        self.process.communicate()
        self._log.close()
