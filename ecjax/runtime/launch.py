"""Starting a sweep in its folder: anew, or from where it stopped."""

import contextlib
import dataclasses
import functools
import socket
import time
from collections.abc import Callable
from typing import Any

from ecjax.config import parse
from ecjax.config.parse import OBJECT_PREFIX, Config
from ecjax.config.settings import LaunchOptions, section_of
from ecjax.envs import HostEnv
from ecjax.errors import InputError, StorageError
from ecjax.messages import say
from ecjax.planning import layout, provenance, repeating
from ecjax.planning.hardware import Hardware, detect, refuse_fallback
from ecjax.planning.hardware import describe as describe_hardware
from ecjax.planning.plan import Plan, make_plan
from ecjax.planning.repeating import Tried
from ecjax.runtime import driver, live, splitting
from ecjax.runtime.driver import Driver, Shortage
from ecjax.runtime.hosts import Hosts
from ecjax.store import lock, metrics
from ecjax.store.checkpoints import PartCheckpoints
from ecjax.store.folder import Folder, Manifest
from ecjax.store.rows import tracked_columns
from ecjax.store.saved import config_of


@dataclasses.dataclass(frozen=True)
class Watch:
    """How the caller follows a sweep."""

    progress: bool
    callback: live.Callback | None
    finish: Callable[[Folder], None]
    """Writes what follows from the metrics, once all runs are finished."""


def train(config: Config, out: str | None, watch: Watch) -> Folder:
    hosts = Hosts()
    with hosts.working():
        fresh = functools.cache(lambda: Tried.of(make_plan(config)))
        folder = Folder(
            out or hosts.decide("name", lambda: repeating.default_folder(config, fresh()))
        )
        found = hosts.decide("found", lambda: _as_note(_manifest_in(folder)))
        begun = found and repeating.as_begun(config, Manifest(**found))
        tried = Tried.of(begun, is_begun=True) if begun else fresh()
        if begun and hosts.leads:
            with contextlib.suppress(InputError):
                if kept := repeating.kept_defaults(Manifest(**found), make_plan(config)):
                    say(f"{folder.name} keeps the defaults that it began with: {kept}.")

        def check(manifest: Manifest) -> None:
            repeating.refuse_changes(folder, manifest, tried.plan.config)
            repeating.refuse_changed_maps(folder, manifest, tried.plan)
            _refuse_old_results(folder, manifest, tried)

        _Launcher(tried, folder, hosts, watch, check, repeating.given_settings(config)).run()
    return folder


def resume(folder: Folder, changes: Config, watch: Watch) -> None:
    """Go on with a sweep. `changes` may hold `steps`, `LaunchOptions` and Python objects."""
    hosts = Hosts()
    with hosts.working():
        manifest = Manifest(**hosts.decide("found", lambda: _as_note(folder.read_manifest())))
        saved = config_of(manifest)
        if hosts.leads and (edited := folder.edited_config()) is not None:
            repeating.refuse_changes(folder, manifest, edited)
        if "steps" in changes.axes and (len(changes.axes["steps"]) > 1 or "steps" in manifest.axes):
            raise InputError("a sweep over steps cannot be extended; start a new sweep")
        parse.refuse_unknown(changes.names, manifest.declared)
        kept = {name: values for name, values in changes.axes.items() if name != "steps"}
        repeating.refuse_changes(folder, manifest, saved.overridden_by(Config(kept)))

        def check(current: Manifest) -> None:
            if current.config != manifest.config:
                raise InputError(f"{folder.name} was changed by another process; try again")

        config = saved.overridden_by(changes)
        # Results are shown without the task, which need not be installed.
        if hosts.decide("complete", lambda: _is_complete(folder, manifest, config)):
            hosts.decide("shown", lambda: _show_finished(folder, manifest, watch))
            return
        plan = repeating.plan_of(manifest, config)
        _Launcher(Tried.of(plan, is_begun=True), folder, hosts, watch, check, None).run()


