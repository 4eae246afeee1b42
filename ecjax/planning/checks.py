"""Checks of settings against each other and against the task."""

from typing import Any

from ecjax import agents
from ecjax.agents import Definition
from ecjax.config.declaring import Setting
from ecjax.config.settings import SETTINGS
from ecjax.envs import Env
from ecjax.errors import InputError, suggest
from ecjax.store.rows import COLUMNS, tracked_columns

# Keywords of the calls and files, and columns of the tables.
TAKEN = {*COLUMNS, "seed", "case", "when", "out", "progress", "callback", "folder", "failed"}
TAKEN = {*TAKEN, "x64", "code", "ecjax", "library", "env_params", "test_noise", "error"} - {
    "loss",
    "mean_q",
}
MAX_ROWS_PER_RUN = 100_000
MAX_STEPS_PER_ROLLOUT = 10**7


def does_not_apply(name: str, settings: dict[str, Any], agent: Definition) -> str:
    """Explain why a setting has no effect on a variant."""
    env = settings["env"]
    if name in ("sigma", "test_sigma"):
        return f"{name} is for continuous actions, and {env} has discrete ones; use alpha"
    if name in ("alpha", "test_alpha"):
        return f"{name} is for discrete actions, and {env} has continuous ones; use sigma"
    declared = agent.all_settings.get(name)
    owners = " or ".join(each.name for each in agents.BUILT_IN.values() if name in each.settings)
    only = declared.scope if declared else f"agent {owners}" if owners else "another agent"
    return f"{name} applies only to {only}, so it would change no run here; leave it out"


def check_definition(name: str, agent: Definition) -> None:
    def refuse(reason: str) -> None:
        raise InputError(f"{name} cannot be used: {reason}")

    if agent.actions not in agents.DEFAULT or agent.learns_from not in ("replay", "rollouts"):
        refuse('actions is "discrete" or "continuous"; learns_from is "replay" or "rollouts"')
    for own in (*agent.settings, *agent.metrics):
        if own in SETTINGS or own in TAKEN or not own.isidentifier():
            refuse(f"no setting or metric of its own can be called {own!r}; rename it")
    for own, setting in agent.settings.items():
        if not isinstance(setting, Setting) or type(setting.default) not in (float, int, bool, str):
            refuse(f'{own} has no number or word as its default; write Setting("Text.", 0.1)')
    for values in (agent.defaults, *agent.family_defaults.values()):
        for unknown in values.keys() - agent.all_settings.keys():
            fix = suggest(unknown, agent.all_settings, "declare it in `settings`")
            refuse(f"it has a default for {unknown}, which is no setting; {fix}")


def check_fit(given: dict[str, Any], agent: Definition, env: Env) -> None:
    """Whether an agent can play a task at all."""
    name, task, kind = given["agent"], given["env"], env.spec.actions
    fix = f"use agent {agents.DEFAULT[kind].name}"
    if agent.actions != kind:
        raise InputError(f"{name} cannot play {task}, whose actions are {kind}; {fix}")
    if agent.is_tabular and env.spec.num_states is None:
        raise InputError(f"{name} needs numbered states, which {task} lacks; {fix}")


def check_variant(settings: dict[str, Any], agent: Definition, env: Env) -> None:
    _check_noise(settings, env)
    _check_network(settings, env)
    _check_sizes(settings, env)
    _check_tracked(agent, env)
    agent.check(settings)


def _check_noise(settings: dict[str, Any], env: Env) -> None:
    name = settings["env"]
    sizes = {"sigma": env.spec.action_size, "base_policy": env.spec.num_actions}
    for vector, size in sizes.items():
        if isinstance(settings.get(vector), tuple) and len(settings[vector]) != size:
            raise InputError(
                f"{vector} has {len(settings[vector])} entries, but {name} needs {size}; "
                f"give {size}"
            )
    if settings.get("alpha") == "map" and env.alpha_map is None:
        raise InputError(f'alpha = "map", but {name} has no α per cell; give a number')


def _check_tracked(agent: Definition, env: Env) -> None:
    for key in env.tracked:
        for column in tracked_columns([key]):
            if column in TAKEN or column in agent.all_settings or column in agent.metrics:
                raise InputError(
                    f"tracking {key!r} would make a column {column}, which has another meaning; "
                    "give the key another name in a wrapper"
                )


def _check_network(settings: dict[str, Any], env: Env) -> None:
    side = env.spec.image_side
    if settings.get("channels") == "first" and not env.spec.channels_first:
        raise InputError(
            f"{settings['env']} shows no pictures with channels first; leave channels out"
        )
    for _, size, stride in settings.get("conv", ()):
        if side is None or size > side:
            problem = "are not images" if side is None else "are too small for these convolutions"
            raise InputError(f"the observations of {settings['env']} {problem}; change conv")
        side = (side - size) // stride + 1
    if settings.get("normalize_obs") and (env.spec.num_states or env.spec.family == "atari"):
        raise InputError(f"normalize_obs is not for {settings['env']}; set it to false")


def _check_sizes(settings: dict[str, Any], env: Env) -> None:
    cycle = settings["num_envs"] * settings["rollout"]
    if cycle > MAX_STEPS_PER_ROLLOUT:
        raise InputError(f"num_envs × rollout is over {MAX_STEPS_PER_ROLLOUT:,}; lower one of them")
    needed = cycle
    if env.spec.family == "atari":
        # A step can take two slots, and links and priorities must not lap themselves.
        has_index = settings.get("prioritized") or settings.get("n_step", 1) > 1
        needed += 8 * settings["num_envs"] + (cycle if has_index else 0)
    if settings.get("replay_size", needed) < needed:
        raise InputError(f"replay_size cannot hold one rollout; make it at least {needed}")
    for period in ("log_every", "test_every"):
        if settings["steps"] // max(settings[period], cycle) > MAX_ROWS_PER_RUN:
            raise InputError(f"{period} gives over {MAX_ROWS_PER_RUN:,} rows per run; raise it")
