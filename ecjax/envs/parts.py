"""Observations with several parts, as the one array that the loop and replay hold.

The parts lie end to end as float32 numbers. If one is a picture of bytes, the array is of bytes
instead, and each wider number takes four of them.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

Path = tuple[str | int, ...]


class Part(NamedTuple):
    """One array of an observation. Being a tuple, it can be saved as JSON."""

    path: Path
    """The keys of the Dicts and the places in the Tuples that lead to it."""
    shape: tuple[int, ...]
    dtype: str
    """As the task gives it, in at most 32 bits."""
    channels: str | None = None
    """If it is a picture: "first" or "last"."""
    counts: tuple[int, ...] = ()
    """If it is discrete: how many values each of its numbers has."""
    starts: tuple[int, ...] = ()
    divisor: int = 1
    """Networks see its numbers divided by this, unless they are normalised."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_bytes(self) -> bool:
        return np.dtype(self.dtype).itemsize == 1

    @property
    def picture_shape(self) -> tuple[int, ...]:
        """With the channels last."""
        return (*self.shape[1:], self.shape[0]) if self.channels == "first" else self.shape


def label(path: Path) -> str:
    return "obs" + "".join(f"[{key!r}]" for key in path)


def held_as(parts: Sequence[Part]) -> tuple[tuple[int], str]:
    """The shape and type of a packed observation."""
    in_bytes = any(part.channels and part.is_bytes for part in parts)
    return (sum(_width(part, in_bytes) for part in parts),), "uint8" if in_bytes else "float32"


def pack(parts: Sequence[Part], dtype: str, obs: Any) -> Any:
    """The task's observations, with any leading axes, as one array of NumPy's or of JAX's."""
    found = [_find(obs, part.path) for part in parts]
    xp: Any = jnp if any(isinstance(x, Array) for x in found) else np
    arrays = [xp.asarray(x) for x in found]
    batch = arrays[0].shape[: max(arrays[0].ndim - len(parts[0].shape), 0)]
    pieces = []
    for part, x in zip(parts, arrays, strict=True):
        if x.shape != (wanted := (*batch, *part.shape)):
            raise ValueError(f"{label(part.path)} must have shape {wanted}, got {x.shape}")
        x = x.reshape(*batch, part.size)
        if part.counts:
            x = x.astype("int32") - _starts(part, x)
        if dtype != "uint8":
            pieces.append(x.astype(dtype))
        else:
            pieces.append(x.astype(part.dtype).astype(dtype) if part.is_bytes else _to_bytes(xp, x))
    return xp.concatenate(pieces, axis=-1)


def unpack(parts: Sequence[Part], packed: Any) -> Any:
    """And back, as dicts and tuples."""

    def restored(part: Part, x: Any) -> Any:
        x = x.astype(part.dtype)
        return (x + _starts(part, x) if part.counts else x).reshape((*x.shape[:-1], *part.shape))

    return nest(parts, [restored(part, x) for part, x in _pieces(parts, packed)])


def nest(parts: Sequence[Part], values: Sequence[Any]) -> Any:
    """One value for each part, arranged as the task arranges its observations."""

    def gathered(items: list[tuple[Path, Any]]) -> Any:
        if not items[0][0]:
            return items[0][1]
        keys = dict.fromkeys(path[0] for path, _ in items)
        inner = {key: gathered([(p[1:], x) for p, x in items if p[0] == key]) for key in keys}
        return tuple(inner.values()) if isinstance(items[0][0][0], int) else inner

    return gathered([(part.path, value) for part, value in zip(parts, values, strict=True)])


def numbers(parts: Sequence[Part], packed: Array) -> Array:
    """Packed observations with one float for each number, as if there were no bytes."""
    if packed.dtype != jnp.uint8:
        return packed
    return jnp.concatenate([x.astype(jnp.float32) for _, x in _pieces(parts, packed)], axis=-1)