class _Launcher:
    """`check` refuses a sweep that is not this one. `given` is recorded if the sweep is new."""

    def __init__(
        self,
        tried: Tried,
        folder: Folder,
        hosts: Hosts,
        watch: Watch,
        check: Callable[[Manifest], None],
        given: dict[str, Any] | None,
    ) -> None:
        self._tried, self._plan, self._groups = tried, tried.plan, tried.groups
        self._folder, self._hosts, self._watch = folder, hosts, watch
        self._check, self._given = check, given
        self._began = time.monotonic()
        self._held = contextlib.ExitStack()
        # Only the leader holds the folder.
        self._check_hold: Callable[[], None] = lambda: None
        self._found: Manifest | None = None
        if self._plan.launch_options.tensorboard:
            live.check_tensorboard(folder)
        refuse_fallback()
        sharing = hosts.gather("host", socket.gethostname()).count(socket.gethostname())
        own = detect(self._plan.launch_options.memory_gb, sharing)
        # Any part may fall to any host.
        least = {n: min(hosts.gather(n, getattr(own, n))) for n in ("device_bytes", "host_bytes")}
        self._hardware = dataclasses.replace(own, **least)

    def run(self) -> None:
        hosts = self._hosts
        with self._held:
            if (taken := hosts.decide("folder", self._take_folder)) is None:
                return
            manifest = Manifest(**taken)
            sweep = self._driver(manifest)
            step = sweep.find_checkpoints()
            manifest = Manifest(**hosts.decide("begun", lambda: self._begin(manifest, step)))
            self._await(manifest)
            rounds = 0
            while (shortage := sweep.run(self._watch.progress)) is not None:
                rounds, self._began = rounds + 1, time.monotonic()
                hosts.begin_round(rounds)
                if shortage.failed_at is not None:
                    self._hardware = self._hardware.after_running_out(shortage.failed_at)
                make_room = functools.partial(self._make_room, manifest, shortage)
                manifest = Manifest(**hosts.decide("layout", make_room))
                sweep = self._driver(manifest)
                sweep.find_checkpoints()
            hosts.decide("finished", lambda: self._wrap_up(manifest))

    def _driver(self, manifest: Manifest) -> Driver:
        plan, folder = self._plan, self._folder
        metrics = [name for variant in plan.variants for name in variant.agent.metrics]
        metrics += [name for v in plan.variants for name in tracked_columns(v.env.tracked)]
        feed = live.Feed(
            folder, manifest, metrics, plan.launch_options.tensorboard, self._watch.callback
        )
        place = folder, manifest, self._hardware, self._hosts, self._check_hold
        return Driver(self._tried, *place, feed, self._began)

    def _take_folder(self) -> dict[str, Any] | None:
        # Once to refuse bad input before anything is written, and again under the lock.
        if self._prepare() is None:
            return None
        self._check_hold = self._held.enter_context(lock.hold(self._folder))
        self._folder.drop_foreign_records()
        return _as_note(self._prepare())

    def _prepare(self) -> Manifest | None:
        """The manifest to work under, or None if nothing is left to do."""
        folder, plan = self._folder, self._plan
        self._found = found = _manifest_in(folder)
        if found is None:
            return provenance.describe(
                plan, self._new_parts, given=self._given, code=self._tried.code
            )
        self._check(found)
        provenance.refuse_other_x64(folder, found)
        accepted = plan.launch_options.accept_changed_code
        provenance.refuse_changes(folder, found, self._tried.code, accepted)
        if _is_complete(folder, found, plan.config):
            _show_finished(folder, found, self._watch)
            return None
        saved = _checkpoints(folder, found)
        is_lost = found.finished and not all(each.newest_complete() for each in saved)
        if is_lost and not plan.launch_options.retrain_lost:
            raise InputError(
                f"{folder.name} has lost its checkpoints; restore them from a copy, or train "
                "from the start with --set retrain_lost=true"
            )
        # The layout is kept only for the checkpoints' sake.
        has_trained = found.finished or any(each.was_saved() for each in saved)
        parts = found.parts if has_trained or folder.checkpoints.exists() else self._new_parts
        if parts is found.parts:
            layout.check_kept(parts, self._groups)
        kept = {name: getattr(found, name) for name in ("launches", "changes", "first_format")}
        given = found.given if _has_same_length(found, plan.config) else None
        return provenance.describe(
            plan, parts, given=given, code=found.code | self._tried.code, **kept
        )

    @functools.cached_property
    def _new_parts(self) -> list[dict[str, Any]]:
        # What is plainly too large is refused at once.
        layout.lay_out(self._plan, self._groups, self._hardware.without_compiler)
        if self._watch.progress:
            say(f"Compiling for {self._hardware.name}")
        return list(
            map(dataclasses.asdict, layout.lay_out(self._plan, self._groups, self._hardware))
        )

    def _begin(self, manifest: Manifest, step: int) -> dict[str, Any]:
        """Nothing was refused, so the folder may now be changed."""
        if self._found is not None:
            manifest.changes += provenance.changes(self._found, manifest, step)
        manifest.launches.append(launch_record(self._plan, self._hardware, step))
        self._folder.write_settings(manifest)
        if self._watch.progress:
            verb, count = "Resuming" if step else "Training", len(self._plan.runs)
            say(f"{verb} {count:,} runs in {self._folder.name}, on {self._hardware.name}")
        return dataclasses.asdict(manifest)

    def _await(self, manifest: Manifest) -> None:
        """Hosts that each have a folder of this name must not find out only at the end."""
        deadline = time.monotonic() + driver.VISIBLE_SECONDS
        while not self._hosts.leads:
            with contextlib.suppress(InputError):
                if self._folder.read_manifest().launches == manifest.launches:
                    return
            if time.monotonic() > deadline:
                raise StorageError(f"it cannot see {self._folder.name}; give a shared folder")
            time.sleep(0.5)

    def _make_room(self, manifest: Manifest, shortage: Shortage) -> dict[str, Any]:
        folder, hardware = self._folder, self._hardware
        self._check_hold()
        if shortage.failed_at is None:
            parts = shortage.too_large
            return dataclasses.asdict(
                splitting.split(folder, manifest, parts, self._groups, hardware)
            )
        say(f"The device ran out of memory; going on within {hardware.budget[0]:,} bytes.")
        saved = (each.newest_history() for each in _checkpoints(folder, manifest))
        steps = (int(rows["step"].max(initial=1)) for rows in saved if rows is not None)
        manifest.launches.append(launch_record(self._plan, hardware, max(steps, default=0)))
        folder.write_manifest(manifest)
        return dataclasses.asdict(manifest)

    def _wrap_up(self, manifest: Manifest) -> None:
        self._watch.finish(self._folder)
        self._folder.write_manifest(dataclasses.replace(manifest, finished=True))


