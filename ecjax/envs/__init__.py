"""Environments by id. Each library has one adapter, which is imported on use."""

import functools
import importlib
import importlib.util
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

from ecjax import plugins
from ecjax.envs.base import Env, HostEnv, JaxEnv, Pool, TimeStep
from ecjax.envs.spaces import Spec
from ecjax.errors import InputError, suggest, trying

__all__ = ["Env", "HostEnv", "JaxEnv", "Pool", "Spec", "TimeStep", "available", "make"]

EXTRAS = ("gymnax", "envpool", "brax", "gymnasium")
LISTED = ("gymnax", "envpool", "brax", "grid")
_tasks: dict[tuple[Any, ...], Env] = {}


def make(env_id: str, objects: Mapping[str, Any] | None = None, **options: Any) -> Env:
    """Build an environment. `options` are the `Task` settings that were given, and `gamma`."""
    library, _, name = env_id.partition("/")
    objects = objects or {}
    if library == "grid":
        return _adapter(library).make(name, objects.get(env_id), **options)
    if plugins.is_reference(env_id):
        with trying(env_id):
            source = plugins.find(env_id, objects)
            return _from_object(env_id, source, options.get("time_limit"), options.get("channels"))
    if library not in EXTRAS or (library in LISTED and name not in _adapter(library).names()):
        known = _installed_ids([library] if library in LISTED else LISTED)
        fix = suggest(env_id, known, "`ecjax envs` lists them")
        raise InputError(f"unknown environment {env_id!r}; {fix}")
    if library in ("gymnax", "brax"):
        options.pop("channels", None)
        return _shared_jax_env(library, name, **options)
    return _adapter(library).make(name, **options)


def available() -> dict[str, list[str] | str]:
    """Each library's ids, or how to install the library."""
    found: dict[str, list[str] | str] = {}
    for library in LISTED:
        try:
            found[library] = [f"{library}/{name}" for name in _adapter(library).names()]
        except InputError as error:
            found[library] = str(error)
    return found


def _installed_ids(libraries: Sequence[str]) -> list[str]:
    present = [lib for lib in libraries if lib not in EXTRAS or importlib.util.find_spec(lib)]
    return [f"{library}/{name}" for library in present for name in _adapter(library).names()]


def _adapter(library: str) -> ModuleType:
    if library in EXTRAS and importlib.util.find_spec(library) is None:
        command = f'pip install ".[{library}]"'
        raise InputError(f"{library} is not installed; in your clone of ecjax run: {command}")
    return importlib.import_module(f"ecjax.envs.{library}_env")


@functools.cache
def _shared_jax_env(library: str, name: str, **options: Any) -> Env:
    env = _adapter(library).make(name, **options)
    # One object per task, however its options were spelled, so that its programs are found again.
    return _tasks.setdefault((library, name, env.spec, *env.details.items()), env)


def _from_object(name: str, source: Any, *options: Any) -> Env:
    from ecjax.envs.brax_env import BraxEnv
    from ecjax.envs.gymnax_env import GymnaxEnv

    made = source() if callable(source) else source
    if isinstance(made, JaxEnv) and type(made).__module__.startswith("ecjax."):
        return made
    env, params = made if isinstance(made, tuple) else (made, None)
    if hasattr(env, "default_params"):
        params = env.default_params if params is None else params
        task: Env = GymnaxEnv(name, env, params, *options)
    elif hasattr(env, "action_size"):
        task = BraxEnv(name, env, *options)
    else:
        raise InputError(
            f"{name} is neither a gymnax nor a Brax environment; if it is a Gymnasium one, "
            "register it and use gymnasium/<id>"
        )
    task.users_code = [source if callable(source) else None, env, params]
    return task
