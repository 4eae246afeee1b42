"""From a configuration to the runs that it describes."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

from ecjax import envs
from ecjax.agents import CRITERIA
from ecjax.config import defaults
from ecjax.config.parse import Case, Config
from ecjax.config.settings import (
    MAX_RUNS,
    SETTINGS,
    LaunchOptions,
    LayoutOptions,
    Seeds,
    section_of,
)
from ecjax.errors import InputError
from ecjax.planning import checks

MAX_VARIANTS = 20_000
ENV_OPTIONS = ("time_limit", "backend", "channels", "sticky_actions", "gamma")


@dataclass(frozen=True)
class Variant:
    """One point of the sweep, which is run once per seed."""

    settings: dict[str, Any]
    """Every sweepable setting that applies to it."""
    env: envs.Env


@dataclass(frozen=True)
class Plan:
    config: Config
    """Every setting resolved, but for the `LaunchOptions`."""
    variants: tuple[Variant, ...]
    seeds: Seeds
    layout_options: LayoutOptions
    launch_options: LaunchOptions

    @property
    def runs(self) -> range:
        """Run numbers count through the seeds of each variant in turn."""
        total = len(self.variants) * self.seeds.seeds
        index, count = map(int, (self.seeds.shard or "0/1").split("/"))
        return range(total * index // count, total * (index + 1) // count)

    @property
    def axes(self) -> list[str]:
        """The settings that tell variants apart, and the noise level."""
        named = {name for name, values in self.config.axes.items() if len(values) > 1}
        named |= {"env", "criterion", "alpha", "sigma"}
        return [n for n in SETTINGS if n in named and any(n in v.settings for v in self.variants)]

    def variant(self, run: int) -> Variant:
        return self.variants[run // self.seeds.seeds]

    def seed(self, run: int) -> int:
        return self.seeds.seed_start + run % self.seeds.seeds


def make_plan(config: Config, as_format_1: bool = False) -> Plan:
    """Expand and check a configuration. Nothing is compiled or written.

    `as_format_1` gives the defaults of the folders that do not record their command.
    """
    if "env" not in config.axes:
        raise InputError("no environment was given; add --env, such as --env gymnax/CartPole-v1")
    single = {name: values[0] for name, values in config.axes.items()}
    seeds, layout = section_of(Seeds, single), section_of(LayoutOptions, single)
    given = {"criterion": tuple(CRITERIA)} | config.axes
    axes = {n: given[n] for n, setting in SETTINGS.items() if n in given and setting.sweepable}
    count = math.prod(map(len, axes.values()))
    if count > MAX_VARIANTS or count * seeds.seeds > MAX_RUNS:
        raise InputError(
            f"the sweep has {count:,} combinations of settings and {count * seeds.seeds:,} runs; "
            f"the limits are {MAX_VARIANTS:,} and {MAX_RUNS:,}, so split it"
        )

    points = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    made: dict[Any, envs.Env] = {}
    resolved = [_resolve(point, config, made, as_format_1) for point in points]
    for case in (Case({}, axes), *config.cases):
        reached = [v for p, v in zip(points, resolved, strict=True) if case.matches(p)]
        for name in case.values:
            if reached and not any(name in variant.settings for variant in reached):
                raise InputError(checks.does_not_apply(name, reached[0].settings))

    # An axis that does not apply to a variant would otherwise repeat it.
    distinct = {tuple(variant.settings.items()): variant for variant in resolved}
    whole = _resolved_config(axes, points, resolved)
    fixed = {k: (v,) for k, v in (vars(seeds) | vars(layout)).items() if v is not None}
    grids = {v.settings["env"]: v.env.details["map"] for v in resolved if "map" in v.env.details}
    plan = Plan(
        Config(whole.axes | fixed, whole.cases, config.objects | grids),
        tuple(distinct.values()),
        seeds,
        layout,
        section_of(LaunchOptions, single),
    )
    if not plan.runs:
        raise InputError(f"shard {seeds.shard} holds no run; use fewer shards")
    return plan


def is_brax_body(env: envs.Env) -> bool:
    return env.spec.family == "body" and isinstance(env, envs.JaxEnv)


def _resolve(
    point: dict[str, Any], config: Config, made: dict[Any, envs.Env], as_format_1: bool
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
    key = (env_id, *options.items())
    if key not in made:
        made[key] = envs.make(env_id, config.objects, **options)
    env, spec = made[key], made[key].spec

    given.setdefault("agent", "ddpg" if spec.num_actions is None else "ddqn")
    given.setdefault("backend", env.details.get("backend"))
    if spec.family == "image" and spec.channels_first:
        given.setdefault("channels", "first")
    if spec.num_states:
        given.setdefault("normalize_obs", False)
    is_brax = not as_format_1 and is_brax_body(env)
    values = defaults.fill(given, spec.family, spec.image_side, spec.time_limit, is_brax)
    context = values | {"family": spec.family, "library": library}
    settings = {
        name: value
        for name, value in values.items()
        if value is not None and SETTINGS[name].applies(context)
    }
    checks.check_variant(settings, env)
    return Variant(settings, env)


def _resolved_config(
    axes: dict[str, tuple[Any, ...]], points: list[dict[str, Any]], resolved: list[Variant]
) -> Config:
    """Write every value out: at the top if all runs share it, or else in cases."""
    swept = [name for name, values in axes.items() if len(values) > 1]
    top = {name: axes[name] for name in swept}
    cases: dict[tuple[tuple[str, Any], ...], dict[str, Any]] = {}
    for name, setting in SETTINGS.items():
        pairs = [(p, v.settings.get(name)) for p, v in zip(points, resolved, strict=True)]
        used = [(point, value) for point, value in pairs if value is not None]
        if name in top or not used:
            continue
        # An add-on, or a setting with no default, must stay unset where it is unset.
        may_be_unset = setting.default is None or setting.add_on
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
