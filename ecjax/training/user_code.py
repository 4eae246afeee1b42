"""The code that a user brings to a run, as the loop calls it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ecjax.envs import Spec
from ecjax.errors import InputError
from ecjax.network_adapters import PureNetwork

NOISE_RULES = {
    "alpha": "numbers from 0 to 1",
    "sigma": "finite numbers, 0 or more",
    "base_policy": "probabilities that sum to 1",
}


@dataclass(frozen=True, eq=False)
class Loaded:
    """Compared by identity, so that no later sweep takes a program for code that has changed."""

    name: str
    found: Any


@dataclass(frozen=True, eq=False)
class NoiseFunction(Loaded):
    columns: int | None
    """For σ: one value per state is spread over this many dimensions."""
    spec: Spec

    def __call__(self, obs: Array) -> Array:
        value = jnp.asarray(self.found(self.spec.task_obs(obs)), jnp.float32)
        is_short = self.columns and value.ndim == 1
        return jnp.repeat(value[:, None], self.columns or 1, axis=1) if is_short else value


class UserCode(NamedTuple):
    """Fields are named after the settings that give them."""

    agent: Loaded | None
    optimizer: Loaded | None
    network: Loaded | None
    actor_network: Loaded | None
    critic_network: Loaded | None
    alpha: NoiseFunction | None
    sigma: NoiseFunction | None
    base_policy: NoiseFunction | None

    @property
    def has_noise(self) -> bool:
        return any((self.alpha, self.sigma, self.base_policy))

    @property
    def noise_complaint(self) -> str:
        given = {role: piece for role in NOISE_RULES if (piece := getattr(self, role))}
        rules = " and ".join(f"{p.name} give {NOISE_RULES[role]}" for role, p in given.items())
        return (
            f"the noise took a value that is not allowed in training; make {rules} in every state"
        )

    def bad_noise(self, obs: Array) -> Array | None:
        """The observations `[B]` at which a noise function breaks its rule."""
        if not self.has_noise:
            return None
        good = jnp.ones(len(obs), bool)
        if self.alpha:
            good &= (self.alpha(obs) >= 0) & (self.alpha(obs) <= 1)
        if self.sigma:
            good &= jnp.all((self.sigma(obs) >= 0) & jnp.isfinite(self.sigma(obs)), axis=1)
        if self.base_policy:
            shares = self.base_policy(obs)
            good &= jnp.all(shares >= 0, axis=1) & (jnp.abs(jnp.sum(shares, axis=1) - 1) < 1e-4)
        return ~good


def check_outputs(name: str, network: PureNetwork, default: PureNetwork, *inputs: Array) -> None:
    """Refuse a network whose outputs are not shaped as those of the one that it replaces."""

    def shape(network: PureNetwork, *inputs: Array) -> tuple[int, ...]:
        def outputs(*inputs: Array) -> Array:
            return network.apply(network.init(jax.random.key(0), *inputs), *inputs)

        return jax.eval_shape(outputs, *inputs).shape

    # A batch as long as an output would hide a mix-up of the two axes.
    batch = 3 if shape(default, *inputs)[-1] == 2 else 2
    batched: Any = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((batch, *x.shape[1:]), x.dtype), inputs
    )
    if (given := shape(network, *batched)) != (wanted := shape(default, *batched)):
        raise InputError(
            f"{name} gives shape {given} for a batch of {batch}; make it give {wanted}"
        )
