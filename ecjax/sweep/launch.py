"""Starting a sweep in its folder: anew, or from where it stopped."""

import contextlib
import dataclasses
import datetime
import functools
import hashlib
import json
import re
import time
from collections.abc import Callable
from typing import Any

from ecjax import plugins
from ecjax.config import parse
from ecjax.config.parse import OBJECT_PREFIX, TAKES_FUNCTIONS, TAKES_OBJECTS, Config
from ecjax.config.settings import SETTINGS, Machine
from ecjax.envs import HostEnv
from ecjax.errors import InputError
from ecjax.store import lock
from ecjax.store.checkpoints import PartCheckpoints
from ecjax.store.folder import Folder, Manifest
from ecjax.sweep import hardware as machine
from ecjax.sweep import layout, live, signals, splitting
from ecjax.sweep.driver import Driver, Shortage
from ecjax.sweep.plan import Plan, is_brax_body, make_plan
from ecjax.sweep.progress import say
from ecjax.sweep.saved import config_of
from ecjax.sweep.team import Team


@dataclasses.dataclass(frozen=True)
class Watch:
    """How the caller follows a sweep."""

    progress: bool
    callback: live.Callback | None
    finish: Callable[[Folder], None]
    """Writes what follows from the metrics, once all runs are finished."""


def train(config: Config, out: str | None, watch: Watch) -> Folder:
    plan, team = make_plan(config), Team()
    plan = _as_first_planned(plan, config, out)
    folder = Folder(out or team.decide("name", lambda: default_folder(plan)))

    def check(manifest: Manifest) -> None:
        _refuse_changes(folder, manifest, plan.config)
        _refuse_changed_maps(folder, manifest, plan)
        if any(name.startswith(OBJECT_PREFIX) for name in plan.config.objects):
            raise InputError(
                f"{folder.name} holds a sweep of Python objects, which may have changed since; "
                "choose another folder, or pass them to ecjax.resume"
            )

    _run(plan, folder, team, check, watch)
    return folder


def resume(folder: Folder, changes: Config, watch: Watch) -> None:
    """Go on with a sweep. `changes` may hold `steps`, `Machine` settings and Python objects."""
    manifest = folder.read_manifest()
    saved = config_of(manifest)
    if (edited := folder.read_config()) is not None:
        _refuse_changes(folder, manifest, edited)
    config = saved.overridden_by(changes)
    if "steps" in changes.axes:
        _check_extension(manifest, changes.axes["steps"])

    def check(current: Manifest) -> None:
        if current.config != manifest.config:
            raise InputError(f"{folder.name} was changed by another process; try again")
        kept = {name: v for name, v in changes.axes.items() if name != "steps"}
        _refuse_changes(folder, current, saved.overridden_by(Config(kept)))

    check(manifest)
    if _is_complete(folder, manifest, config):
        _say_finished(folder, watch.progress)
    else:
        _run(make_plan(config), folder, Team(), check, watch)


def default_folder(plan: Plan) -> str:
    """Named after the settings, so that repeating a command finds its sweep again."""
    first = plan.variants[0].settings["env"].rpartition("/")[2]
    maps = [variant.env.details.get("map") for variant in plan.variants]
    identity = json.dumps([plan.config.as_table(), maps]).encode()
    tag = hashlib.sha256(identity).hexdigest()[:8]
    roles = TAKES_OBJECTS + TAKES_FUNCTIONS
    names = (variant.settings.get(role) for variant in plan.variants for role in roles)
    if any(map(plugins.is_reference, names)) or any(v.env.users_code for v in plan.variants):
        # The user's code can change under the same name.
        tag = datetime.datetime.now().strftime("%Y%m%d-%H%M%S-%f")
    return f"runs/{re.sub(r'[^A-Za-z0-9.-]+', '_', first)}-{tag}"


def _as_first_planned(plan: Plan, config: Config, out: str | None) -> Plan:
    """A sweep that was begun with one Brax environment per run by default goes on that way."""
    if not any(is_brax_body(variant.env) for variant in plan.variants):
        return plan
    with contextlib.suppress(InputError):
        former = make_plan(config, as_format_1=True)
        found = Folder(out or default_folder(former)).read_manifest()
        began_with = found.sittings[0]["versions"]["ecjax"]
        if began_with in ("0.1.0", "0.2.0") and found.config == former.config.as_table():
            return former
    return plan


