"""Checks of settings against each other and against the task."""

from typing import Any

from ecjax.config.settings import CONTINUOUS, SETTINGS
from ecjax.envs import Env
from ecjax.errors import InputError

MAX_ROWS_PER_RUN = 100_000
MAX_STEPS_PER_ROLLOUT = 10**7


def does_not_apply(name: str, settings: dict[str, Any]) -> str:
    """Explain why a setting has no effect on a variant."""
    env = settings["env"]
    if name in ("sigma", "test_sigma"):
        return f"{name} is for continuous actions, and {env} has discrete ones; use alpha"
    if name in ("alpha", "test_alpha"):
        return f"{name} is for discrete actions, and {env} has continuous ones; use sigma"
    only = SETTINGS[name].scope
    return f"{name} applies only to {only}, so it would change no run here; leave it out"


def check_variant(settings: dict[str, Any], env: Env) -> None:
    _check_agent(settings, env)
    _check_noise(settings, env)
    _check_network(settings, env)
    _check_sizes(settings, env)


def _check_agent(settings: dict[str, Any], env: Env) -> None:
    agent, name = settings["agent"], settings["env"]
    if (agent in CONTINUOUS) != (env.spec.num_actions is None):
        kind, fix = ("discrete", "ddqn") if agent in CONTINUOUS else ("continuous", "ddpg")
        raise InputError(f"{agent} cannot play {name}, whose actions are {kind}; use agent {fix}")
    if agent == "tabular" and env.spec.num_states is None:
        raise InputError(f"tabular needs numbered states, which {name} lacks; use agent ddqn")


def _check_noise(settings: dict[str, Any], env: Env) -> None:
    name = settings["env"]
    sizes = {"sigma": len(env.spec.action_low), "base_policy": env.spec.num_actions}
    for vector, size in sizes.items():
        if isinstance(settings.get(vector), tuple) and len(settings[vector]) != size:
            raise InputError(
                f"{vector} has {len(settings[vector])} entries, but {name} needs {size}; "
                f"give {size}"
            )
    if settings.get("alpha") == "map" and env.alpha_map is None:
        raise InputError(f'alpha = "map", but {name} has no α per cell; give a number')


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
    if settings["agent"] in CONTINUOUS and not settings["hidden"]:
        raise InputError("the critic needs a dense layer; give hidden at least one width")
    if settings.get("dueling") and "network" in settings:
        raise InputError("dueling changes only the built-in network; build the heads into yours")
    if settings.get("action_at_input") and "critic_network" in settings:
        raise InputError("action_at_input changes only the built-in critic; leave it out")
    if settings.get("normalize_obs") and (env.spec.num_states or env.spec.family == "atari"):
        raise InputError(f"normalize_obs is not for {settings['env']}; set it to false")


def _check_sizes(settings: dict[str, Any], env: Env) -> None:
    cycle = settings["num_envs"] * settings["rollout"]
    if cycle > MAX_STEPS_PER_ROLLOUT:
        raise InputError(f"num_envs × rollout is over {MAX_STEPS_PER_ROLLOUT:,}; lower one of them")
    if settings["agent"] == "pqn" and cycle % settings["batch_size"]:
        raise InputError(f"batch_size must divide num_envs × rollout, which is {cycle}; change one")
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
