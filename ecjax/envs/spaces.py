"""The one mapping between a task's spaces and the agent's.

Training, tests, saved policies, exports and videos all go through `Spec`.
"""

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ecjax.errors import InputError

SMALLEST_SIDE = 3
USUAL_CHANNELS = 4
# Float32 holds every whole number up to here.
LARGEST_WHOLE_ACTION = 2**24


@dataclass(frozen=True)
class Spec:
    """What an agent has to know about a task. It counts states and actions from zero."""

    family: str
    """Picks the defaults: vector, image, body, atari or grid."""
    time_limit: int
    obs_shape: tuple[int, ...]
    obs_dtype: str
    """As replay holds them."""
    num_states: int | None
    """Set if observations are state numbers."""
    num_actions: int | None
    """Set if actions are discrete. Otherwise the four fields below describe them."""
    action_shape: tuple[int, ...] = ()
    action_low: tuple[float, ...] = ()
    action_high: tuple[float, ...] = ()
    action_dtype: str = "float32"
    first_action: int = 0
    first_state: int = 0
    channels_first: bool = False
    task_obs_dtype: str = "float32"
    """As the task gives them, in at most 32 bits."""

    @property
    def actions(self) -> str:
        return "continuous" if self.num_actions is None else "discrete"

    @property
    def action_size(self) -> int:
        """The length of a continuous action."""
        return len(self.action_low)

    @property
    def image_side(self) -> int | None:
        """The shorter side, if observations are images."""
        if self.family not in ("image", "atari"):
            return None
        return min(self.obs_shape[1:] if self.channels_first else self.obs_shape[:2])

    @property
    def encoded_shape(self) -> tuple[int, ...]:
        """Of one observation as networks see it."""
        if self.num_states is not None:
            return (self.num_states,)
        return (*self.obs_shape[1:], self.obs_shape[0]) if self.channels_first else self.obs_shape

    def agent_obs(self, obs: Any) -> Any:
        """Map the task's observations to what replay holds."""
        counted = obs.astype("int32") - self.first_state if self.first_state else obs
        return counted.astype(self.obs_dtype)

    def task_obs(self, obs: Any) -> Any:
        """And back, for functions that take the task's own."""
        return obs + self.first_state if self.first_state else obs

    def channels_last(self, obs: Any) -> Any:
        return jnp.moveaxis(obs, -3, -1) if self.channels_first else obs

    def env_action(self, action: Array) -> Array:
        """Map the agent's actions, flat and in [−1, 1] if continuous, to the task's."""
        if self.num_actions is not None:
            return action + self.first_action if self.first_action else action
        low, high = (
            jnp.broadcast_to(jnp.array(bound, jnp.float32), action.shape)
            for bound in (self.action_low, self.action_high)
        )
        # A diverged run must not hand NaN to a simulator that its neighbours share.
        share = (jnp.clip(jnp.nan_to_num(action), -1, 1) + 1) / 2
        scaled = jnp.clip(low * (1 - share) + high * share, low, high)
        if not jnp.issubdtype(self.action_dtype, jnp.floating):
            scaled = jnp.round(scaled)
        return scaled.astype(self.action_dtype).reshape(*action.shape[:-1], *self.action_shape)

    def agent_action(self, action: Array) -> Array:
        """And back."""
        if self.num_actions is not None:
            return action - self.first_action
        low, high = (np.array(bound, np.float32) for bound in (self.action_low, self.action_high))
        flat = action.reshape(*action.shape[: action.ndim - len(self.action_shape)], len(low))
        return (flat - (low / 2 + high / 2)) / np.where(high > low, high / 2 - low / 2, np.inf)

    def check_obs(self, name: str, obs: np.ndarray) -> None:
        """Refuse a batch of the task's observations that the agent would misread."""
        if obs.shape[1:] != self.obs_shape:
            problem = f"observations of shape {obs.shape[1:]} but declares {self.obs_shape}"
        elif self.obs_dtype != "float32" and np.any(self.task_obs(self.agent_obs(obs)) != obs):
            problem = f"observations that {self.obs_dtype}, their declared type, cannot hold"
        elif self.num_states and np.any(self.agent_obs(obs) // self.num_states):
            last = self.first_state + self.num_states - 1
            problem = f"states outside the declared {self.first_state} to {last}"
        else:
            return
        raise InputError(f"{name} gives {problem}; correct its observation_space")


def make_spec(
    name: str,
    obs: Any,
    actions: Any,
    time_limit: int,
    family: str = "",
    channels: str | None = None,
) -> Spec:
    """Describe a task by its gymnax or Gymnasium spaces. `channels` is the setting."""
    fields = _observed(name, obs) | _acted(name, actions)
    shape = fields["obs_shape"]
    if len(shape) == 3 and min(shape[1], max(shape[0], shape[2])) >= SMALLEST_SIDE:
        is_first = (channels or _channel_axis(name, shape)) == "first"
        if min(shape[1:] if is_first else shape[:2]) >= SMALLEST_SIDE:
            return Spec(family or "image", int(time_limit), channels_first=is_first, **fields)
    return Spec(family or "vector", int(time_limit), **fields)


def narrowed(dtype: Any) -> str:
    """The type that JAX makes of this one, whatever its 64-bit mode."""
    return np.dtype(dtype).name.replace("64", "32")


def _channel_axis(name: str, shape: tuple[int, ...]) -> str:
    """Pictures tend to be square, and to have few channels. The clues must agree."""
    first, middle, last = shape
    clues = {
        "first": middle == last != first or first <= USUAL_CHANNELS < last,
        "last": first == middle != last or last <= USUAL_CHANNELS < first,
    }
    if clues["first"] == clues["last"]:
        raise InputError(
            f"{name} shows pictures of shape {shape}, whose channels could come first or last; "
            "add --set channels=first or --set channels=last"
        )
    return "first" if clues["first"] else "last"


def _observed(name: str, space: Any) -> dict[str, Any]:
    if _is_discrete(space):
        counted = {"num_states": int(space.n), "first_state": _start(name, space)}
        return {"obs_shape": (), "obs_dtype": "int32", "task_obs_dtype": "int32", **counted}
    _require_box(name, space, "observations")
    dtype = np.dtype(space.dtype)
    return {
        "obs_shape": tuple(map(int, space.shape)),
        "obs_dtype": dtype.name if dtype.itemsize == 1 else "float32",
        "task_obs_dtype": narrowed(dtype),
        "num_states": None,
    }


def _acted(name: str, space: Any) -> dict[str, Any]:
    if _is_discrete(space):
        return {"num_actions": int(space.n), "first_action": _start(name, space)}
    _require_box(name, space, "actions")
    shape, dtype = tuple(map(int, space.shape)), np.dtype(space.dtype)
    low, high = (np.broadcast_to(b, shape).ravel().astype(float) for b in (space.low, space.high))
    is_whole = not jnp.issubdtype(dtype, jnp.floating)
    limit = LARGEST_WHOLE_ACTION if is_whole else np.finfo(np.float32).max
    if not np.all(np.abs([low, high]) <= limit):
        raise InputError(
            f"{name} has unbounded actions; wrap it to give them finite bounds, within ±{limit:.3g}"
        )
    if not math.prod(shape) or np.any(low > high):
        raise InputError(f"{name} has no action within its bounds; correct its action_space")
    if is_whole:
        low, high = np.ceil(low), np.floor(high)
    elif dtype == np.float64:
        low, high = _inward(low, high)
    return {
        "num_actions": None,
        "action_shape": shape,
        "action_low": tuple(low.tolist()),
        "action_high": tuple(high.tolist()),
        "action_dtype": narrowed(dtype),
    }


def _inward(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Float32 bounds that lie within float64 ones, where there are any."""
    near_low, near_high, up = low.astype(np.float32), high.astype(np.float32), np.float32(np.inf)
    inner_low = np.where(near_low < low, np.nextafter(near_low, up), near_low)
    inner_high = np.where(near_high > high, np.nextafter(near_high, -up), near_high)
    fits = inner_low <= inner_high
    return np.where(fits, inner_low, near_low), np.where(fits, inner_high, near_low)


def _start(name: str, space: Any) -> int:
    start = int(getattr(space, "start", 0))
    if abs(start) + int(space.n) >= 2**31:
        raise InputError(f"{name} has a Discrete space beyond 32 bits; wrap it to count from 0")
    return start


def _require_box(name: str, space: Any, role: str) -> None:
    if not hasattr(space, "low"):
        kind = type(space).__name__
        raise InputError(f"{name} has {kind} {role}; wrap it to give a Box or a Discrete")


def _is_discrete(space: Any) -> bool:
    return hasattr(space, "n") and not getattr(space, "shape", ())
