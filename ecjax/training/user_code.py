"""The networks and noise functions that a user brings to a run, loaded and checked."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import flax.errors
import jax
import jax.numpy as jnp
from jax import Array

from ecjax import plugins
from ecjax.config.parse import TAKES_FUNCTIONS
from ecjax.envs import Spec
from ecjax.errors import InputError, trying

STEP_NAMES = ("count", "step", "steps", "global_step", "timestep")
NOISE_RULES = {
    "alpha": "numbers from 0 to 1",
    "sigma": "finite numbers, 0 or more",
    "base_policy": "probabilities that sum to 1",
}


@dataclass(frozen=True, eq=False)
class Piece:
    """Compared by identity, since a user's object need not be hashable."""

    name: str
    found: Any


@dataclass(frozen=True, eq=False)
class NoiseFunction(Piece):
    columns: int | None
    """For σ: one value per state is spread over this many dimensions."""
    spec: Spec

    def __call__(self, obs: Array) -> Array:
        value = jnp.asarray(self.found(self.spec.task_obs(obs)), jnp.float32)
        is_short = self.columns and value.ndim == 1
        return jnp.repeat(value[:, None], self.columns or 1, axis=1) if is_short else value


class UserCode(NamedTuple):
    """Fields are named after the settings that give them."""

    network: Piece | None
    actor_network: Piece | None
    critic_network: Piece | None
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

    def check(self, spec: Spec, encode: Callable[[Array], Array]) -> None:
        """Refuse outputs of the wrong shape."""
        outputs = spec.num_actions or len(spec.action_low)
        # A batch as long as an action would hide a mix-up of the two axes.
        batch = 3 if outputs == 2 else 2
        raw = jax.ShapeDtypeStruct((batch, *spec.obs_shape), spec.obs_dtype)
        action = jax.ShapeDtypeStruct((batch, outputs), jnp.float32)
        for role, piece in self._asdict().items():
            if piece is None:
                continue
            inputs = [jax.eval_shape(encode, raw), *[action] * (role == "critic_network")]
            with trying(piece.name):
                is_function = role in TAKES_FUNCTIONS
                shape = (
                    _function_shape(piece, raw) if is_function else _network_shape(piece, *inputs)
                )
            wanted = (batch,) if role in ("alpha", "critic_network") else action.shape
            if shape != wanted and (role, shape) != ("sigma", (batch,)):
                raise InputError(
                    f"{piece.name} gives shape {shape} for a batch of {batch}; "
                    f"make it give {wanted}"
                )


def load(objects: Mapping[str, Any], role: str, value: Any, spec: Spec) -> Any:
    """What a setting's value names, if it names code."""
    if value is None or (role in TAKES_FUNCTIONS and not plugins.is_reference(value)):
        return None
    found, outputs = plugins.find(value, objects), spec.num_actions or len(spec.action_low)
    if role in TAKES_FUNCTIONS:
        if not callable(found):
            raise InputError(f"{value} is not a function; give one of a batch of observations")
        if _is_schedule(found):
            raise InputError(
                f"{value} is a schedule over steps, but {role} may depend only on the state; "
                "give a number, or a function of a batch of observations"
            )
        return NoiseFunction(value, found, outputs if role == "sigma" else None, spec)
    is_built = hasattr(found, "apply") and not isinstance(found, type)
    with trying(value):
        module = found if is_built else found(outputs)
    if not hasattr(module, "apply"):
        raise InputError(f"{value} is not a network; give a flax module or a factory of one")
    return Piece(value, module)


def _is_schedule(function: Any) -> bool:
    """Applied to observations, a schedule may give just the shape that is wanted."""
    try:
        first = next(iter(inspect.signature(function).parameters), None)
    except ValueError:
        first = None
    return first in STEP_NAMES or str(getattr(function, "__module__", "")).startswith("optax.")


def _function_shape(piece: Piece, obs: Any) -> tuple[int, ...]:
    try:
        return jax.eval_shape(lambda obs: jnp.asarray(piece.found(obs)), obs).shape
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
        raise InputError(
            f"JAX cannot trace {piece.name}; write it with jax.numpy, using jnp.where for `if`"
        ) from None


def _network_shape(piece: Piece, *inputs: Any) -> tuple[int, ...]:
    module = piece.found
    try:
        params = jax.eval_shape(lambda *x: module.init(jax.random.key(0), *x), *inputs)
        return jax.eval_shape(module.apply, params, *inputs).shape
    except flax.errors.InvalidRngError:
        raise InputError(
            f"{piece.name} draws random numbers, as dropout does; make it deterministic"
        ) from None
    except flax.errors.ModifyScopeVariableError:
        raise InputError(
            f"{piece.name} changes its own variables, as batch norm does; use layer norm, or "
            "freeze them with use_running_average=True"
        ) from None
