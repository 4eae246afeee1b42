"""Replay buffers as pure functions."""

from ecjax.replay.frames import frame_replay
from ecjax.replay.uniform import Replay, ReplayState, uniform_replay

__all__ = ["Replay", "ReplayState", "frame_replay", "uniform_replay"]
