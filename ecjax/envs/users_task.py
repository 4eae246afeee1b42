"""A user's task, given as a class, a factory or an instance, in whichever library."""

import inspect
from collections.abc import Mapping
from typing import Any

from ecjax.envs.base import Env, JaxEnv
from ecjax.envs.jax_task import JaxTask, TaskEnv
from ecjax.errors import InputError


def constructor_params(source: Any, params: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Those of `env_params` that a task is built with, and the keywords that its maker names."""
    declared = list(inspect.signature(source).parameters.values()) if callable(source) else []
    named = [p.name for p in declared if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    if _is_gymnasium(source) or any(p.kind == p.VAR_KEYWORD for p in declared):
        return dict(params), named
    taken = named
    if isinstance(source, type) and issubclass(source, JaxTask):
        # Its fields are set afterwards if they have defaults, which lets them be vmapped.
        fields = getattr(source, "__dataclass_fields__", ())
        taken = [p.name for p in declared if p.name not in fields or p.default is p.empty]
    return {key: value for key, value in params.items() if key.partition(".")[0] in taken}, named


def adapt(name: str, source: Any, params: dict[str, Any], **options: Any) -> Env:
    from ecjax.envs.brax_env import BraxEnv
    from ecjax.envs.gymnax_env import GymnaxEnv

    # Only Gymnasium tasks take dotted keys. Other factories are told apart by what they make.
    is_gymnasium = _is_gymnasium(source) or any("." in key for key in params)
    made = source(**params) if callable(source) and not is_gymnasium else source
    if is_gymnasium or _is_gymnasium(made):
        from ecjax.envs import gymnasium_env

        if made is not source:
            made.close()
        return gymnasium_env.from_object(name, source, params=params, **options)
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
