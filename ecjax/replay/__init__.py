"""Replay buffers as pure functions."""

from ecjax.replay.base import Replay, ReplayState
from ecjax.replay.frames import frame_replay
from ecjax.replay.n_step import n_step_replay
from ecjax.replay.prioritized import prioritized_replay
from ecjax.replay.uniform import uniform_replay

__all__ = [
    "Replay",
    "ReplayState",
    "frame_replay",
    "n_step_replay",
    "prioritized_replay",
    "uniform_replay",
]