def _run(
    plan: Plan, folder: Folder, team: Team, check: Callable[[Manifest], None], watch: Watch
) -> None:
    progress = watch.progress
    if plan.machine.tensorboard:
        live.check_tensorboard(folder)
    machine.refuse_fallback()
    groups, began = layout.find_groups(plan), time.monotonic()
    hardware = machine.detect(plan.machine.memory_gb)
    # Any part may fall to any host.
    least = {n: min(team.gather(n, getattr(hardware, n))) for n in ("device_bytes", "host_bytes")}
    hardware = dataclasses.replace(hardware, **least)
    check_hold: Callable[[], None] = lambda: None  # noqa: E731 (only the leader holds the folder)

    @functools.cache
    def new_manifest() -> Manifest:
        # What is plainly too large is refused at once.
        layout.lay_out(plan, groups, hardware.without_compiler)
        if progress:
            say(f"Compiling for {hardware.name}")
        parts = layout.lay_out(plan, groups, hardware)
        return _manifest(plan, [dataclasses.asdict(part) for part in parts])

    def prepare() -> Manifest | None:
        """The manifest to work under, or None if nothing is left to do."""
        if not folder.holds_sweep():
            return new_manifest()
        found = folder.read_manifest()
        check(found)
        if _is_complete(folder, found, plan.config):
            return None
        if found.finished and not all(
            PartCheckpoints(folder, number).newest_first()
            for number, part in enumerate(found.parts)
            if part["runs"]
        ):
            raise InputError(f"{folder.name} has lost its checkpoints; start a new sweep")
        history: dict[str, Any] = {"environments": found.environments, "sittings": found.sittings}
        # The layout is kept only for the checkpoints' sake.
        parts = found.parts if folder.checkpoints.exists() else new_manifest().parts
        return dataclasses.replace(_manifest(plan, parts), **history)

    def take_folder() -> dict[str, Any] | None:
        nonlocal check_hold
        # Once to refuse bad input before anything is written, and again under the lock.
        if prepare() is None:
            return None
        check_hold = stack.enter_context(lock.hold(folder))
        if (manifest := prepare()) is None:
            return None
        manifest.sittings.append(_sitting(plan, hardware, resumed=bool(manifest.sittings)))
        folder.write_settings(manifest)
        return dataclasses.asdict(manifest)

    def make_room(shortage: Shortage) -> dict[str, Any]:
        check_hold()
        if shortage.failed_at is None:
            return dataclasses.asdict(
                splitting.split(folder, manifest, shortage.too_large, groups, hardware)
            )
        say(f"The device ran out of memory; going on within {hardware.budget[0]:,} bytes.")
        manifest.sittings.append(_sitting(plan, hardware, resumed=folder.checkpoints.exists()))
        folder.write_manifest(manifest)
        return dataclasses.asdict(manifest)

    def wrap_up() -> None:
        watch.finish(folder)
        folder.write_manifest(dataclasses.replace(manifest, finished=True))

    with signals.hearing(signals.stop_at_once), contextlib.ExitStack() as stack:
        taken = team.decide("folder", take_folder)
        if taken is None:
            _say_finished(folder, progress and team.leads)
            return
        manifest = Manifest(**taken)
        if progress and team.leads:
            verb = "Resuming" if len(manifest.sittings) > 1 else "Training"
            say(f"{verb} {len(plan.runs):,} runs in {folder.name}, on {hardware.name}")
        while True:
            feed = live.Feed(folder, manifest, plan.machine.tensorboard, watch.callback)
            driver = Driver(plan, groups, folder, manifest, hardware, team, check_hold, feed, began)
            if (shortage := driver.run(progress)) is None:
                break
            team, began = Team(), time.monotonic()
            if shortage.failed_at is not None:
                hardware = hardware.after_running_out(shortage.failed_at)
            manifest = Manifest(**team.decide("layout", functools.partial(make_room, shortage)))
        team.decide("finished", wrap_up)


def _manifest(plan: Plan, parts: list[dict[str, Any]]) -> Manifest:
    tasks = [{"spec": vars(v.env.spec), "details": v.env.details} for v in plan.variants]
    settings = [variant.settings for variant in plan.variants]
    return Manifest(plan.config.as_table(), plan.axes, settings, tasks, parts)


def _sitting(plan: Plan, hardware: machine.Hardware, resumed: bool) -> dict[str, Any]:
    tasks = [variant.env for variant in plan.variants]
    record = machine.describe(hardware)
    record["versions"] |= {
        t.details["library"]: t.details["version"] for t in tasks if "version" in t.details
    }
    return record | {"simulators_restarted": resumed and any(isinstance(t, HostEnv) for t in tasks)}


def _is_complete(folder: Folder, manifest: Manifest, config: Config) -> bool:
    same_length = config.axes.get("steps") == parse.from_table(manifest.config).axes.get("steps")
    return manifest.finished and same_length and folder.metrics.exists()


def _say_finished(folder: Folder, shown: bool) -> None:
    if shown:
        say(f"{folder.name} holds this sweep, finished; these are its results.")


def _check_extension(manifest: Manifest, steps: tuple[int, ...]) -> None:
    if len(steps) > 1 or "steps" in manifest.axes:
        raise InputError("a sweep over steps cannot be extended; start a new sweep")
    longest = max(variant["steps"] for variant in manifest.variants)
    if steps[0] < longest:
        raise InputError(f"the sweep is {longest:,} steps long already; give at least that many")


def _refuse_changes(folder: Folder, manifest: Manifest, config: Config) -> None:
    before, now = manifest.config, config.as_table()
    changed = [
        name
        for name, setting in SETTINGS.items()
        if setting.section is not Machine
        and _wherever_set(before, name) != _wherever_set(now, name)
    ]
    if not changed:
        return
    # The length moves the defaults of other settings, so it is the likely cause.
    name = "steps" if "steps" in changed and "env" not in changed else changed[0]
    values = (
        table.get(name, "by case" if _wherever_set(table, name) else "unset")
        for table in (before, now)
    )
    fix = "use `ecjax resume --steps` to extend it" if name == "steps" else "restore the setting"
    raise InputError(
        f"{folder.name} holds a different sweep: {name} was {next(values)} and is now "
        f"{next(values)}; choose another --out, or {fix}"
    )


def _wherever_set(table: dict[str, Any], name: str) -> list[Any]:
    places = [table, *table.get("case", [])]
    return [(place.get("when"), place[name]) for place in places if name in place]


def _refuse_changed_maps(folder: Folder, manifest: Manifest, plan: Plan) -> None:
    for variant, task in zip(plan.variants, manifest.environments, strict=True):
        if variant.env.details.get("map") != task["details"].get("map"):
            raise InputError(
                f"{folder.name} holds a different sweep: the map {variant.settings['env']} has "
                "changed; choose another --out, or use `ecjax resume` to keep the old map"
            )
