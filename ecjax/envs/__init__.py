"""Environments by id. Each library has one adapter, which is imported on use."""

import contextlib
import functools
import importlib
import importlib.util
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

from ecjax import plugins
from ecjax.envs import keys, users_task
from ecjax.envs.base import Env, HostEnv, JaxEnv, Pool, TimeStep
from ecjax.envs.jax_task import Box, Discrete, JaxTask
from ecjax.envs.spaces import Spec
from ecjax.envs.vmapped import VmappedEnv
from ecjax.errors import InputError, suggest, trying

__all__ = [
    "Box",
    "Discrete",
    "Env",
    "HostEnv",
    "JaxEnv",
    "JaxTask",
    "Maker",
    "Pool",
    "Spec",
    "TimeStep",
    "available",
    "make",
]

EXTRAS = {name: name for name in ("gymnax", "envpool", "brax", "gymnasium")}
EXTRAS["playground"] = "mujoco_playground"
"""Each optional library's module."""
LISTED = ("gymnax", "envpool", "brax", "playground", "grid")
FOR_OBJECTS = ("time_limit", "channels", "track")
Pairs = tuple[tuple[str, Any], ...]
_tasks: dict[tuple[Any, ...], Env] = {}


def make(
    env_id: str,
    objects: Mapping[str, Any] | None = None,
    params: Mapping[str, Any] | None = None,
    **options: Any,
) -> Env:
    """Build an environment. `options` are the settings that it needs, if they were given."""
    return Maker(objects or {}).make(env_id, params or {}, **options)


class Maker:
    """Builds each task of a sweep once."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        self._objects = objects
        self._build = functools.cache(self._built)
        self._with_params = functools.cache(self._given_params)

    def make(self, env_id: str, params: Mapping[str, Any], **options: Any) -> Env:
        return self._with_params(env_id, tuple(params.items()), **options)

    def _given_params(self, env_id: str, params: Pairs, **options: Any) -> Env:
        """Some parameters go to the task's constructor. Vmapped tasks take the rest afterwards."""
        is_object, keywords = _is_object(env_id), list[str]()
        with trying(env_id) if is_object or params else contextlib.nullcontext():
            if is_object:
                source = plugins.find(env_id, self._objects)
                first, keywords = users_task.constructor_params(source, dict(params))
            else:
                first = {} if env_id.startswith(("gymnax/", "grid/")) else dict(params)
            env = self._build(env_id, tuple(first.items()), **options)
            rest = {key: value for key, value in params if key not in first}
            if rest and isinstance(env, VmappedEnv):
                return env.with_params(rest)
            keys.refuse_unknown_params(env_id, rest, keywords)
            return env

    def _built(self, env_id: str, params: Pairs, **options: Any) -> Env:
        library, _, name = env_id.partition("/")
        if library == "grid":
            return _adapter(library).make(name, self._objects.get(env_id), **options)
        if _is_object(env_id):
            source = plugins.find(env_id, self._objects)
            taken = {key: value for key, value in options.items() if key in FOR_OBJECTS}
            return users_task.adapt(env_id, source, dict(params), **taken)
        if library == "envpool" and (reason := _adapter(library).why_unlisted(name)):
            raise InputError(reason)
        if library not in EXTRAS or (library in LISTED and name not in _adapter(library).names()):
            known = _installed_ids([library] if library in LISTED else LISTED)
            fix = suggest(env_id, known, "`ecjax envs` lists them")
            raise InputError(f"unknown environment {env_id!r}; {fix}")
        if library in ("gymnax", "brax", "playground"):
            options.pop("channels", None)
            return _shared_jax_env(library, name, params, **options)
        return _adapter(library).make(name, params=dict(params), **options)


def available() -> dict[str, list[str] | str]:
    """Each library's ids, or how to install the library."""
    found: dict[str, list[str] | str] = {}
    for library in LISTED:
        try:
            found[library] = [f"{library}/{name}" for name in _adapter(library).names()]
        except InputError as error:
            found[library] = str(error)
    return found


def _is_object(env_id: str) -> bool:
    return plugins.is_reference(env_id) and not env_id.startswith("grid/")


def _installed_ids(libraries: Sequence[str]) -> list[str]:
    present = [lib for lib in libraries if _is_installed(lib)]
    return [f"{library}/{name}" for library in present for name in _adapter(library).names()]


def _is_installed(library: str) -> bool:
    return library not in EXTRAS or importlib.util.find_spec(EXTRAS[library]) is not None


def _adapter(library: str) -> ModuleType:
    if not _is_installed(library):
        command = f'pip install ".[{library}]"'
        raise InputError(f"{library} is not installed; in your clone of ecjax run: {command}")
    return importlib.import_module(f"ecjax.envs.{library}_env")


@functools.cache
def _shared_jax_env(library: str, name: str, params: Pairs, **options: Any) -> Env:
    env = _adapter(library).make(name, params=dict(params), **options)
    # One object per task, however its options were spelled, so that its programs are found again.
    identity = library, name, params, env.spec, env.tracked, *env.details.items()
    return _tasks.setdefault(identity, env)
