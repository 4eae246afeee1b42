"""MuJoCo Playground's tasks, which step as Brax's do."""

import contextlib
import io
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from types import ModuleType
from typing import Any
from unittest import mock

from ecjax.envs import keys
from ecjax.envs.base import JaxEnv
from ecjax.envs.brax_env import BraxEnv, quietly
from ecjax.errors import InputError

# Playground's own default, Warp, needs an NVIDIA card to be fast and cannot run on a TPU.
PHYSICS = "jax"
# Playground leaves these to its training wrappers.
NOT_THE_TASKS = {
    "episode_length": "set time_limit",
    "action_repeat": "raise env_params.ctrl_dt",
    "vision": "leave it out",
}


def _registry() -> ModuleType:
    # MJX prints a line about each optional package that it lacks.
    with contextlib.redirect_stdout(io.StringIO()):
        from mujoco_playground import registry
    return registry


def names() -> list[str]:
    return sorted(_registry().ALL_ENVS)


def make(
    name: str,
    time_limit: int | None = None,
    track: tuple[str, ...] = (),
    params: Mapping[str, Any] = {},
    **_: Any,
) -> JaxEnv:
    task, config = f"playground/{name}", _registry().get_default_config(name)
    known = dict(_entries(config.to_dict()))
    keys.refuse_unknown_params(task, params, known)
    for key in params.keys() & NOT_THE_TASKS.keys():
        raise InputError(f"env_params.{key} would not work on {task}; {NOT_THE_TASKS[key]}")
    overrides = {"impl": PHYSICS} | {k: keys.like(task, k, v, known[k]) for k, v in params.items()}
    with quietly(), _finding_bodies():
        bare = _registry().load(name, config, overrides)
    env = BraxEnv(task, bare, time_limit or config.episode_length, None, track)
    env.details = {"library": "playground", "version": version("playground")}
    env.details["impl"] = overrides["impl"]
    return env


def _finding_bodies() -> contextlib.AbstractContextManager[Any]:
    """The reachers compare versions as text, so they take MuJoCo 3.17 for one before 3.3."""
    import mujoco

    return mock.patch.object(mujoco.MjSpec, "find_body", mujoco.MjSpec.body, create=True)


def _entries(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from _entries(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
