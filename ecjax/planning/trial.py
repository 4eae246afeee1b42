"""Tracing the user's agent, optimiser, networks and noise functions before anything is written."""

import dataclasses
from collections.abc import Collection
from typing import Any

import flax.errors
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from ecjax.errors import InputError, trying
from ecjax.trainer import Trainer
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
    # With testing off, `ecjax eval` may still test it.
    watched = dataclasses.replace(static.testing(1), asked_for=set())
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
    if is_scheduled := static.settings.rate_schedule != "constant":
        expected.add("rate_schedule")
    if "optimizer" in given and (is_scheduled or any(n.endswith("learning_rate") for n in swept)):
        _check_follows_rate(given["optimizer"], is_scheduled)
    if "agent" in given:
        expected |= {*static.definition.settings, *LEFT_TO_THE_AGENT} & {*swept}
    for name in sorted(expected - watched.asked_for):
        agent = given["agent"].name
        raise InputError(f"{agent} never asks for {name}, so it would change nothing; leave it out")


def _check_follows_rate(optimizer: Loaded, is_scheduled: bool) -> None:
    traced = jax.make_jaxpr(lambda rate: _one_step(optimizer.found(rate)))(0.1).jaxpr
    if not any(traced.invars[0] is used for step in traced.eqns for used in step.invars):
        raise InputError(f"{optimizer.name} ignores the rate that it is given; pass that on")
    if not is_scheduled:
        return
    states = [jax.tree.leaves(optimizer.found(rate).init(jnp.ones((2, 2)))) for rate in (0.1, 0.2)]
    if not all(jnp.all(first == second) for first, second in zip(*states, strict=True)):
        raise InputError(
            f"{optimizer.name} keeps its first learning rate in its state, so it would not follow "
            "rate_schedule; leave that out"
        )


def _one_step(optimizer: optax.GradientTransformation) -> Any:
    trainer, key, x = Trainer(nn.Dense(2), optimizer), jax.random.key(0), jnp.ones((2, 2))
    return trainer.step(*trainer.init(key, x), key, lambda network: (network(x).sum(), None))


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
