"""Which of envpool's tasks can be used, and how each family keeps time."""

import functools
import importlib
from typing import Any, NamedTuple

from envpool.registration import registry

from ecjax.envs.spaces import MAX_COMBINATIONS
from ecjax.errors import InputError


class Family(NamedTuple):
    defaults: str = ""
    """The family in `Spec`, if the observations do not tell."""
    channels: str = "last"
    spare_steps: int = 1
    """envpool calls any ending on its last step a time-out. So it is given a later limit, and the
    pool truncates. Without a spare step, the endings are envpool's own."""
    has_own_clock: bool = False
    """Its tasks end at their own limit, whatever envpool is told."""
    may_ignore_seeds: bool = False
    """Some of its tasks show one fixed scene, where their originals draw a new one."""


FAMILIES = {
    "atari": Family("atari", "first", spare_steps=0),
    "box2d": Family(),
    "classic_control": Family("vector"),
    "gfootball": Family(),
    "highway": Family(channels="first", may_ignore_seeds=True),
    "jumanji": Family(has_own_clock=True, may_ignore_seeds=True),
    "minigrid": Family(),
    "mujoco.dmc": Family("body"),
    "mujoco.gym": Family("body"),
    "mujoco.metaworld": Family("body"),
    "mujoco.myosuite": Family("body"),
    "mujoco.playground": Family("body"),
    "mujoco.robotics": Family("body"),
    "pgx": Family(),
    "procgen": Family(channels="first", has_own_clock=True),
    "toy_text": Family(),
}
# Other ids with a slash are second names for a task.
PREFIXES = ("MetaWorld/", "gfootball/")
UNFIT = {
    "has unbounded actions": ("LqrLqr21-v1", "LqrLqr62-v1"),
    "lacks its puzzles in envpool's assets": ("Sudoku-v0", "Sudoku-very-easy-v0"),
    f"has over {MAX_COMBINATIONS:,} combinations of actions": (
        "Connector-v2",
        "FlatPack-v0",
        "JobShop-v0",
        "MMST-v0",
    ),
}
# Their own limit is left as it is. MiniGrid's rewards depend on it, the handover shows the share
# of it that has passed, and the foraging task needs it to tell a time-out from a termination.
KEEP_THEIR_LIMIT = ("MiniGrid-", "BabyAI-", "AlohaHandOver-", "LevelBasedForaging-")
# BabyAI sets a limit for each mission, which is never above this.
LONGEST_MISSION = 5000
NO_LIMIT = 2**31 - 1


@functools.cache
def names() -> list[str]:
    return sorted(name for name in registry.specs if not why_unlisted(name))


def why_unlisted(name: str) -> str | None:
    """The cause and the fix, if envpool has this id and ecjax cannot use it."""
    if name not in registry.specs:
        return None
    module, spec_class, config = registry.specs[name]
    causes = [cause for cause, ids in UNFIT.items() if name in ids]
    if family_of(name) not in FAMILIES:
        causes.append(f"is from {module}, which ecjax does not support")
    if config.get("max_num_players", 1) > 1:
        causes.append("has several players")
    if causes:
        return f"envpool/{name} {causes[0]}; `ecjax envs` lists the tasks that can be used"
    if "/" in name and not name.startswith(PREFIXES):
        return f"envpool/{name} is a second name; use the one that `ecjax envs` lists"
    try:
        getattr(importlib.import_module(module), spec_class)
    except ImportError as error:
        return f"envpool/{name} cannot be loaded here; {error}"
    return None


def family_of(name: str) -> str:
    return registry.specs[name][0].removeprefix("envpool.")


def timing(name: str, given: int | None, params: dict[str, Any]) -> tuple[int, dict[str, Any]]:
    """The step at which the pool truncates, and the options that let the task get that far."""
    family = family_of(name)
    own = (registry.specs[name][2] | params).get("max_episode_steps", NO_LIMIT) or LONGEST_MISSION
    if family == "procgen":
        # On its last step the game shows the next level, in place of the state that it reached.
        own -= 1
    limit = given or own
    if limit == NO_LIMIT:
        raise InputError(f"envpool/{name} has no time limit; add --set time_limit=1000")
    is_kept = name.startswith(KEEP_THEIR_LIMIT)
    if limit > own and (is_kept or FAMILIES[family].has_own_clock):
        raise InputError(f"envpool/{name} ends by itself after {own} steps; lower time_limit")
    if is_kept:
        return limit, {}
    steps = limit + FAMILIES[family].spare_steps
    # The duration is in seconds, of one step or more each.
    return limit, {"max_episode_steps": steps} | (
        {"duration": steps} if family == "highway" else {}
    )