def launch_record(plan: Plan, hardware: Hardware, step: int) -> dict[str, Any]:
    """The record of one start, from `step`."""
    tasks = [variant.env for variant in plan.variants]
    record = describe_hardware(hardware)
    record["versions"] |= {
        t.details["library"]: t.details["version"] for t in tasks if "version" in t.details
    }
    has_restarted = step > 0 and any(isinstance(task, HostEnv) for task in tasks)
    source = provenance.own_source()
    return record | {"source": source, "step": step, "simulators_restarted": has_restarted}


def _as_note(manifest: Manifest | None) -> Any:
    return manifest and dataclasses.asdict(manifest)


def _manifest_in(folder: Folder) -> Manifest | None:
    return folder.read_manifest() if folder.holds_sweep() else None


def _checkpoints(folder: Folder, manifest: Manifest) -> list[PartCheckpoints]:
    return [PartCheckpoints(folder, n) for n, part in enumerate(manifest.parts) if part["runs"]]


def _refuse_old_results(folder: Folder, manifest: Manifest, tried: Tried) -> None:
    if tried.plan.launch_options.accept_changed_code:
        return
    for name in set(tried.code) - set(manifest.code):
        if name.startswith(OBJECT_PREFIX):
            raise InputError(
                f"{folder.name} holds a sweep of Python objects, which may have changed since; "
                "choose another folder, or pass them to ecjax.resume"
            )
    if manifest.finished and provenance.is_edited_since(manifest):
        raise InputError(
            f"ecjax's source has been edited since {folder.name} was finished; choose another "
            "--out to train with it, or use `ecjax resume` to see the old results"
        )


def _has_same_length(manifest: Manifest, config: Config) -> bool:
    return config.axes.get("steps") == parse.from_table(manifest.config).axes.get("steps")


def _is_complete(folder: Folder, manifest: Manifest, config: Config) -> bool:
    """Whether training can add nothing: neither rows, nor a policy whose checkpoint is damaged."""
    if not manifest.finished or not _has_same_length(manifest, config):
        return False
    retrains = section_of(LaunchOptions, {k: v[0] for k, v in config.axes.items()}).retrain_lost
    for part in _checkpoints(folder, manifest):
        sound = [each.is_sound(with_replay=False) for each in part.newest_first()]
        if sound[:1] != [True] and (any(sound) or retrains):
            return False
    return not metrics.unfinished_runs(manifest, metrics.read(folder, manifest))


def _show_finished(folder: Folder, manifest: Manifest, watch: Watch) -> None:
    # A folder that cannot be written can still be shown.
    with contextlib.suppress(StorageError):
        if metrics.restore(folder, manifest):
            watch.finish(folder)
    if watch.progress:
        last = manifest.launches[-1]
        is_other = last.get("source") != provenance.own_source()
        by = f" by another ecjax than this one ({last['versions']['ecjax']})" * is_other
        say(f"{folder.name} holds this sweep, finished{by}; these are its results.")
