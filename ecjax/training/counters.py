"""What one run counts as it trains."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ecjax.agents.base import Metrics
from ecjax.envs import TimeStep

TERMINATIONS = "its terminations"


class Totals(NamedTuple):
    """Sums since the last row of metrics. The host adds them up, so they cannot overflow."""

    metrics: dict[str, Array]
    updates: Array
    episodes: Array
    invalid_steps: Array
    healthy_cycles: Array
    """Cycles before the first loss or reward that was not finite."""
    broken: Array
    bad_noise: Array | None
    """Whether a user's noise function gave a value that is not allowed."""
    sums: Array
    lost: Array
    """What rounding has lost of the sums. Alone, a float32 would stop counting at 16.8 million."""


class Counts(NamedTuple):
    """The last axis of the sums is that of `summed`."""

    open_sums: Array
    """Of the episode under way in each environment."""
    recent_sums: Array
    """A ring of the last K whole episodes."""
    position: Array
    filled: Array
    totals: Totals


def summed(track: Sequence[str]) -> tuple[str, ...]:
    """What is added up over an episode."""
    return "return", "length", TERMINATIONS, *track


def per_episode(track: Sequence[str], means: Any) -> dict[str, Any]:
    """By name, those of the means `[runs, summed]` that are reported."""
    named = zip(summed(track), means.T, strict=True)
    return {name: values for name, values in named if name != TERMINATIONS}


def amounts(outcome: TimeStep, track: Sequence[str], numpy: Any = jnp) -> Any:
    """What a step adds to each sum, on a new last axis."""
    tracked = [(outcome.info or {})[key] for key in track]
    # On Atari a lost life terminates without ending the episode.
    terminations = (outcome.terminated & outcome.ended).astype(outcome.score.dtype)
    return numpy.stack([outcome.score, numpy.ones_like(terminations), terminations, *tracked], -1)


def init(
    num_envs: int,
    window: int,
    metrics: tuple[str, ...],
    watch_noise: bool = False,
    track: Sequence[str] = (),
) -> Counts:
    real, whole = jnp.float32(0), jnp.uint32(0)
    never, nothing = jnp.bool_(False), jnp.zeros(len(summed(track)), jnp.float32)
    totals = Totals(
        dict.fromkeys(metrics, real),
        whole,
        whole,
        whole,
        whole,
        never,
        never if watch_noise else None,
        nothing,
        nothing,
    )
    sums = jnp.tile(nothing, (num_envs, 1)), jnp.tile(nothing, (window, 1))
    return Counts(*sums, jnp.int32(0), jnp.int32(0), totals)


def add_steps(
    counts: Counts,
    added: Array,
    ended: Array,
    valid: Array | None,
    bad_noise: Array | None = None,
) -> Counts:
    """Count a rollout, `[T, E]`. `added` are its `amounts`."""
    # Kahan's compensated sum.
    before, more = counts.totals.sums, jnp.sum(added, axis=(0, 1)) + counts.totals.lost
    totals = counts.totals._replace(
        episodes=counts.totals.episodes + jnp.sum(ended, dtype=jnp.uint32),
        broken=counts.totals.broken | ~jnp.isfinite(jnp.sum(added[..., 0])),
        sums=before + more,
        lost=more - ((before + more) - before),
    )
    if valid is not None:
        invalid = totals.invalid_steps + jnp.sum(~valid, dtype=jnp.uint32)
        totals = totals._replace(invalid_steps=invalid)
    if bad_noise is not None and totals.bad_noise is not None:
        totals = totals._replace(bad_noise=jnp.any(bad_noise) | totals.bad_noise)

    def accumulate(so_far: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        total = so_far + step[0]
        return jnp.where(step[1][:, None], 0, total), total

    open_sums, sums = jax.lax.scan(accumulate, counts.open_sums, (added, ended))
    window = len(counts.recent_sums)
    rank = jnp.cumsum(ended.ravel(), dtype=jnp.int32)
    kept = ended.ravel() & (rank > rank[-1] - window)
    slots = jnp.where(kept, (counts.position + rank - 1) % window, window)
    return Counts(
        open_sums,
        counts.recent_sums.at[slots].set(sums.reshape(ended.size, -1), mode="drop"),
        (counts.position + rank[-1]) % window,
        jnp.minimum(counts.filled + rank[-1], window),
        totals,
    )


def add_update(totals: Totals, metrics: Metrics, count: int) -> Totals:
    """`metrics` are means over `count` gradient steps."""
    sums = {
        name: total + count * jnp.asarray(metrics[name], jnp.float32)
        for name, total in totals.metrics.items()
    }
    return totals._replace(metrics=sums, updates=totals.updates + count)


def end_cycle(totals: Totals) -> Totals:
    broken = totals.broken | ~jnp.isfinite(
        sum(totals.metrics.get(name, 0) for name in ("loss", "mean_q"))
    )
    return totals._replace(broken=broken, healthy_cycles=totals.healthy_cycles + ~broken)
