"""From a configuration to the runs that it describes."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from ecjax import agents, envs
from ecjax.agents import CRITERIA, Definition
from ecjax.config import parse
from ecjax.config.declaring import Setting
from ecjax.config.parse import Case, Config
from ecjax.config.settings import (
    ENV_PARAMS,
    SETTINGS,
    LaunchOptions,
    LayoutOptions,
    Seeds,
    section_of,
    task_parameters,
)
from ecjax.config.values import MAX_RUNS
from ecjax.errors import InputError
from ecjax.planning import checks, defaults, loading
from ecjax.training.hparams import HParams, hparams_of

MAX_VARIANTS = 20_000
ENV_OPTIONS = ("time_limit", "backend", "channels", "sticky_actions", "gamma", "track")


@dataclass(frozen=True)
class Variant:
    """One point of the sweep, which is run once per seed."""

    settings: dict[str, Any]
    """Every sweepable setting that applies to it."""
    agent: Definition
    env: envs.Env
    has_noisy_target: bool
    """Whether even a baseline with these settings values some noise."""

    @functools.cached_property
    def hparams(self) -> HParams:
        return hparams_of(self.agent, self.settings, self.env.spec, self.env)


@dataclass(frozen=True)
class Plan:
    config: Config
    """Every setting resolved, but for the `LaunchOptions`."""
    variants: tuple[Variant, ...]
    declared: dict[str, Setting]
    """The shared settings and those of its agents, in the order of the axes."""
    seeds: Seeds
    layout_options: LayoutOptions
    launch_options: LaunchOptions

    @property
    def runs(self) -> range:
        total = len(self.variants) * self.seeds.seeds
        index, count = map(int, (self.seeds.shard or "0/1").split("/"))
        return range(total * index // count, total * (index + 1) // count)

    @property
    def axes(self) -> list[str]:
        """The settings that tell variants apart, and the noise level."""
        named = {name for name, values in self.config.axes.items() if len(values) > 1}
        named |= {"env", "criterion", "alpha", "sigma"}
        return [
            n for n in self.declared if n in named and any(n in v.settings for v in self.variants)
        ]

    def variant(self, run: int) -> Variant:
        return self.variants[self.seeds.variant_of(run)]

    def seed(self, run: int) -> int:
        return self.seeds.seed_of(run)

    def hparams(self, runs: Sequence[int]) -> HParams:
        """Those of a block."""
        return jax.tree.map(lambda *each: np.stack(each), *(self.variant(r).hparams for r in runs))


def make_plan(config: Config, as_format_1: bool = False, order: Sequence[str] = ()) -> Plan:
    """Expand and check a configuration. Nothing is compiled or written.

    `as_format_1` gives the defaults of the folders that do not record their command. `order` is
    that of a saved sweep's axes, on which its run numbers depend.
    """
    if "env" not in config.axes:
        raise InputError("no environment was given; add --env, such as --env gymnax/CartPole-v1")
    definitions = _definitions(config)
    parameters = task_parameters(config.names)
    declared = _declared(definitions, parameters, order)
    parse.refuse_unknown(config.names, declared)
    single = {name: values[0] for name, values in config.axes.items()}
    seeds, layout = section_of(Seeds, single), section_of(LayoutOptions, single)
    given = {"criterion": tuple(CRITERIA)} | config.axes
    axes = {n: given[n] for n, setting in declared.items() if n in given and setting.sweepable}
    count = math.prod(map(len, axes.values()))
    if count > MAX_VARIANTS or count * seeds.seeds > MAX_RUNS:
        raise InputError(
            f"the sweep has {count:,} combinations of settings and {count * seeds.seeds:,} runs; "
            f"the limits are {MAX_VARIANTS:,} and {MAX_RUNS:,}, so split it"
        )

    points = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    maker = envs.Maker(config.objects)
    resolved = [_resolve(point, config, definitions, maker, as_format_1) for point in points]
    for case in (Case({}, axes), *config.cases):
        reached = [v for p, v in zip(points, resolved, strict=True) if case.matches(p)]
        for name in case.values:
            if reached and not any(name in variant.settings for variant in reached):
                raise InputError(checks.does_not_apply(name, reached[0].settings, reached[0].agent))

    # An axis that does not apply to a variant would otherwise repeat it.
    distinct = {tuple(variant.settings.items()): variant for variant in resolved}
    own = {n: s for v in reversed(resolved) for n, s in v.agent.settings.items()}
    in_use = SETTINGS | own | parameters
    declared = {name: in_use[name] for name in declared if name in in_use}
    whole = _resolved_config(axes, points, resolved, list(declared))
    fixed = {k: (v,) for k, v in (vars(seeds) | vars(layout)).items() if v is not None}
    grids = {v.settings["env"]: v.env.details["map"] for v in resolved if "map" in v.env.details}
    plan = Plan(
        Config(whole.axes | fixed, whole.cases, config.objects | grids),
        tuple(distinct.values()),
        declared,
        seeds,
        layout,
        section_of(LaunchOptions, single),
    )
    if not plan.runs:
        raise InputError(f"shard {seeds.shard} holds no run; use fewer shards")
    return plan


def is_brax_body(env: envs.Env) -> bool:
    return env.spec.family == "body" and isinstance(env, envs.JaxEnv)


def _definitions(config: Config) -> dict[str, Definition]:
    """The built-in agents, and any others that the sweep names."""
    in_cases = (case.values["agent"] for case in config.cases if "agent" in case.values)
    names = (*agents.BUILT_IN, *config.axes.get("agent", ()), *in_cases)
    return {name: loading.definition(name, config.objects) for name in names}


def _declared(
    definitions: dict[str, Definition], parameters: dict[str, Setting], order: Sequence[str]
) -> dict[str, Setting]:
    found = {n: s for agent in definitions.values() for n, s in agent.all_settings.items()}
    found |= parameters
    return {name: found[name] for name in order if name in found} | found


def _resolve(
    point: dict[str, Any],
    config: Config,
    definitions: dict[str, Definition],
    maker: envs.Maker,
    as_format_1: bool,
) -> Variant:
    given = dict(point)
    for case in config.cases:
        if case.matches(point):
            given |= case.values

    env_id = given["env"]
    library = env_id.partition("/")[0]
    options = {name: given[name] for name in ENV_OPTIONS if name in given}
    if library != "grid":
        options.pop("gamma", None)
    if as_format_1:
        options.setdefault("channels", "last")
    parameters = {name: given[name] for name in task_parameters(given)}
    params = {name.removeprefix(ENV_PARAMS): value for name, value in parameters.items()}
    env = maker.make(env_id, params, **options)
    spec = env.spec

    agent = definitions[given.setdefault("agent", agents.DEFAULT[spec.actions].name)]
    checks.check_fit(given, agent, env)
    given.setdefault("backend", env.details.get("backend"))
    if spec.family == "image" and spec.channels_first:
        given.setdefault("channels", "first")
    if spec.num_states:
        given.setdefault("normalize_obs", False)
    is_brax = not as_format_1 and is_brax_body(env)
    values = defaults.fill(given, agent, spec, is_brax)
    declared, has_replay = agent.all_settings, agent.learns_from == "replay"
    run = {name: setting.default for name, setting in declared.items()} | values
    run |= {"its family": spec.family, "its library": library, "its actions": spec.actions}
    run |= {"has replay": has_replay, "has networks": not agent.is_tabular}
    run["is multi-step"] = (has_replay and run["n_step"] > 1) or agent.is_multi_step(run)
    settings = {
        name: values[name]
        for name, setting in declared.items()
        if values.get(name) is not None and setting.applies(run)
    }
    settings |= parameters
    checks.check_variant(settings, agent, env)
    is_uncut = run["is multi-step"] and not settings.get("cut_returns")
    return Variant(settings, agent, env, bool(is_uncut or agent.has_noisy_target(run)))


def _resolved_config(
    axes: dict[str, tuple[Any, ...]],
    points: list[dict[str, Any]],
    resolved: list[Variant],
    names: list[str],
) -> Config:
    """Write every value out: at the top if all runs share it, or else in cases."""
    swept = [name for name, values in axes.items() if len(values) > 1]
    top = {name: axes[name] for name in swept}
    cases: dict[tuple[tuple[str, Any], ...], dict[str, Any]] = {}
    definitions = {variant.agent for variant in resolved}
    for name in names:
        pairs = [(p, v.settings.get(name)) for p, v in zip(points, resolved, strict=True)]
        used = [(point, value) for point, value in pairs if value is not None]
        if name in top or not used:
            continue
        # An add-on, or a setting with no default, must stay unset where it is unset.
        declared = (each.all_settings[name] for each in definitions if name in each.all_settings)
        may_be_unset = any(setting.default is None or setting.add_on for setting in declared)
        may_be_unset |= name.startswith(ENV_PARAMS)
        needs_every_point = may_be_unset and len(used) < len(pairs)
        deciding = _deciding_axes(swept, pairs if needs_every_point else used)
        for point, value in used:
            if deciding:
                cases.setdefault(tuple((axis, point[axis]) for axis in deciding), {})[name] = value
            else:
                top[name] = (value,)
    return Config(top, tuple(Case(dict(when), values) for when, values in cases.items()))


def _deciding_axes(swept: list[str], pairs: list[tuple[dict[str, Any], Any]]) -> list[str]:
    """A smallest set of axes whose values fix a setting's value."""
    if len({value for _, value in pairs}) == 1:
        return []
    deciding = list(swept)
    for axis in reversed(swept):
        rest = [name for name in deciding if name != axis]
        keyed = {(tuple(point[name] for name in rest), value) for point, value in pairs}
        if len(keyed) == len({key for key, _ in keyed}):
            deciding = rest
    return deciding
