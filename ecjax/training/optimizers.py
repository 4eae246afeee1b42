"""The optimiser that a run's settings describe."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from ecjax.training.hparams import HParams

SETTINGS = ("optimizer", "rate_schedule", "adam_eps", "max_grad_norm", "decay_steps", "decay_final")
# From the share of `decay_steps` that has passed to the share of the fall that is still to come.
SCHEDULES: dict[str, Callable[[Array], Array]] = {
    "linear": lambda passed: 1 - passed,
    "cosine": lambda passed: (1 + jnp.cos(jnp.pi * passed)) / 2,
}


def make(
    factory: Callable[..., optax.GradientTransformation] | None, hparams: HParams, rate: ArrayLike
) -> optax.GradientTransformation:
    """Adam, unless there is a `factory`."""
    optimizer = factory(rate) if factory else optax.adam(rate, eps=hparams["adam_eps"])
    if "max_grad_norm" not in hparams:
        return optimizer
    limit = hparams["max_grad_norm"]

    def clip(grad: Array, _: Any) -> Array:
        return grad * (limit / jnp.maximum(jnp.sqrt(jnp.sum(grad**2)), limit))

    return optax.chain(optax.stateless_with_tree_map(clip), optimizer)


def share_of_rate(schedule: str, hparams: HParams, step: Array) -> Array:
    """It follows environment steps, so that it means the same for every agent and network."""
    left = SCHEDULES[schedule](jnp.clip(step / hparams["decay_steps"], 0, 1))
    return hparams["decay_final"] + (1 - hparams["decay_final"]) * left
