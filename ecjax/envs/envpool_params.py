"""The user's `env_params` as envpool's options."""

from collections.abc import Mapping
from typing import Any

import envpool

from ecjax.envs import keys
from ecjax.envs.envpool_families import family_of
from ecjax.errors import InputError

LEAVE_OUT = "leave it out"
# What ecjax sets itself or relies on, and what to do instead.
RESERVED = {
    "num_envs": "use the setting num_envs",
    "seed": "use seeds and seed_start",
    "env_seed": "use seeds and seed_start",
    "max_episode_steps": "use time_limit",
    "batch_size": LEAVE_OUT,
    "num_threads": LEAVE_OUT,
    "max_num_players": LEAVE_OUT,
    "thread_affinity_offset": LEAVE_OUT,
    "base_path": LEAVE_OUT,
    "gym_reset_return_info": LEAVE_OUT,
    "reward_threshold": "it changes nothing, so leave it out",
}
RESERVED_IN = {
    "atari": {
        "repeat_action_probability": "use sticky_actions",
        "task": "use that game's id",
        "stack_num": LEAVE_OUT,
        "gray_scale": LEAVE_OUT,
        "episodic_life": LEAVE_OUT,
        "zero_discount_on_life_loss": LEAVE_OUT,
        "use_fire_reset": LEAVE_OUT,
    },
    "highway": {"duration": "use time_limit", "controlled_vehicles": LEAVE_OUT},
    "procgen": {"channel_first": LEAVE_OUT, "env_name": "use that game's id"},
}


def checked(name: str, params: Mapping[str, Any]) -> dict[str, Any]:
    if not params:
        return {}
    task, family = f"envpool/{name}", family_of(name)
    reserved = RESERVED | RESERVED_IN.get(family, {})
    if family == "minigrid":
        # There it is the task's own, and scales the rewards.
        del reserved["max_episode_steps"]
    for key in (key for key in params if key in reserved):
        raise InputError(f"{task} cannot take the parameter {key!r} from you; {reserved[key]}")
    defaults = envpool.make_spec(name).config._asdict()
    keys.refuse_unknown_params(task, params, defaults.keys() - reserved.keys())
    for key in (key for key in params if not _is_like(params[key], defaults[key])):
        raise InputError(
            f"{task} cannot take {key} = {params[key]!r}; give a value like {defaults[key]!r:.80}"
        )
    return dict(params)


def _is_like(value: Any, default: Any) -> bool:
    """envpool would take any number for a switch, and a switch for a number."""
    if isinstance(default, tuple | list):
        return isinstance(value, tuple) and all(map(_is_like, value, default))
    return type(value) is type(default) or (type(value), type(default)) == (int, float)
