"""The one mapping between a task's spaces and the agent's.

Training, tests, saved policies, exports and videos all go through `Spec`.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ecjax.envs import parts
from ecjax.envs.parts import Part, Path
from ecjax.errors import InputError

SMALLEST_SIDE = 3
USUAL_CHANNELS = 4
# Float32 holds every whole number up to here.
LARGEST_WHOLE = 2**24
# Each combination of a MultiDiscrete action is one output of the Q network.
MAX_COMBINATIONS = 4096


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
    obs_parts: tuple[Part, ...] = ()
    """Set if the task's observations are not one Box or Discrete. Replay holds them packed."""
    action_counts: tuple[int, ...] = ()
    action_starts: tuple[int, ...] = ()
    """Set if each discrete action stands for an array of choices, of `action_shape`."""

    @property
    def actions(self) -> str:
        return "continuous" if self.num_actions is None else "discrete"

    @property
    def action_size(self) -> int:
        """The length of a continuous action."""
        return len(self.action_low)

    @property
    def image_side(self) -> int | None:
        """The shorter side, if observations are images or hold some."""
        if self.obs_parts:
            return min(
                (min(p.picture_shape[:2]) for p in self.obs_parts if p.channels), default=None
            )
        if self.family not in ("image", "atari"):
            return None
        return min(self.obs_shape[1:] if self.channels_first else self.obs_shape[:2])

    @property
    def encoded_shape(self) -> tuple[Any, ...]:
        """Of one observation as networks see it. With a picture beside more, one shape for each."""
        if self.obs_parts:
            return parts.encoded_shape(self.obs_parts)
        if self.num_states is not None:
            return (self.num_states,)
        return (*self.obs_shape[1:], self.obs_shape[0]) if self.channels_first else self.obs_shape

    def task_obs_like(self, *batch: Any) -> Any:
        """The shapes and types of a batch of the task's observations."""
        each = self.obs_parts or (Part((), self.obs_shape, self.task_obs_dtype),)
        return parts.nest(each, [jax.ShapeDtypeStruct((*batch, *p.shape), p.dtype) for p in each])

    def agent_obs(self, obs: Any) -> Any:
        """Map the task's observations to what replay holds, which is always one array."""
        if self.obs_parts:
            return parts.pack(self.obs_parts, self.obs_dtype, obs)
        counted = obs.astype("int32") - self.first_state if self.first_state else obs
        return counted.astype(self.obs_dtype)

    def task_obs(self, obs: Any) -> Any:
        """And back, for functions that take the task's own."""
        if self.obs_parts:
            return parts.unpack(self.obs_parts, obs)
        return obs + self.first_state if self.first_state else obs

    def numbers(self, obs: Array) -> Array:
        """What the normaliser measures of the observations that replay holds."""
        return parts.numbers(self.obs_parts, obs) if self.obs_parts else obs

    @property
    def numbers_shape(self) -> tuple[int, ...]:
        return (sum(part.size for part in self.obs_parts),) if self.obs_parts else self.obs_shape

    def channels_last(self, obs: Any) -> Any:
        return jnp.moveaxis(obs, -3, -1) if self.channels_first else obs

    def env_action(self, action: Array) -> Array:
        """Map the agent's actions, flat and in [−1, 1] if continuous, to the task's."""
        if self.action_counts:
            choices = jnp.stack(jnp.unravel_index(action, self.action_counts), axis=-1)
            choices += jnp.broadcast_to(jnp.array(self.action_starts, jnp.int32), choices.shape)
            return choices.astype(self.action_dtype).reshape((*action.shape, *self.action_shape))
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
        """And back. Choices that the task lacks give a number past the last action."""
        if self.action_counts:
            batch = action.shape[: action.ndim - len(self.action_shape)]
            choices = action.reshape(*batch, len(self.action_counts))
            number, is_known = jnp.zeros(batch, jnp.int32), jnp.ones(batch, bool)
            for i, count in enumerate(self.action_counts):
                choice = choices[..., i].astype(jnp.int32) - self.action_starts[i]
                number, is_known = number * count + choice, is_known & (choice // count == 0)
            return jnp.where(is_known, number, math.prod(self.action_counts))
        if self.num_actions is not None:
            return action - self.first_action
        low, high = (np.array(bound, np.float32) for bound in (self.action_low, self.action_high))
        flat = action.reshape(*action.shape[: action.ndim - len(self.action_shape)], len(low))
        return (flat - (low / 2 + high / 2)) / np.where(high > low, high / 2 - low / 2, np.inf)

    def check_obs(self, name: str, obs: Any) -> None:
        """Refuse a batch of the task's observations that the agent would misread."""
        if self.obs_parts:
            if not (problem := parts.problem(self.obs_parts, obs)):
                return
        elif not hasattr(obs, "shape"):
            problem = f"a {type(obs).__name__} as its observation but declares one array"
        elif obs.shape[1:] != self.obs_shape:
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
    """Describe a task by its gymnax or Gymnasium spaces. `channels` is the setting.

    A plain dict or tuple of spaces stands for a Dict or a Tuple.
    """
    found = tuple(_parts(name, obs, channels))
    fields = _observed(obs, found) | _acted(name, actions)
    layouts = {part.channels for part in found if part.channels}
    family = family or ("image" if layouts else "vector")
    return Spec(family, int(time_limit), channels_first=layouts == {"first"}, **fields)


def narrowed(dtype: Any) -> str:
    """The type that JAX makes of this one, whatever its 64-bit mode."""
    return np.dtype(dtype).name.replace("64", "32")


def _parts(name: str, space: Any, channels: str | None, path: Path = ()) -> Iterator[Part]:
    if _is_discrete(space) or hasattr(space, "nvec"):
        counts, starts = _choices(name, space)
        if max(counts) > LARGEST_WHOLE and (path or not _is_discrete(space)):
            raise InputError(
                f"{name} has too many values in {parts.label(path)} for a one-hot code; "
                "wrap it to give a Box"
            )
        yield Part(path, _shape(space), "int32", None, counts, starts)
    elif hasattr(space, "low") or _is_a(space, "MultiBinary"):
        shape, dtype = _shape(space), narrowed(space.dtype)
        layout = _picture_layout(name, shape, channels)
        yield Part(path, shape, dtype, layout, divisor=255 if layout and dtype == "uint8" else 1)
    elif isinstance(space, Mapping | tuple | list) or _is_a(space, "Dict", "Tuple"):
        inner: Any = getattr(space, "spaces", space)
        is_dict = isinstance(inner, Mapping)
        if not inner or (is_dict and not all(isinstance(key, str) for key in inner)):
            raise InputError(
                f"{name} has no parts in {parts.label(path)}, or keys that are not strings; "
                "correct its observation_space"
            )
        for key in sorted(inner) if is_dict else range(len(inner)):
            yield from _parts(name, inner[key], channels, (*path, key))
    else:
        kind = "text" if _is_a(space, "Text", "MissionSpace") else f"a {type(space).__name__}"
        fix = "keep only the other parts with gymnasium.wrappers.FilterObservation"
        raise InputError(
            f"{name} has {kind} in {parts.label(path)}, which networks cannot read; "
            + (
                fix
                if len(path) == 1
                else "make arrays with gymnasium.wrappers.TransformObservation"
            )
        )


def _picture_layout(name: str, shape: tuple[int, ...], channels: str | None) -> str | None:
    """Where the channels are, if this is the shape of a picture."""
    if len(shape) != 3 or min(shape[1], max(shape[0], shape[2])) < SMALLEST_SIDE:
        return None
    layout = channels or _channel_axis(name, shape)
    return layout if min(shape[1:] if layout == "first" else shape[:2]) >= SMALLEST_SIDE else None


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


def _observed(space: Any, found: tuple[Part, ...]) -> dict[str, Any]:
    first = found[0]
    if _is_discrete(space):
        counted = {"num_states": first.counts[0], "first_state": first.starts[0]}
        return {"obs_shape": (), "obs_dtype": "int32", "task_obs_dtype": "int32", **counted}
    if first.path or first.counts:
        shape, dtype = parts.held_as(found)
        return {"obs_shape": shape, "obs_dtype": dtype, "num_states": None, "obs_parts": found}
    return {
        "obs_shape": first.shape,
        "obs_dtype": first.dtype if first.is_bytes else "float32",
        "task_obs_dtype": first.dtype,
        "num_states": None,
    }


def _acted(name: str, space: Any) -> dict[str, Any]:
    if _is_discrete(space):
        return {"num_actions": int(space.n), "first_action": _choices(name, space)[1][0]}
    if hasattr(space, "nvec") or _is_a(space, "MultiBinary"):
        return _combined(name, space)
    if not hasattr(space, "low"):
        raise InputError(
            f"{name} has {type(space).__name__} actions; wrap it to take a Box, a Discrete or a "
            "MultiDiscrete"
        )
    shape, dtype = _shape(space), np.dtype(space.dtype)
    low, high = (np.broadcast_to(b, shape).ravel().astype(float) for b in (space.low, space.high))
    is_whole = not jnp.issubdtype(dtype, jnp.floating)
    limit = LARGEST_WHOLE if is_whole else np.finfo(np.float32).max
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


def _combined(name: str, space: Any) -> dict[str, Any]:
    """Several choices at once, as one discrete action. The last choice varies fastest."""
    counts, starts = _choices(name, space)
    if (total := math.prod(counts)) > MAX_COMBINATIONS:
        raise InputError(
            f"{name} has {total:,} combinations of actions, and at most {MAX_COMBINATIONS:,} are "
            "allowed; wrap it to offer fewer, or to take a Box"
        )
    return {
        "num_actions": total,
        "action_shape": _shape(space),
        "action_dtype": narrowed(space.dtype),
        "action_counts": counts,
        "action_starts": starts,
    }


def _inward(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Float32 bounds that lie within float64 ones, where there are any."""
    near_low, near_high, up = low.astype(np.float32), high.astype(np.float32), np.float32(np.inf)
    inner_low = np.where(near_low < low, np.nextafter(near_low, up), near_low)
    inner_high = np.where(near_high > high, np.nextafter(near_high, -up), near_high)
    fits = inner_low <= inner_high
    return np.where(fits, inner_low, near_low), np.where(fits, inner_high, near_low)


def _choices(name: str, space: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """How many values each number of a discrete space has, and its lowest."""
    given = (
        space.n if _is_discrete(space) else getattr(space, "nvec", 2),
        getattr(space, "start", 0),
    )
    counts, starts = (tuple(np.broadcast_to(x, _shape(space)).ravel().tolist()) for x in given)
    if any(abs(start) + count >= 2**31 for start, count in zip(starts, counts, strict=True)):
        raise InputError(f"{name} has a Discrete space beyond 32 bits; wrap it to count from 0")
    return counts, starts


def _shape(space: Any) -> tuple[int, ...]:
    return tuple(map(int, getattr(space, "shape", None) or ()))


def _is_a(space: Any, *kinds: str) -> bool:
    """By name, since the libraries are optional and each has classes of its own."""
    return any(each.__name__ in kinds for each in type(space).__mro__)


def _is_discrete(space: Any) -> bool:
    return hasattr(space, "n") and not getattr(space, "shape", ())
