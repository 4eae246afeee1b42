"""What made a sweep's numbers, and whether it is still what would make the next ones."""

import functools
import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax

import ecjax
from ecjax import fingerprint, plugins
from ecjax.agents import Definition
from ecjax.config.parse import TAKES_FUNCTIONS, TAKES_OBJECTS
from ecjax.config.settings import ENV_PARAMS, SETTINGS
from ecjax.errors import InputError
from ecjax.fingerprint import Fingerprint
from ecjax.planning import layout
from ecjax.planning.layout import Group
from ecjax.planning.plan import Plan
from ecjax.store.folder import Folder, Manifest

Code = dict[str, Fingerprint]
"""By the name of each task, agent, network and function of the user's."""

ROLES = TAKES_OBJECTS + TAKES_FUNCTIONS


def tried(plan: Plan) -> tuple[dict[int, Group], Code]:
    """Try the tasks and the user's code out. Gives each run's group, and the user's code."""
    sources = _named_code([variant.settings for variant in plan.variants], plan.config.objects)
    tasks = {v.settings["env"]: v.env for v in reversed(plan.variants) if v.env.users_code}
    sources |= {name: task.users_code for name, task in tasks.items()}
    before = {name: fingerprint.of(source) for name, source in sources.items()}
    groups = layout.find_groups(plan)
    # Read again, since a trial may build its own copy of the task.
    sources |= {name: task.users_code for name, task in tasks.items()}
    code = {n: fingerprint.settled(before[n], fingerprint.of(s)) for n, s in sources.items()}
    for name, task in tasks.items():
        code[name]["what it shows or pays"] = task.first_steps
    return groups, code


def describe(plan: Plan, parts: list[dict[str, Any]], **more: Any) -> Manifest:
    tasks = [{"spec": vars(v.env.spec), "details": v.env.details} for v in plan.variants]
    own = {
        name: {"default": each.default, "add_on": each.add_on, "criterion": each.criterion}
        for name, each in plan.declared.items()
        if name not in SETTINGS and not name.startswith(ENV_PARAMS)
    }
    settings = [variant.settings for variant in plan.variants]
    noisy = [variant.has_noisy_target for variant in plan.variants]
    table = plan.config.as_table()
    return Manifest(table, plan.axes, settings, tasks, parts, own, noisy, x64=is_x64(), **more)


def code_of(settings: dict[str, Any], objects: Mapping[str, Any]) -> Code:
    return {name: fingerprint.of(found) for name, found in _named_code([settings], objects).items()}


def changed_code(manifest: Manifest, code: Code) -> dict[str, str]:
    """For each name whose code has changed, an item that shows it."""
    known = (name for name in code if name in manifest.code)
    found = {name: fingerprint.changed(manifest.code[name], code[name]) for name in known}
    return {name: items[0] for name, items in found.items() if items}


def refuse_other_x64(folder: Folder, manifest: Manifest) -> None:
    if manifest.x64 not in (None, is_x64()):
        state = "on" if manifest.x64 else "off"
        raise InputError(
            f"{folder.name} was trained with JAX's 64-bit mode {state}; "
            f"set JAX_ENABLE_X64={int(bool(manifest.x64))}"
        )


def refuse_changes(folder: Folder, manifest: Manifest, code: Code, accepted: bool) -> None:
    for name, item in () if accepted else changed_code(manifest, code).items():
        raise InputError(
            f"{name} has changed since {folder.name} was trained ({item} differs); restore it, "
            "train in another folder, or go on with --accept-changed-code"
        )


def refuse_unused(manifest: Manifest, given: Mapping[str, Iterable[Any]]) -> None:
    """Code that is passed again must stand for what the sweep was trained with."""
    for role, names in given.items():
        if role not in ROLES:
            raise InputError(f"{role} cannot be changed for a saved sweep; leave it out")
        used = list(dict.fromkeys(v[role] for v in manifest.variants if role in v))
        for name in (name for name in names if name not in used):
            was = " or ".join(map(str, used)) or "the built-in one"
            raise InputError(f"the sweep's {role} is {was}, not {name}; pass that, or leave it out")


def changes(old: Manifest, new: Manifest, step: int) -> list[dict[str, Any]]:
    """What the report must show, once the sweep goes on from `step` as `new` describes it."""
    found = {name: f"{item} differs" for name, item in changed_code(old, new.code).items()}
    for variant, then, now in zip(old.variants, old.environments, new.environments, strict=True):
        then, now = then["details"], now["details"]
        if keys := [
            key for key in now | then if then.get(key) != now.get(key) and key != "repeatable"
        ]:
            was, is_now = (details.get(keys[0], "unset") for details in (then, now))
            found.setdefault(variant["env"], f'its {keys[0]} went from "{was}" to "{is_now}"')
    return [{"name": name, "how": how, "step": step} for name, how in found.items() if step]


def is_x64() -> bool:
    return bool(jax.enable_x64.value)


@functools.cache
def own_source() -> str:
    """A checksum of the part of ecjax that can change a run's numbers."""
    root, digest = Path(ecjax.__file__).parent, hashlib.sha256()
    for file in sorted(root.rglob("[!.]*.py")):
        if file.relative_to(root).parts[0] not in ("analysis", "store", "cli.py"):
            digest.update(file.read_bytes().replace(b"\r\n", b"\n"))
    return digest.hexdigest()[:8]


def is_edited_since(manifest: Manifest) -> bool:
    """Whether this ecjax bears the version that last trained the sweep, but has other source."""
    last = manifest.launches[-1] if manifest.launches else {}
    is_same_version = last.get("versions", {}).get("ecjax") == ecjax.__version__
    return is_same_version and last.get("source", own_source()) != own_source()


def _named_code(variants: list[dict[str, Any]], objects: Mapping[str, Any]) -> dict[str, Any]:
    values: Any = (variant.get(role) for variant in variants for role in ROLES if role != "env")
    found = {
        name: plugins.find(name, objects) for name in set(filter(plugins.is_reference, values))
    }
    return {
        n: each.users_code if isinstance(each, Definition) else [each] for n, each in found.items()
    }
