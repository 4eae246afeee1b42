"""The tasks that saved policies are tested on: their own, with other parameters, or others."""

import dataclasses
import itertools
import math
from collections.abc import Mapping
from typing import Any

import pydantic

from ecjax import envs
from ecjax.config import parse
from ecjax.config.parse import OBJECT_PREFIX, Config
from ecjax.config.settings import ENV_PARAMS
from ecjax.envs import Env, Spec
from ecjax.errors import InputError
from ecjax.planning import provenance, repeating
from ecjax.planning.plan import ENV_OPTIONS, Plan
from ecjax.store import saved
from ecjax.store.folder import Folder

MAX_CONDITIONS = 256
Condition = dict[str, Any]
"""An `env`, a `time_limit` and some `env_params.KEY`, where they were asked for."""

_OF_A_LIBRARY = ("backend", "sticky_actions")
_NOT_OF_THE_SPACES = ("family", "time_limit", "task_obs_dtype")
_TAKEN_KEYS = ("return", "length", "noise")


class Tasks:
    """For one evaluation. The user's code is checked against the folder's record of it."""

    def __init__(self, folder: Folder, asked: Config, accept_changed_code: bool) -> None:
        """`asked` holds the conditions, `track`, and the objects that are passed again."""
        self._manifest = manifest = folder.read_manifest()
        axes = dict(asked.axes)
        tracks = axes.pop("track", (None,))
        self._track: tuple[str, ...] | None = tracks[0]
        if len(tracks) > 1:
            raise InputError("track takes one list of keys here; name them all in it")
        for key in (key for key in self._track or () if key in _TAKEN_KEYS):
            raise InputError(f"test_{key} has another meaning; rename {key!r} in a wrapper")
        trained, named = {variant["env"] for variant in manifest.variants}, axes.get("env", ())
        # Python objects are passed again in the same way as another task is named.
        are_objects = all(name.startswith(OBJECT_PREFIX) for name in named)
        if trained == set(named) and (len(trained) == 1 or are_objects):
            del axes["env"]
        of_the_task = [n for n in axes if n in ("env", "time_limit") or n.startswith(ENV_PARAMS)]
        changed = {name: axes.pop(name) for name in of_the_task}
        provenance.refuse_unused(manifest, axes)
        if (count := math.prod(map(len, changed.values()))) > MAX_CONDITIONS:
            raise InputError(
                f"that is {count:,} tasks, and one test takes up to {MAX_CONDITIONS}; name fewer"
            )
        self.conditions: list[Condition] = [
            dict(zip(changed, values, strict=True))
            for values in itertools.product(*changed.values())
        ]

        config = saved.config_of(manifest).overridden_by(Config(objects=asked.objects))
        self.objects, self._maker = config.objects, envs.Maker(config.objects)
        self._tried: set[Env] = set()
        provenance.refuse_other_x64(folder, manifest)
        self._plan: Plan | None = None
        # Another task needs nothing of the one that was trained on, which may not be at hand.
        if "env" in changed and trained.isdisjoint(named):
            codes = (provenance.code_of(each, self.objects) for each in manifest.variants)
            code = {name: found for each in codes for name, found in each.items()}
            now = dataclasses.replace(manifest, code=code)
        else:
            self._plan = repeating.plan_of(manifest, config)
            code = provenance.tried(self._plan)[1]
            now = provenance.describe(self._plan, [], code=code)
        provenance.refuse_changes(folder, manifest, code, accept_changed_code)
        self.notes = [
            f"Since training, {change['name']} has changed: {change['how']}."
            for change in provenance.changes(manifest, now, step=1)
        ]

    def settings(self, variant: int) -> dict[str, Any]:
        """Those that it was trained with."""
        return {n: parse.checked(n, v) for n, v in self._manifest.variants[variant].items()}

    def env(self, variant: int, condition: Condition) -> Env:
        if self._plan and not condition and self._track is None:
            return self._plan.variants[variant].env
        trained = self.settings(variant)
        name = condition.get("env", trained["env"])
        # A parameter belongs to its task, whatever it is called in another.
        given = (trained if name == trained["env"] else {}) | condition
        params = {
            key.removeprefix(ENV_PARAMS): value
            for key, value in given.items()
            if key.startswith(ENV_PARAMS)
        }
        try:
            env = self._maker.make(name, params, **self._options(trained, name, condition))
            if env not in self._tried:
                env.try_out()
                self._tried.add(env)
        except InputError as error:
            if self._track is None and "to track" in str(error):
                raise InputError(f"{error}; name other keys, or none, after --track") from None
            raise
        if condition:
            self._refuse_other_spaces(variant, name, params, env.spec)
        return env

    def spec(self, variant: int, env: Env) -> Spec:
        """What the policy is built for. Its family chose its network."""
        family = self._manifest.environments[variant]["spec"]["family"]
        return dataclasses.replace(env.spec, family=family)

    def _options(self, trained: dict[str, Any], name: str, condition: Condition) -> dict[str, Any]:
        options = {key: trained[key] for key in ENV_OPTIONS if key in trained}
        library, dropped = name.partition("/")[0], set[str]()
        if library != "grid":
            dropped.add("gamma")
        if library != trained["env"].partition("/")[0]:
            dropped.update(_OF_A_LIBRARY)
        # A limit that was only the task's own would override that of the changed task.
        given = self._manifest.given or self._manifest.config
        if "time_limit" in condition:
            options["time_limit"] = condition["time_limit"]
        elif condition and not any("time_limit" in at for at in (given, *given.get("case", []))):
            dropped.add("time_limit")
        if self._manifest.first_format == 1:
            options.setdefault("channels", "last")
        if self._track is not None:
            options["track"] = self._track
        return {key: value for key, value in options.items() if key not in dropped}

    def _refuse_other_spaces(
        self, variant: int, name: str, params: Mapping[str, Any], spec: Spec
    ) -> None:
        # Format 1 did not record the channels' axis.
        recorded = {"channels_first": spec.channels_first}
        recorded |= self._manifest.environments[variant]["spec"]
        trained = vars(pydantic.TypeAdapter(Spec).validate_python(recorded))
        for field, was in trained.items():
            if field not in _NOT_OF_THE_SPACES and (now := getattr(spec, field)) != was:
                task = name + "".join(f", {key} = {value}" for key, value in params.items())
                raise InputError(
                    f"{task} has other spaces than the policies of "
                    f"{self._manifest.variants[variant]['env']} were trained for: its {field} is "
                    f"{now!s:.80}, not {was!s:.80}; give a task with the same observations and "
                    "actions"
                )
