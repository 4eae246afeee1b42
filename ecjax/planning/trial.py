"""Tracing the user's agent, optimiser, networks and noise functions before anything is written."""

import collections
import dataclasses
import functools
from typing import Any

import flax.errors
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from ecjax.errors import InputError, trying
from ecjax.planning import defaults
from ecjax.planning.plan import Variant
from ecjax.trainer import Trainer
from ecjax.training import optimizers
from ecjax.training.hparams import Signature
from ecjax.training.program import Call, Program
from ecjax.training.static_config import StaticConfig
from ecjax.training.user_code import NOISE_RULES, Loaded, NoiseFunction

# The shared settings that have no effect unless the agent asks for them.
LEFT_TO_THE_AGENT = {"gamma", "learning_rate", "hidden", "conv", "layer_norm", "normalize_obs"}
LEFT_TO_THE_AGENT |= {"network", "actor_network", "critic_network", *optimizers.SETTINGS}
ADVICE: dict[type[Exception], str] = {
    flax.errors.InvalidRngError: "draws random numbers even when it acts",
    flax.errors.ModifyScopeVariableError: "changes its own variables even when it acts",
}


class UnusedSettingsError(InputError):
    names: list[str]


class Trial:
    """Of one sweep."""

    def __init__(self) -> None:
        self._used: dict[tuple[StaticConfig, Signature], set[str]] = {}
        self._changed_by_agent: dict[str, set[str]] = collections.defaultdict(set)
        self._used_by_agent: dict[str, set[str]] = collections.defaultdict(set)
        self._check_rate = functools.cache(_check_follows_rate)

    def add(self, variant: Variant, static: StaticConfig, signature: Signature) -> None:
        """Refuse code that fails or gives wrong shapes."""
        if (static, signature) not in self._used:
            self._used[static, signature] = _trace(static, signature)
        agent, optimizer = static.user.agent, static.user.optimizer
        changed = _changed_settings(variant) if agent or optimizer else set()
        is_scheduled = "rate_schedule" in changed
        if optimizer and (is_scheduled or any(n.endswith("learning_rate") for n in changed)):
            self._check_rate(optimizer, is_scheduled)
        if agent:
            self._changed_by_agent[agent.name] |= changed
            self._used_by_agent[agent.name] |= self._used[static, signature]

    def finish(self) -> None:
        """Refuse a setting that has no effect in any run of an agent."""
        for agent, changed in self._changed_by_agent.items():
            if unused := sorted(changed - self._used_by_agent[agent]):
                error = UnusedSettingsError(
                    f"{agent} never uses {' or '.join(unused)}, so that would change nothing; "
                    "leave it out"
                )
                error.names = unused
                raise error


def _changed_settings(variant: Variant) -> set[str]:
    """Those that are left to the agent, and not at their defaults."""
    agent, settings = variant.agent, variant.settings
    names = {*agent.settings, *LEFT_TO_THE_AGENT} & {*settings}
    others = {name: value for name, value in settings.items() if name not in names}
    usual = defaults.fill(others, agent, variant.env.spec, is_brax=False)
    return {n for n in names if settings[n] != usual.get(n, agent.all_settings[n].default)}


def _trace(static: StaticConfig, signature: Signature) -> set[str]:
    """Gives the settings that the agent uses, if any code but a noise function is the user's."""
    given = {role: each for role, each in static.user._asdict().items() if each is not None}
    for role in NOISE_RULES.keys() & given.keys():
        _check_noise(role, given.pop(role), static)
    if not given:
        return set()
    names = " or ".join(dict.fromkeys(each.name for each in given.values()))
    # With testing off, `ecjax eval` may still test it.
    watched = dataclasses.replace(static.testing(1), asked_for=set())
    with trying(names):
        try:
            program, device = Program(watched, None, signature, 1), jax.local_devices()[0]
            calls = [program.init_call(device), *program.stage_calls(device, None, False)]
            computed_with = set().union(*map(_hparams_used, [*calls, program.test_call(device)]))
        except tuple(ADVICE) as error:
            raise InputError(
                f"{names} {ADVICE[type(error)]}; give its __call__ an argument `train`, which "
                "switches dropout and batch statistics"
            ) from None
        except jax.errors.ConcretizationTypeError as error:
            error.args = ("a traced value, such as a float setting, was used as a Python one",)
            raise
    return watched.asked_for - ({name for name, _, _ in signature} - computed_with)


def _hparams_used(call: Call) -> set[str]:
    jaxpr = call.function.trace(call.device, *call.inputs).jaxpr.jaxpr
    paths = (path for path, _ in jax.tree.leaves_with_path(call.inputs))
    # Of a call's inputs, only the hyperparameters are a plain dict.
    names = {v: p[1].key for v, p in zip(jaxpr.invars, paths, strict=True) if _is_in_dict(p)}
    return {name for variable, name in names.items() if _is_used(variable, jaxpr)}


def _is_in_dict(path: jax.tree_util.KeyPath) -> bool:
    return len(path) == 2 and isinstance(path[1], jax.tree_util.DictKey)


def _is_used(variable: Any, jaxpr: Any) -> bool:
    operands = (operand for step in jaxpr.eqns for operand in step.invars)
    return any(variable is each for each in (*operands, *jaxpr.outvars))


def _check_follows_rate(optimizer: Loaded, is_scheduled: bool) -> None:
    traced = jax.make_jaxpr(lambda rate: _one_step(optimizer.found(rate)))(0.1).jaxpr
    if not _is_used(traced.invars[0], traced):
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
            shape = jax.eval_shape(
                lambda obs: jnp.asarray(function.found(spec.task_obs(obs))), obs
            ).shape
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
            raise InputError(
                f"JAX cannot trace {function.name}; write it with jax.numpy, and jnp.where for `if`"
            ) from None
    wanted = (batch,) if role == "alpha" else (batch, outputs)
    if shape != wanted and (role, shape) != ("sigma", (batch,)):
        raise InputError(
            f"{function.name} gives shape {shape} for a batch of {batch}; make it give {wanted}"
        )
