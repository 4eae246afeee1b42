"""Strike one sweep with faults of every kind, in random order, and check that nothing was lost.

python experiments/faults/campaign.py --faults 300        # must end bit-identical
python experiments/faults/campaign.py --faults 5 --atari  # kills; must keep frames and updates
"""

import argparse
import collections
import contextlib
import itertools
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import isolation
import numpy as np
import sweeps
from sweeps import ECJAX, SWEEP, finish, flags, wait_for

from ecjax.runtime import signals

VICTIM = Path(__file__).with_name("victim.py")
SHARES = {
    "kill": 6,
    "signal": 6,
    "exception in the task": 1,
    "read errors": 2,
    "write errors": 2,
    "full disk": 2,
    "damaged file": 4,
    "lost host": 1,
}
ENDLESS = {"steps": 10**9, "checkpoint_seconds": 0.3}
USERS_FILE = "report/table.tex"


class Campaign:
    def __init__(self, scratch: Path, rng: random.Random) -> None:
        self.disk, self.switches, self.rng = scratch / "disk", scratch / "switches", rng
        self.folder = self.disk / "sweep"
        self.notes: collections.Counter[str] = collections.Counter()
        named = [number for number in signals.OTHERS if number < signal.SIGRTMIN]
        numbers = [*signals.ASKING, *named, signal.SIGRTMIN + 1]
        self._signals = itertools.cycle(rng.sample(numbers, len(numbers)))

    def strike(self, fault: str) -> None:
        """Start the sweep, let the fault end it, and check that it has not gone back."""
        for switch in self.switches.iterdir():
            switch.unlink()
        if fault == "damaged file":
            self._damage()
        before, self._numbers = self.saved_cycles(), sweeps.newest_numbers(self.folder)
        command = [sys.executable, VICTIM, self.switches, fault, "train", "--out", self.folder]
        self._hosts = sweeps.start([*command, *flags(SWEEP | ENDLESS)], 1 + (fault == "lost host"))
        output = getattr(self, "_" + fault.replace(" ", "_"))()
        assert "Traceback" not in output or fault == "exception in the task", output
        assert np.all(self.saved_cycles() >= before), f"a checkpoint was lost:\n{output}"

    def saved_cycles(self) -> np.ndarray:
        """In each block's newest sound checkpoint."""
        found = (part.find_latest() for part in sweeps.parts(self.folder))
        return np.array([each.state()["cycles"] if each else [0, 0] for each in found])

    def _let_it_train(self) -> None:
        wait_for(lambda: np.all(sweeps.newest_numbers(self.folder) > self._numbers), self._hosts)
        time.sleep(self.rng.uniform(0, 0.8) ** 2)

    def _kill(self) -> str:
        if self.rng.random() < 0.15:
            time.sleep(self.rng.uniform(0, 4))
        else:
            self._let_it_train()
        self._hosts[0].kill()
        output = finish(self._hosts[0], -signal.SIGKILL)
        found = (part.newest_first()[:1] for part in sweeps.parts(self.folder))
        self.notes["kills inside a save"] += any(
            not c.is_complete() for c in itertools.chain(*found)
        )
        return output

    def _signal(self) -> str:
        number, is_early = next(self._signals), self.rng.random() < 0.15
        time.sleep(self.rng.uniform(0.7, 3)) if is_early else self._let_it_train()
        self._hosts[0].send_signal(number)
        output = finish(self._hosts[0], 128 + number)
        if not is_early:
            self._assert_every_row_is_saved()
        return output

    def _exception_in_the_task(self) -> str:
        self._let_it_train()
        (self.switches / "on").touch()
        output = finish(self._hosts[0], 1)
        assert "the task broke down" in output, output
        return output

    def _read_errors(self) -> str:
        """Short ones are outwaited, and others end the sweep with status 1."""
        if self.rng.random() < 0.5:
            self._let_it_train()
        (self.switches / "on").touch()
        wait_for((self.switches / "struck").exists)
        time.sleep(self.rng.uniform(0, 2) ** 3)
        (self.switches / "on").unlink()
        self._numbers, host = sweeps.newest_numbers(self.folder), self._hosts[0]
        wait_for(
            lambda: host.poll() or np.all(sweeps.newest_numbers(self.folder) > self._numbers + 1)
        )
        host.terminate()
        output = finish(host, 1, 128 + signal.SIGTERM)
        self.notes["read and write errors outwaited"] += host.returncode != 1
        assert host.returncode != 1 or "ecjax: cannot" in output, output
        return output

    _write_errors = _read_errors

    def _full_disk(self) -> str:
        if self.rng.random() < 0.8:
            self._let_it_train()
        ballast = self.disk / "ballast"
        with ballast.open("wb", buffering=0) as file:
            # Pruning frees some room, which is taken too.
            while self._hosts[0].poll() is None:
                with contextlib.suppress(OSError):
                    while True:
                        file.write(bytes(2**20))
                time.sleep(0.02)
        ballast.unlink()
        output = finish(self._hosts[0], 1)
        assert "No space left" in output, output
        return output

    def _damage(self) -> None:
        """Harm one file, of those that have a stand-in: a spare, or the checkpoint before."""
        harmless = [
            self.folder / name for name in ("metrics.csv", "sweep.json", ".ecjax/metrics.csv.zst")
        ]
        kinds = [[file for file in harmless if file.exists()]]
        for part in sweeps.parts(self.folder):
            sound = [each for each in part.newest_first() if each.is_sound()]
            if len(sound) > 1:
                kinds.append([Path(sound[0].path, name) for name in sound[0].path.files()])
                kinds.append(list(Path(part.path).glob("replay*/*.zst")))
        if not (files := self.rng.choice(kinds)):
            return
        file = self.rng.choice(sorted(files))
        content = bytearray(file.read_bytes())
        how = "cut" if file.name == "sweep.json" else self.rng.choice(["cut", "flip", "remove"])
        if how == "flip" and content:
            content[self.rng.randrange(len(content))] ^= 1 << self.rng.randrange(8)
        file.write_bytes(content[: len(content) // 2] if how == "cut" else content)
        if how == "remove":
            file.unlink()
        self.notes["files damaged"] += 1

    def _stop(self) -> str:
        self._let_it_train()
        self._hosts[0].terminate()
        return finish(self._hosts[0], 128 + signal.SIGTERM)

    _damaged_file = _stop

    def _lost_host(self) -> str:
        self._let_it_train()
        self.rng.shuffle(hosts := list(self._hosts))
        hosts[0].kill()
        finish(hosts[0], -signal.SIGKILL)
        if hosts[0] is self._hosts[0]:
            # It holds JAX's coordinator, without which JAX ends the other at once.
            self.notes["first hosts lost"] += 1
            finish(hosts[1], 1, -signal.SIGABRT)
            return ""
        output = finish(hosts[1], 1)
        assert "process 1 has gone silent" in output, output
        return output

    def _assert_every_row_is_saved(self) -> None:
        saved = sum(len(part.newest_history()) for part in sweeps.parts(self.folder))
        assert len(sweeps.rows(self.folder)) == saved


def mixed(scratch: Path, count: int, rng: random.Random, has_own_disk: bool) -> str:
    campaign = Campaign(scratch, rng)
    campaign.switches.mkdir()
    campaign.disk.mkdir()
    shares = {name: share for name, share in SHARES.items() if has_own_disk or name != "full disk"}
    faults = list(shares)[:count]
    faults += rng.choices(list(shares), list(shares.values()), k=count - len(faults))
    rng.shuffle(faults)
    with contextlib.ExitStack() as stack:
        if has_own_disk:
            subprocess.run(
                ["mount", "-t", "tmpfs", "-o", "size=256m", "none", campaign.disk], check=True
            )
            stack.callback(subprocess.run, ["umount", "--lazy", campaign.disk])
        users_file = campaign.folder / USERS_FILE
        users_file.parent.mkdir(parents=True)
        users_file.write_text("mine")
        # The first checkpoints fix the layout, as that of one host. The second let one be damaged.
        campaign.strike("stop")
        campaign.strike("stop")
        for number, fault in enumerate(faults, 1):
            print(f"{number}: {fault}", file=sys.stderr, flush=True)
            campaign.strike(fault)

        steps = 4 * int(campaign.saved_cycles().max()) + 20_000
        sweeps.run([*ECJAX, "resume", campaign.folder, "--steps", steps])
        unbroken = scratch / "unbroken"
        sweeps.run([*ECJAX, "train", "--out", unbroken, *flags(SWEEP | {"steps": steps})])
        assert users_file.read_text() == "mine"
        counts = collections.Counter(faults) + campaign.notes
        listed = ", ".join(f"{name}: {number}" for name, number in sorted(counts.items()))
        return f"({listed}). After {steps:,} steps, {sweeps.assert_same(campaign.folder, unbroken)}"


def atari(scratch: Path, kills: int, rng: random.Random) -> str:
    steps, folder = 2000 * (kills + 2), scratch / "atari"
    settings = {"env": "envpool/Breakout-v5", "criterion": "expected", "seeds": 1, "steps": steps}
    settings |= {"conv": [[4, 8, 8]], "hidden": [16], "learning_starts": 40, "test_episodes": 0}
    settings |= {"replay_size": 2 * steps, "checkpoint_seconds": 0.2}
    command, after_kills = [*ECJAX, "train", "--out", folder, *flags(settings)], []
    for _ in range(kills):
        before, hosts = sweeps.newest_numbers(folder)[0], sweeps.start(command)
        wait_for(lambda before=before: sweeps.newest_numbers(folder)[0] > before, hosts)
        time.sleep(rng.uniform(0, 0.8) ** 2)
        hosts[0].kill()
        finish(hosts[0], -signal.SIGKILL)
        after_kills.append(sweeps.saved_arrays(folder))
    sweeps.run(command)
    final = sweeps.saved_arrays(folder)
    for earlier in after_kills:
        filled = earlier[0, "memory.replay.size"].min()
        np.testing.assert_array_equal(final[0, 0, 0][:, :filled], earlier[0, 0, 0][:, :filled])
    # Adam's count travels with the weights, so it is whole only if they were never started anew.
    assert final[0, "learner.agent.opt_state.1.0.count"] == (steps - 40) // 4
    assert sweeps.rows(folder)["step"].tolist() == list(range(steps // 50, steps + 1, steps // 50))
    return "(kills). The frames of every checkpoint, every update and every row were kept"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=300, help="The first 8 are one of each kind.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--atari", action="store_true")
    args = parser.parse_args()
    if has_own_disk := isolation.is_possible():
        isolation.enter()
    else:
        print("No disk can be mounted here, so the full disk is left out.")
    # Under nohup or `&`, the sweeps would inherit that some signals are ignored.
    for number in (signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)
    rng = random.Random(args.seed)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name).resolve()
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(scratch / "compiled")
        if args.atari:
            outcome = atari(scratch, args.faults, rng)
        else:
            outcome = mixed(scratch, args.faults, rng, has_own_disk)
    print(f"{args.faults} faults {outcome}.")


if __name__ == "__main__":
    main()
