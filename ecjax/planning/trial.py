"""Tracing the user's agent, optimiser, networks and noise functions before anything is written."""

import dataclasses
from collections.abc import Collection
from typing import Any

import flax.errors
import jax
import jax.numpy as jnp

from ecjax.errors import InputError, trying
from ecjax.training import optimizers
from ecjax.training.hparams import Signature
from ecjax.training.program import Program
from ecjax.training.static_config import StaticConfig
from ecjax.training.user_code import NOISE_RULES, Loaded, NoiseFunction

# The shared settings that have no effect unless the agent asks for them.
LEFT_TO_THE_AGENT = ("gamma", "learning_rate", "hidden", "conv", "layer_norm", *optimizers.SETTINGS)
ADVICE: dict[type[Exception], str] = {
    flax.errors.InvalidRngError: "draws random numbers even when it acts",
    flax.errors.ModifyScopeVariableError: "changes its own variables even when it acts",
}


def try_out(static: StaticConfig, signature: Signature, swept: Collection[str]) -> None:
    """Refuse code that fails, gives wrong shapes, or ignores a setting that is given to it."""
    given = {role: each for role, each in static.user._asdict().items() if each is not None}
    for role in NOISE_RULES.keys() & given.keys():
        _check_noise(role, given.pop(role), static)
    if not given:
        return
    names = " or ".join(dict.fromkeys(each.name for each in given.values()))
    watched = dataclasses.replace(static, asked_for=set())
    with trying(names):
        try:
            program, device = Program(watched, None, signature, 1), jax.local_devices()[0]
            for call in [*program.stage_calls(device, None, False), program.test_call(device)]:
                call.function.trace(device, *call.inputs)
        except tuple(ADVICE) as error:
            raise InputError(
                f"{names} {ADVICE[type(error)]}; give its __call__ an argument `train`, which "
                "switches dropout and batch statistics"
            ) from None
        except jax.errors.ConcretizationTypeError as error:
            error.args = ("a traced value, such as a float setting, was used as a Python one",)
            raise
    expected = {*given} - {"agent"}
    if static.settings.rate_schedule != "constant":
        expected.add("rate_schedule")
        if "optimizer" in given:
            _check_follows_rate(given["optimizer"])
    if "agent" in given:
        expected |= {*static.definition.settings, *LEFT_TO_THE_AGENT} & {*swept}
    for name in sorted(expected - watched.asked_for):
        agent = given["agent"].name
        raise InputError(f"{agent} never asks for {name}, so it would change nothing; leave it out")


def _check_follows_rate(optimizer: Loaded) -> None:
    states = [jax.tree.leaves(optimizer.found(rate).init(jnp.ones((2, 2)))) for rate in (0.1, 0.2)]
    if not all(jnp.all(first == second) for first, second in zip(*states, strict=True)):
        raise InputError(
            f"{optimizer.name} keeps its first learning rate in its state, so it would not follow "
            "rate_schedule; leave that out"
        )


def _check_noise(role: str, function: NoiseFunction, static: StaticConfig) -> None:
    spec = static.spec
    outputs = spec.num_actions or spec.action_size
    # A batch as long as an action would hide a mix-up of the two axes.
    batch = 3 if outputs == 2 else 2
    obs: Any = jax.ShapeDtypeStruct((batch, *spec.obs_shape), spec.obs_dtype)
    with trying(function.name):
        try:
            shape = jax.eval_shape(lambda obs: jnp.asarray(function.found(obs)), obs).shape
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
            raise InputError(
                f"JAX cannot trace {function.name}; write it with jax.numpy, and jnp.where for `if`"
            ) from None
    wanted = (batch,) if role == "alpha" else (batch, outputs)
    if shape != wanted and (role, shape) != ("sigma", (batch,)):
        raise InputError(
            f"{function.name} gives shape {shape} for a batch of {batch}; make it give {wanted}"
        )
