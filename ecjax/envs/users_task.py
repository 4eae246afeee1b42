"""A user's task, given as a class, a factory or an instance, in whichever library."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

from ecjax.envs import keys
from ecjax.envs.base import Env, JaxEnv
from ecjax.envs.jax_task import JaxTask, TaskEnv
from ecjax.errors import InputError


def keywords(source: Any) -> list[str]:
    """Those that a class or a factory names."""
    named = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
    return [each.name for each in _parameters(source) if each.kind in named]


def constructor_params(source: Any, params: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `env_params` that a task is built with."""
    if _is_gymnasium(source) or any(p.kind == p.VAR_KEYWORD for p in _parameters(source)):
        return dict(params)
    taken = keywords(source)
    if (
        isinstance(source, type)
        and dataclasses.is_dataclass(source)
        and issubclass(source, JaxTask)
    ):
        # The others are set afterwards, which lets them be vmapped.
        taken = [each.name for each in _parameters(source) if each.default is each.empty]
    return {key: value for key, value in params.items() if key.partition(".")[0] in taken}


def adapt(name: str, source: Any, params: dict[str, Any], **options: Any) -> Env:
    from ecjax.envs.brax_env import BraxEnv
    from ecjax.envs.gymnax_env import GymnaxEnv

    is_built = _is_gymnasium(source) or not callable(source)
    plain = {key: value for key, value in params.items() if "." not in key}
    made = source if is_built else source(**plain)
    if _is_gymnasium(made):
        from ecjax.envs import gymnasium_env

        if made is not source:
            made.close()
        return gymnasium_env.from_object(name, source, params=params, **options)
    keys.refuse_unknown_params(name, params.keys() - plain.keys(), keywords(source))
    if isinstance(made, JaxEnv) and type(made).__module__.startswith("ecjax."):
        return made
    env, own = made if isinstance(made, tuple) else (made, None)
    if isinstance(env, JaxTask):
        task: Env = TaskEnv(name, env, **options)
    elif hasattr(env, "default_params"):
        own = env.default_params if own is None else own
        task = GymnaxEnv(name, env, own, **options)
    elif hasattr(env, "action_size"):
        task = BraxEnv(name, env, **options)
    else:
        raise InputError(
            f"{name} is no Gymnasium, gymnax, Brax or Playground environment; give one of those, "
            "or an ecjax.envs.JaxTask"
        )
    task.users_code = [source if callable(source) else None, env, own]
    return task


def _is_gymnasium(source: Any) -> bool:
    """Told by its classes, since Gymnasium need not be installed."""
    kind = source if isinstance(source, type) else type(source)
    return any(each.__module__.startswith(("gymnasium.", "gym.")) for each in kind.__mro__)


def _parameters(source: Any) -> list[inspect.Parameter]:
    return list(inspect.signature(source).parameters.values()) if callable(source) else []
