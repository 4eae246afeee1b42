"""The shape of a replay buffer."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array


class ReplayState(NamedTuple):
    columns: tuple[Array, ...]
    """The bulk of the data. Slots run along the first axis, and fill from zero."""
    position: Array
    size: Array
    latest: Any = None
    """What a buffer remembers of its newest rows."""
    links: Any = None
    """Kept by `n_step_replay`."""
    priorities: Any = None
    """Kept by `prioritized_replay`."""


class Written(NamedTuple):
    slots: Array
    """Where each new row went, or the capacity for one that was left out."""
    spoiled: Array | None = None
    """Older slots that may no longer be drawn, unless they are among `slots`."""


class Replay(NamedTuple):
    """Use `init`, `add` and `sample`. The other functions let one buffer wrap another."""

    capacity: int
    init: Callable[[], ReplayState]
    write: Callable[[ReplayState, Any, Any], tuple[ReplayState, Written]]
    draw: Callable[[ReplayState, Array, int], Array]
    read: Callable[[ReplayState, Array], Any]
    reprioritize: Callable[[ReplayState, Array, Array], ReplayState] | None = None

    def add(self, state: ReplayState, rows: Any, keep: Array | None = None) -> ReplayState:
        return self.write(state, rows, keep)[0]

    def sample(self, state: ReplayState, key: Array, batch_size: int) -> Any:
        return self.read(state, self.draw(state, key, batch_size))
