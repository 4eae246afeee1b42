"""The optimiser that a run's settings describe."""

from typing import Any

import jax.numpy as jnp
import optax
from jax import Array

from ecjax.training.hparams import HParams


def make(hparams: HParams, learning_rate: Array) -> optax.GradientTransformation:
    adam = optax.adam(learning_rate, eps=hparams["adam_eps"])
    if "max_grad_norm" not in hparams:
        return adam
    limit = hparams["max_grad_norm"]

    def clip(grad: Array, _: Any) -> Array:
        return grad * (limit / jnp.maximum(jnp.sqrt(jnp.sum(grad**2)), limit))

    return optax.chain(optax.stateless_with_tree_map(clip), adam)
