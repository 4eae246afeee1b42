"""How the hosts of one sweep talk. They pass only small notes, through `jax.distributed`."""

import contextlib
import itertools
import json
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import orbax.checkpoint as ocp

from ecjax.errors import HostError, HostLost, InputError, Stopped, describe

PULSE_SECONDS = 1.0
# Starting many simulators can hold up every Python thread of a healthy host for a while.
SILENCE_SECONDS = 60.0
POLL_SECONDS = 0.02
_sweep_numbers = itertools.count()


class Hosts:
    """The processes that run a sweep together. The first one leads."""

    def __init__(self) -> None:
        self.rank, self.size = jax.process_index(), jax.process_count()
        self.leads = self.rank == 0
        self._client = ocp.multihost.get_jax_distributed_client() if self.size > 1 else None
        self._sweep = self._prefix = f"ecjax/{next(_sweep_numbers)}"
        self._own_notes: dict[str, Any] = {}
        self._silent: set[int] = set()

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """However a host leaves this, the others learn of it, and all leave together."""
        if self._client is None:
            yield
            return
        done = threading.Event()
        pulse = threading.Thread(target=self._pulse, args=[done], daemon=True)
        pulse.start()
        failure = None
        try:
            yield
        except BaseException as error:
            failure = self.account_of(error)
            raise
        finally:
            self._set(f"{self._sweep}/left", failure)
            while len(self._silent | set(self._get(f"{self._sweep}/left"))) < self.size:
                time.sleep(POLL_SECONDS)
            done.set()
            pulse.join()

    def begin_round(self, number: int) -> None:
        """Forget the notes so far."""
        self._prefix, self._own_notes = f"{self._sweep}/round {number}", {}

    def post(self, topic: str, note: Any) -> None:
        if self._client and (topic not in self._own_notes or self._own_notes[topic] != note):
            self._set(f"{self._prefix}/{topic}", note)
        self._own_notes[topic] = note

    def notes(self, topic: str) -> list[Any]:
        """The latest note of each process that has posted one."""
        if self._client is None:
            return [self._own_notes[topic]] if topic in self._own_notes else []
        return list(self._get(f"{self._prefix}/{topic}").values())

    def gather(self, topic: str, note: Any, without_the_absent: bool = False) -> list[Any]:
        """Post a note and wait for everyone's. If a host will never post one, raise why."""
        self.post(topic, note)
        while self._client is not None:
            absent = self._absent()
            posted = self._get(f"{self._prefix}/{topic}")
            missing = set(range(self.size)) - set(posted)
            if not without_the_absent and missing & set(absent):
                raise failure_from(absent[min(missing & set(absent))])
            if missing <= set(absent):
                return list(posted.values())
            time.sleep(POLL_SECONDS)
        return [note]

    def pool(self, topic: str, notes: list[Any]) -> list[Any]:
        """Everyone's lists as one."""
        return list(itertools.chain(*self.gather(topic, notes)))

    def decide(self, topic: str, decision: Callable[[], Any]) -> Any:
        """Have the leader call a function. Everyone gets its result, or its failure."""
        return self.gather(topic, decision() if self.leads else None)[0]

    def check(self) -> None:
        """Raise if a host has left or died."""
        for account in self._absent().values() if self._client else ():
            raise failure_from(account)

    def account_of(self, error: BaseException) -> dict[str, Any]:
        """What the other hosts need, to fail for the same reason."""
        if isinstance(error, Stopped):
            return {"signal": error.signal_number}
        if isinstance(error, InputError | HostError):
            return {"kind": type(error).__name__, "message": str(error)}
        return {"kind": "HostError", "message": f"process {self.rank} failed: {describe(error)}"}

    def _absent(self) -> dict[int, Any]:
        lost = "has gone silent, and the others have saved; repeat the command on all hosts"
        silent = {
            r: {"kind": "HostLost", "message": f"process {r} {lost}"} for r in set(self._silent)
        }
        return silent | self._get(f"{self._sweep}/left")

    def _pulse(self, done: threading.Event) -> None:
        """Silence is counted in this host's own pulses, so that a pause of all is none."""
        heard: dict[int, tuple[int, int]] = {}
        for count in itertools.count():
            self._set(f"{self._sweep}/pulse", count)
            for rank, theirs in self._get(f"{self._sweep}/pulse").items():
                if rank not in heard or heard[rank][0] != theirs:
                    heard[rank] = theirs, count
                elif (count - heard[rank][1]) * PULSE_SECONDS >= SILENCE_SECONDS:
                    self._silent.add(rank)
            if done.wait(PULSE_SECONDS):
                return

    def _set(self, key: str, note: Any) -> None:
        assert self._client is not None
        self._client.key_value_set(f"{key}/{self.rank}", json.dumps(note), allow_overwrite=True)

    def _get(self, key: str) -> dict[int, Any]:
        assert self._client is not None
        posted = self._client.key_value_dir_get(f"{key}/")
        return dict(
            sorted((int(name.rpartition("/")[2]), json.loads(note)) for name, note in posted)
        )


def failure_from(account: dict[str, Any] | None) -> BaseException:
    if account is None:
        return HostError("another process has left the sweep; give all hosts the same command")
    if "signal" in account:
        return Stopped(account["signal"])
    kinds = {kind.__name__: kind for kind in (InputError, HostError, HostLost)}
    return kinds[account["kind"]](account["message"])
