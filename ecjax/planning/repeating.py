"""Whether a command repeats the one that began a sweep, and which folder it then means."""

import contextlib
import hashlib
import json
import re
from typing import Any, NamedTuple

from ecjax import fingerprint
from ecjax.config.parse import Config
from ecjax.config.settings import SECTIONS, SETTINGS, LaunchOptions
from ecjax.errors import InputError
from ecjax.messages import say
from ecjax.planning import first_weights, provenance
from ecjax.planning.layout import Group
from ecjax.planning.plan import Plan, make_plan
from ecjax.planning.provenance import Code
from ecjax.store.folder import Folder, Manifest
from ecjax.store.saved import config_of
from ecjax.store.snapshot import Arrays

RUNS = "runs"


class Tried(NamedTuple):
    """A plan whose tasks and code have passed their trial."""

    plan: Plan
    groups: dict[int, Group]
    code: Code
    first_weights: dict[int, Arrays]

    @staticmethod
    def of(plan: Plan, is_begun: bool = False) -> "Tried":
        """A sweep that has begun may outlive the folder that it took its first weights from."""
        groups, code = provenance.tried(plan)
        weights, sources = first_weights.load(plan, groups, if_present=is_begun)
        return Tried(plan, groups, code | sources, weights)


def given_settings(config: Config) -> dict[str, Any]:
    return {n: v for n, v in config.as_table().items() if not _is_launch_option(n)}


def plan_of(manifest: Manifest, config: Config) -> Plan:
    """A saved sweep's plan, from its settings and whatever may be changed in them."""
    return make_plan(config, manifest.first_format == 1, manifest.axes)


def as_begun(config: Config, manifest: Manifest) -> Plan | None:
    """The sweep's own plan, if `config` is its command, whatever the defaults are by now."""
    if manifest.given == given_settings(config):
        options = {name: values for name, values in config.axes.items() if _is_launch_option(name)}
        saved = config_of(manifest)
        # Maps are read anew, so that a change is seen.
        return plan_of(manifest, Config(saved.axes | options, saved.cases, config.objects))
    # Format 1 did not record the command, so it is resolved as it was then.
    for as_format_1 in dict.fromkeys([manifest.first_format == 1, False]):
        with contextlib.suppress(InputError):
            plan = make_plan(config, as_format_1, manifest.axes)
            if not changed_settings(manifest.config, plan.config.as_table()):
                return plan
    return None


def default_folder(config: Config, tried: Tried) -> str:
    """The folder under runs/ that holds this command's sweep, or else a new one."""
    plan, code = tried.plan, tried.code
    own = Folder(_name(plan, code))
    stem = own.name.removeprefix(f"{RUNS}/").rpartition("-")[0]
    pattern = rf"{re.escape(stem)}-[0-9a-f]{{8}}(-\d+)?"
    names = [f"{RUNS}/{name}" for name in own.path.parent.names() if re.fullmatch(pattern, name)]

    reason, taken = None, set[str]()
    for name in sorted(names, key=lambda name: not name.startswith(own.name)):
        try:
            manifest = Folder(name).read_manifest()
        except InputError:
            continue
        is_same = not changed_settings(manifest.config, plan.config.as_table())
        # Format 1 gave a sweep of Python objects a new folder each time.
        if manifest.first_format == 1:
            is_same = not config.objects and as_begun(config, manifest) is not None
        if is_same or manifest.given == given_settings(config):
            if (why := _why_not(manifest, tried)) is None:
                return name
            reason, taken = f"{name} holds these settings, but {why}.", taken | {name}
    if reason:
        say(f"{reason} This sweep gets a folder of its own.")
    numbered = (own.name, *(f"{own.name}-{number}" for number in range(2, len(taken) + 2)))
    return next(name for name in numbered if name not in taken)


def changed_settings(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    places = [before, now, *before.get("case", []), *now.get("case", [])]
    named = {**SETTINGS, **{name: None for place in places for name in place}}
    names = (name for name in named if name not in ("case", "when") and not _is_launch_option(name))
    return [name for name in names if _wherever_set(before, name) != _wherever_set(now, name)]


def refuse_changes(folder: Folder, manifest: Manifest, config: Config) -> None:
    before, now = manifest.config, config.as_table()
    if not (changed := changed_settings(before, now)):
        return
    # These move the defaults of other settings, so they are the likely cause.
    name = next((name for name in ("env", "agent", "steps") if name in changed), changed[0])
    fix = {
        "steps": "use `ecjax resume --steps` to extend it",
        "seeds": "add seeds in a new folder with --seed-start, and merge both with `ecjax report`",
    }.get(name, "restore the setting")
    raise InputError(
        f"{folder.name} holds a different sweep: {name} was {_value(before, name)} and is now "
        f"{_value(now, name)}; choose another --out, or {fix}"
    )


def refuse_changed_maps(folder: Folder, manifest: Manifest, plan: Plan) -> None:
    if name := _changed_map(manifest, plan):
        raise InputError(
            f"{folder.name} holds a different sweep: the map {name} has changed; choose another "
            "--out, or use `ecjax resume` to keep the old map"
        )


def kept_defaults(manifest: Manifest, plan: Plan) -> str:
    """In words, the settings that the sweep keeps although `plan` has other defaults."""
    changed = changed_settings(manifest.config, plan.config.as_table())
    return ", ".join(f"{name} = {_value(manifest.config, name)}" for name in changed)


def _why_not(manifest: Manifest, tried: Tried) -> str | None:
    plan, code = tried.plan, tried.code
    if name := _changed_map(manifest, plan):
        return f"the map {name} has changed"
    if manifest.x64 not in (None, provenance.is_x64()):
        return "JAX's 64-bit mode differs"
    if manifest.finished and provenance.is_edited_since(manifest):
        return "ecjax's source has been edited"
    changed = (
        {} if plan.launch_options.accept_changed_code else provenance.changed_code(manifest, code)
    )
    return next((f"{name} has changed ({item} differs)" for name, item in changed.items()), None)


def _changed_map(manifest: Manifest, plan: Plan) -> str | None:
    saved = config_of(manifest).objects
    maps = ((v.settings["env"], v.env.details.get("map")) for v in plan.variants)
    return next((name for name, text in maps if text != saved.get(name)), None)


def _name(plan: Plan, code: Code) -> str:
    first = plan.variants[0].settings["env"].rpartition("/")[2]
    identity = [
        plan.config.as_table(),
        [variant.env.details.get("map") for variant in plan.variants],
    ]
    identity += [fingerprint.in_short(code[name]) for name in sorted(code)]
    tag = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:8]
    return f"{RUNS}/{re.sub(r'[^A-Za-z0-9.-]+', '_', first)}-{tag}"


def _is_launch_option(name: str) -> bool:
    return name in SECTIONS[LaunchOptions]


def _value(table: dict[str, Any], name: str) -> Any:
    return table.get(name, "by case" if _wherever_set(table, name) else "unset")


def _wherever_set(table: dict[str, Any], name: str) -> dict[Any, Any]:
    places = [table, *table.get("case", [])]
    return {json.dumps(at.get("when"), sort_keys=True): at[name] for at in places if name in at}
