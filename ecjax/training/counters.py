"""What one run counts as it trains."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ecjax.agents.base import Metrics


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


class Counts(NamedTuple):
    open_returns: Array
    """The return so far in each environment."""
    recent_returns: Array
    """A ring of the last K whole episodes."""
    position: Array
    filled: Array
    totals: Totals


def init(num_envs: int, window: int, metrics: tuple[str, ...], watch_noise: bool = False) -> Counts:
    real, whole = jnp.float32(0), jnp.uint32(0)
    never = jnp.bool_(False)
    totals = Totals(
        dict.fromkeys(metrics, real),
        whole,
        whole,
        whole,
        whole,
        never,
        never if watch_noise else None,
    )
    returns = jnp.zeros(num_envs, jnp.float32), jnp.zeros(window, jnp.float32)
    return Counts(*returns, jnp.int32(0), jnp.int32(0), totals)


def add_steps(
    counts: Counts, score: Array, ended: Array, valid: Array | None, bad_noise: Array | None = None
) -> Counts:
    """Count a rollout, `[T, E]`."""
    totals = counts.totals._replace(
        episodes=counts.totals.episodes + jnp.sum(ended, dtype=jnp.uint32),
        broken=counts.totals.broken | ~jnp.isfinite(jnp.sum(score)),
    )
    if valid is not None:
        invalid = totals.invalid_steps + jnp.sum(~valid, dtype=jnp.uint32)
        totals = totals._replace(invalid_steps=invalid)
    if bad_noise is not None and totals.bad_noise is not None:
        totals = totals._replace(bad_noise=jnp.any(bad_noise) | totals.bad_noise)

    def accumulate(so_far: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        total = so_far + step[0]
        return jnp.where(step[1], 0, total), total

    open_returns, returns = jax.lax.scan(accumulate, counts.open_returns, (score, ended))
    window = len(counts.recent_returns)
    rank = jnp.cumsum(ended.ravel(), dtype=jnp.int32)
    kept = ended.ravel() & (rank > rank[-1] - window)
    slots = jnp.where(kept, (counts.position + rank - 1) % window, window)
    return Counts(
        open_returns,
        counts.recent_returns.at[slots].set(returns.ravel(), mode="drop"),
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
