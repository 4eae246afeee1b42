"""Running mean and deviation of observations."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

VARIANCE_FLOOR = 0.01
CLIP = 5.0


class Moments(NamedTuple):
    seen: Array
    mean: Array
    variance: Array


def init(shape: tuple[int, ...]) -> Moments:
    return Moments(jnp.float32(0), jnp.zeros(shape, jnp.float32), jnp.ones(shape, jnp.float32))


def update(moments: Moments, batch: Array, keep: Array | None = None) -> Moments:
    """Merge a batch `[B, ...]` into the moments, leaving out rows where `keep` is false."""
    keep = jnp.ones(len(batch), bool) if keep is None else keep
    mask = keep.reshape(-1, *[1] * (batch.ndim - 1))
    count = jnp.sum(keep, dtype=jnp.float32)

    def average(x: Array) -> Array:
        return jnp.sum(jnp.where(mask, x, 0), axis=0) / jnp.maximum(count, 1)

    mean = average(batch.astype(jnp.float32))
    spread = average((batch - mean[None]) ** 2)
    share = count / jnp.maximum(moments.seen + count, 1)
    shift = mean - moments.mean
    variance = (1 - share) * (moments.variance + share * shift**2) + share * spread
    return Moments(moments.seen + count, moments.mean + share * shift, variance)


def normalize(moments: Moments, batch: Array) -> Array:
    """Centre, scale and clip a batch `[B, ...]`."""
    deviation = jnp.sqrt(jnp.maximum(moments.variance, VARIANCE_FLOOR))
    return jnp.clip((batch - moments.mean[None]) / deviation[None], -CLIP, CLIP)