def encode(parts: Sequence[Part], packed: Array, normalized: Array | None) -> Any:
    """What networks see of a batch: each picture, then all the rest as one vector.

    That is a tuple if it is more than one array. `normalized` stands in for `numbers`, but not for
    the discrete parts, which become one-hot.
    """
    scaled = _pieces(parts, packed if normalized is None else normalized)
    pictures, rest = [], []
    for (part, raw), (_, x) in zip(_pieces(parts, packed), scaled, strict=True):
        if part.counts:
            owners = np.repeat(np.arange(part.size), part.counts)
            levels = np.concatenate([np.arange(count, dtype=np.float32) for count in part.counts])
            x = raw[:, owners] == levels[None]
        x = x.astype(jnp.float32)
        x = x / part.divisor if part.divisor != 1 and normalized is None else x
        if not part.channels:
            rest.append(x)
            continue
        x = x.reshape(x.shape[0], *part.shape)
        pictures.append(jnp.moveaxis(x, 1, -1) if part.channels == "first" else x)
    return _one_or_all([*pictures, jnp.concatenate(rest, axis=1)] if rest else pictures)


def encoded_shape(parts: Sequence[Part]) -> Any:
    """Of one observation, arranged as `encode` arranges a batch."""
    pictures = [part.picture_shape for part in parts if part.channels]
    rest = [sum(part.counts) or part.size for part in parts if not part.channels]
    return _one_or_all([*pictures, (sum(rest),)] if rest else pictures)


def problem(parts: Sequence[Part], obs: Any) -> str | None:
    """How a batch of the task's observations differs from what was declared, if it does."""
    for part in parts:
        try:
            x, name = np.asarray(_find(obs, part.path)), label(part.path)
        except ValueError:
            return f"no {label(part.path)}"
        if x.shape[1:] != part.shape or not x.ndim:
            return f"{name} of shape {x.shape[1:]} but declares {part.shape}"
        with np.errstate(invalid="ignore"):
            if not jnp.issubdtype(part.dtype, jnp.floating) and np.any(x.astype(part.dtype) != x):
                return f"{name} with values that {part.dtype} cannot hold"
        if part.counts and np.any(
            (x.reshape(-1, part.size).astype(int) - part.starts) // part.counts
        ):
            return f"{name} with values outside the declared ones"
    declared = {part.path for part in parts}
    for path in (path for path in _paths(obs, declared) if path not in declared):
        return f"{label(path)}, which it does not declare"
    return None


def _paths(obs: Any, declared: set[Path], path: Path = ()) -> Iterator[Path]:
    if path in declared or not isinstance(obs, Mapping | tuple | list):
        yield path
        return
    for key, inner in obs.items() if isinstance(obs, Mapping) else enumerate(obs):
        yield from _paths(inner, declared, (*path, key))


def _find(obs: Any, path: Path) -> Any:
    for key in path:
        is_place = isinstance(key, int) and isinstance(obs, tuple | list) and key < len(obs)
        if is_place or (isinstance(obs, Mapping) and key in obs):
            obs = obs[key]
        elif isinstance(key, str) and key in getattr(obs, "__dataclass_fields__", ()):
            obs = getattr(obs, key)
        else:
            raise ValueError(f"the observations have no {label(path)}")
    return obs


def _pieces(parts: Sequence[Part], packed: Any) -> Iterator[tuple[Part, Any]]:
    """Each part's numbers, flat. Discrete ones count from zero."""
    in_bytes, end = packed.dtype == np.uint8, 0
    for part in parts:
        start, end = end, end + _width(part, in_bytes)
        x = packed[..., start:end]
        if in_bytes and part.is_bytes:
            x = x.astype(part.dtype)
        elif in_bytes:
            x = _from_bytes(x)
        yield part, x
    if end != packed.shape[-1]:
        raise ValueError(f"packed observations have {end} entries, not {packed.shape[-1]}")


def _to_bytes(xp: Any, x: Any) -> Any:
    """By shifts, since an export for any batch size cannot view an array in another width."""
    words = x.astype("float32").view("uint32")
    return xp.concatenate([(words >> 8 * i).astype("uint8") for i in range(4)], axis=-1)


def _from_bytes(x: Any) -> Any:
    size = x.shape[-1] // 4
    a, b, c, d = (x[..., i * size : (i + 1) * size].astype("uint32") << 8 * i for i in range(4))
    return (a | b | c | d).view("float32")


def _width(part: Part, in_bytes: bool) -> int:
    return part.size * (4 if in_bytes and not part.is_bytes else 1)


def _starts(part: Part, like: Any) -> np.ndarray:
    return np.array(part.starts, np.int32).reshape(*[1] * (like.ndim - 1), -1)


def _one_or_all(items: list[Any]) -> Any:
    return items[0] if len(items) == 1 else tuple(items)
