"""Defaults that depend on the agent, the kind of task or the length of the run."""

from typing import Any

from ecjax.agents import Definition
from ecjax.config.declaring import Rule
from ecjax.envs import Spec

# A step of Brax's physics is many small kernels, whose number does not grow with the environments.
BRAX_ENVS = 50
SHARED = {
    "decay_steps": Rule("the whole run", lambda run: min(run["steps"], 2 * 10**9)),
    "explore_sigma_steps": Rule("half the run", lambda run: min(run["steps"] // 2, 2 * 10**9)),
}


def fill(given: dict[str, Any], agent: Definition, spec: Spec, is_brax: bool) -> dict[str, Any]:
    """All of a run's sweepable settings, but for add-ons that are left off."""
    declared = agent.all_settings.items()
    values = {name: s.default for name, s in declared if s.sweepable and not s.add_on}
    values |= {"time_limit": spec.time_limit, "conv": _convolutions(spec.image_side)}
    chosen = {**SHARED, **agent.defaults, **agent.family_defaults.get(spec.family, {})}
    rules = {name: rule for name, rule in chosen.items() if isinstance(rule, Rule)}
    values |= _checked(agent, {name: chosen[name] for name in chosen if name not in rules})
    if is_brax:
        # The steps between updates stay as they are, also if one factor is given.
        cycle = values["num_envs"] * values["rollout"]
        count = given.get("num_envs", min(max(cycle // given.get("rollout", 1), 1), BRAX_ENVS))
        values |= {"num_envs": count, "rollout": max(cycle // count, 1)}
    values |= _checked(agent, given)

    steps = values["steps"]
    values["log_every"] = log_every = values["log_every"] or max(steps // 50, 1)
    # Tests play at most a fifth as many steps as training does.
    test_steps = values["test_episodes"] * values["time_limit"]
    between_tests = max(steps // 10, min(5 * test_steps, steps), 1)
    values["test_every"] = values["test_every"] or -(-between_tests // log_every) * log_every
    return values | {name: rule.of(values) for name, rule in rules.items() if name not in given}


def _checked(agent: Definition, values: dict[str, Any]) -> dict[str, Any]:
    """Less the settings of other agents."""
    declared = agent.all_settings
    return {
        n: declared[n].checked(n, v) for n, v in values.items() if n in declared and v is not None
    }


def _convolutions(side: int | None) -> tuple[tuple[int, int, int], ...]:
    if side is None:
        return ()
    if side >= 36:
        return ((32, 8, 4), (64, 4, 2), (64, 3, 1))
    return ((16, 4, 2), (32, 3, 2)) if side > 16 else ((16, 3, 1),)
