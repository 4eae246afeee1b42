"""From the names in a run's settings to the code that they stand for."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import jax
import optax

from ecjax import agents, network_adapters, plugins
from ecjax.agents import Definition
from ecjax.config.parse import ALREADY_MADE, TAKES_FUNCTIONS
from ecjax.config.settings import Static, section_of
from ecjax.envs import Spec
from ecjax.errors import InputError, suggest, trying
from ecjax.network_adapters import PureNetwork
from ecjax.planning import checks
from ecjax.training.static_config import StaticConfig
from ecjax.training.user_code import Loaded, NoiseFunction, UserCode

STEP_NAMES = ("count", "step", "steps", "global_step", "timestep")


def definition(name: str, objects: Mapping[str, Any]) -> Definition:
    if name in agents.BUILT_IN:
        return agents.BUILT_IN[name]
    if not plugins.is_reference(name):
        fix = f"it must be one of {', '.join(agents.BUILT_IN)}, or package.module:name"
        raise InputError(f"agent = {name!r} is not allowed; {suggest(name, agents.BUILT_IN, fix)}")
    found = plugins.find(name, objects)
    if not isinstance(found, Definition):
        raise InputError(f"{name} does not describe an agent; give an ecjax.agents.Definition")
    checks.check_definition(name, found)
    return found


class Loader:
    """Makes the static configurations of one sweep, loading each piece of the user's code once."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        self._load = functools.cache(functools.partial(_load, objects))

    def static(self, agent: Definition, settings: dict[str, Any], spec: Spec) -> StaticConfig:
        user = UserCode(*(self._load(role, settings.get(role), spec) for role in UserCode._fields))
        own = tuple(
            (name, settings.get(name, setting.default))
            for name, setting in agent.settings.items()
            if not setting.is_traced
        )
        return StaticConfig(agent, section_of(Static, settings), own, spec, user)


def _load(objects: Mapping[str, Any], role: str, name: Any, spec: Spec) -> Any:
    """What a setting's value names, if it names code."""
    if role == "optimizer" and name not in (None, "adam"):
        return Loaded(name, _optimizer(name, objects))
    if name is None or not (plugins.is_reference(name) or role.endswith("network")):
        return None
    found = plugins.find(name, objects)
    if role.endswith("network"):
        with trying(name):
            return Loaded(name, _network(name, found, spec))
    if role not in TAKES_FUNCTIONS:
        return Loaded(name, found)
    if not callable(found):
        raise InputError(f"{name} is not a function; give one of a batch of observations")
    if _is_schedule(found):
        raise InputError(
            f"{name} is a schedule over steps, but {role} may depend only on the state; "
            "give a number, or a function of a batch of observations"
        )
    return NoiseFunction(name, found, spec.action_size if role == "sigma" else None, spec)


def _optimizer(name: str, objects: Mapping[str, Any]) -> Any:
    if plugins.is_reference(name):
        if hasattr(found := plugins.find(name, objects), "update"):
            raise InputError(ALREADY_MADE)
        return found
    members = {**vars(optax.contrib), **vars(optax)}.items()
    known = {n: f for n, f in members if inspect.isfunction(f) and "scale_by" not in n}
    known = {
        n: f for n, f in known.items() if "".join(_parameters(f)[:1]).endswith("learning_rate")
    }
    if name not in known:
        fix = suggest(name, known, "give one such as adamw, or package.module:function")
        raise InputError(f"optax has no optimiser {name!r}; {fix}")
    return known[name]


def _network(name: str, found: Any, spec: Spec) -> PureNetwork:
    if hasattr(found, "apply") and not isinstance(found, type):
        return network_adapters.adapt(found)
    if not callable(found) or not jax.tree_util.all_leaves([found]):
        raise InputError(
            f"{name} is not a linen module or a factory; for NNX or Equinox give the class, so "
            "that each seed gets weights of its own"
        )
    outputs, shape = spec.num_actions or spec.action_size, spec.encoded_shape
    sized = functools.partial(found, shape[0] if len(shape) == 1 else shape, outputs)
    if "rngs" in _parameters(found):
        return network_adapters.from_nnx(sized)
    if "key" in _parameters(found):
        return network_adapters.from_equinox(sized)
    if not hasattr(module := found(outputs), "apply"):
        raise InputError(
            f"{name} gives no linen module; for NNX it must take `rngs`, and for Equinox `key`"
        )
    return network_adapters.adapt(module)


def _is_schedule(function: Any) -> bool:
    """Applied to observations, a schedule may give just the shape that is wanted."""
    is_optax = str(getattr(function, "__module__", "")).startswith("optax.")
    return is_optax or next(iter(_parameters(function)), None) in STEP_NAMES


def _parameters(function: Any) -> list[str]:
    # The metaclasses of NNX and Equinox hide a class's own signature.
    inner: Any = function.func if isinstance(function, functools.partial) else function
    is_class = inspect.isclass(inner) is True
    try:
        return list(inspect.signature(inner.__init__ if is_class else function).parameters)
    except ValueError:
        return []
