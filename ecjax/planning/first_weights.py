"""`init_from`: the weights and the normaliser that each run takes from another sweep."""

import functools
import hashlib
import json
from typing import Any

import jax

from ecjax.config import differences
from ecjax.errors import InputError
from ecjax.fingerprint import Fingerprint
from ecjax.planning.layout import Group
from ecjax.planning.plan import Plan
from ecjax.store import metrics, snapshot
from ecjax.store.folder import Folder
from ecjax.store.saved import SavedPart
from ecjax.store.snapshot import Arrays

AGENT, MOMENTS = "learner.agent.", "learner.moments."


class Source:
    def __init__(self, name: str) -> None:
        self.name, self._folder = name, Folder(name)
        self._manifest = manifest = self._folder.read_manifest()
        if not manifest.finished:
            raise InputError(f"init_from needs a finished sweep; run `ecjax resume {name}` first")
        varying = differences.varying(manifest.variants, manifest.declared)
        self._axes = [axis for axis in manifest.axes if axis in varying]
        self._part = functools.cache(functools.partial(SavedPart, self._folder, manifest))
        self._known: dict[str, list[int]] = {}

    def run_for(self, settings: dict[str, Any], seed: int) -> int:
        """The run with this seed that agrees in every setting that the source swept."""
        seeds = self._manifest.seeds
        variants = self._variants_like({axis: settings.get(axis) for axis in self._axes})
        if not 0 <= seed - seeds.seed_start < seeds.seeds:
            held = f"{seeds.seed_start} to {seeds.seed_start + seeds.seeds - 1}"
            raise InputError(f"{self.name} has no seed {seed}; take seeds from {held}")
        return seeds.run_of(variants[0], seed)

    def arrays(self, run: int, group: Group) -> Arrays:
        """A run's, by their names in the state of `group`."""
        number, block, row = self._manifest.place_of(run, self.name)
        self._part(number).check_has_policy(run, block)
        saved, agent = self._part(number).arrays(block), group.static.definition
        if not agent.weights:
            raise InputError(f"{agent.name} does not say what init_from fills; name its `weights`")
        template = jax.eval_shape(snapshot.named, group.program(1).abstract_state)
        fields = tuple(f"{AGENT}{field}." for field in agent.weights)
        # Extra weights in the source mean another network, just as missing ones do.
        filled = tuple(
            f for f in (*fields, MOMENTS) if any(f"{n}.".startswith(f) for n in template)
        )
        names = (n for n in {**template, **saved} if f"{n}.".startswith((*filled, MOMENTS)))
        found = {}
        for name in names:
            shapes = [each[name].shape[1:] if name in each else None for each in (saved, template)]
            if shapes[0] != shapes[1]:
                raise InputError(self._misfit(name, *shapes))
            found[name] = saved[name][row].astype(template[name].dtype)
            if (target := name.replace(AGENT, f"{AGENT}target_", 1)) in template:
                found[target] = found[name]
        return found

    @property
    def fingerprint(self) -> Fingerprint:
        """Of its scores, which change with its weights and are the same for every shard."""
        rows = metrics.read(self._folder, self._manifest).reindex(
            columns=["run", "step", "loss", "train_return"]
        )
        return {"its training": hashlib.sha256(rows.to_numpy(float).tobytes()).hexdigest()[:16]}

    def _variants_like(self, wanted: dict[str, Any]) -> list[int]:
        if (key := json.dumps(wanted)) in self._known:
            return self._known[key]
        variants, declared = dict(enumerate(self._manifest.variants)), self._manifest.declared
        for axis, value in json.loads(key).items():
            value = declared[axis].default if value is None and declared[axis].add_on else value
            held = list(dict.fromkeys(json.dumps(v[axis]) for v in variants.values() if axis in v))
            variants = {n: v for n, v in variants.items() if v.get(axis, value) == value}
            if not variants:
                raise InputError(
                    f"{self.name} has runs with {axis} = {', '.join(held):.200}, and init_from "
                    f"cannot tell which to take; give {axis} one of those values"
                )
        return self._known.setdefault(key, list(variants))

    def _misfit(self, name: str, there: Any, here: Any) -> str:
        if name.startswith(MOMENTS) and None in (there, here):
            state = "without" if there is None else "with"
            return f"{self.name} was trained {state} normalize_obs; set it as it was there"
        return (
            f"{name.removeprefix('learner.')} has shape {there} in {self.name} and {here} here; "
            "give the agent and networks that it has"
        )


def load(
    plan: Plan, groups: dict[int, Group], if_present: bool
) -> tuple[dict[int, Arrays], dict[str, Fingerprint]]:
    """The arrays of each run that has `init_from`, and the fingerprint of each source."""
    names = dict.fromkeys(filter(None, (v.settings.get("init_from") for v in plan.variants)))
    sources = {n: Source(n) for n in names if not if_present or Folder(n).manifest.exists()}
    arrays, found = functools.cache(Source.arrays), {}
    for run in plan.runs:
        settings = plan.variant(run).settings
        if source := sources.get(settings.get("init_from")):
            found[run] = arrays(source, source.run_for(settings, plan.seed(run)), groups[run])
    return found, {name: source.fingerprint for name, source in sources.items()}
