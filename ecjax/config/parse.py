"""Settings as users write them, in TOML files, flags and Python calls, checked one by one."""

import functools
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

import pydantic

from ecjax.config.settings import SETTINGS, Setting
from ecjax.errors import InputError, read_user_text, suggest

MAX_FILE_BYTES = 10_000_000
OBJECT_PREFIX = "python/"
TAKES_OBJECTS = ("env", "network", "actor_network", "critic_network")
TAKES_FUNCTIONS = ("alpha", "sigma", "base_policy")


@dataclass(frozen=True)
class Case:
    """Values for only those runs whose settings match `when`."""

    when: dict[str, Any]
    values: dict[str, Any]

    def matches(self, point: dict[str, Any]) -> bool:
        return all(point.get(name) == value for name, value in self.when.items())


@dataclass(frozen=True)
class Config:
    axes: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    """The values of each setting that was given: one, or several for a sweep axis."""
    cases: tuple[Case, ...] = ()
    objects: dict[str, Any] = field(default_factory=dict)
    """What some names stand for: Python objects, and the text of maps."""

    def overridden_by(self, other: "Config") -> "Config":
        kept = [
            Case(case.when, {k: v for k, v in case.values.items() if k not in other.axes})
            for case in self.cases
        ]
        return Config(self.axes | other.axes, (*kept, *other.cases), self.objects | other.objects)

    def as_table(self) -> dict[str, Any]:
        """The form that `from_table` reads."""
        table = {name: _written(name, self.axes[name]) for name in SETTINGS if name in self.axes}
        cases = [
            {"when": _written_singly(case.when), **_written_singly(case.values)}
            for case in self.cases
        ]
        return table | ({"case": cases} if cases else {})


def combine(file: Path | None, overrides: Mapping[str, Any]) -> Config:
    """A file's settings, overridden by those from flags or keywords."""
    written = from_text(read_user_text(file, MAX_FILE_BYTES), str(file)) if file else Config()
    return written.overridden_by(from_table(overrides))


def from_text(text: str, origin: str) -> Config:
    try:
        return from_table(tomllib.loads(text))
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{origin} is not valid TOML: {error}; write lines such as "
            'env = "gymnax/CartPole-v1" and alpha = [0.1, 0.3]'
        ) from None
    except InputError as error:
        raise InputError(f"{origin}: {error}") from None


def from_table(table: Mapping[str, Any]) -> Config:
    objects: dict[str, Any] = {}
    axes = {
        name: _values(name, _name_objects(name, raw, objects))
        for name, raw in table.items()
        if name != "case" and not (raw is None and name in SETTINGS)
    }
    cases = table.get("case", [])
    if not isinstance(cases, list):
        raise InputError("write each case as a [[case]] table, with double brackets")
    return Config(axes, tuple(_case(raw, axes) for raw in cases), objects)


def assignment(text: str) -> tuple[str, Any]:
    """Read `KEY=VALUE`, where the value is TOML or else a bare word."""
    name, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"--set {text!r} has no value; write --set KEY=VALUE")
    try:
        return name.strip(), tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        value = value.strip()
        if value.startswith("[") and value.endswith("]") and value.count("[") == 1:
            # The shell has taken the quotes off the words.
            return name.strip(), [word.strip() for word in value[1:-1].split(",")]
        return name.strip(), value


def allowed(setting: Setting) -> str:
    """What a setting's value must be, in words."""
    described = [getattr(part, "description", None) for part in get_args(setting.annotation)]
    text = next((text for text in reversed(described) if text), None)
    return text or "one of " + ", ".join(get_args(setting.annotation))


def _values(name: str, raw: Any) -> tuple[Any, ...]:
    if name not in SETTINGS:
        if isinstance(raw, dict):
            raise InputError(f"unknown table [{name}]; settings stand at the top, under no heading")
        fix = suggest(name, SETTINGS, "`ecjax settings` lists them")
        raise InputError(f"unknown setting {name!r}; {fix}")
    setting, raw = SETTINGS[name], _plain(raw)
    if _depth(raw) <= setting.depth:
        return (checked(name, raw),)
    if not setting.sweepable:
        raise InputError(f"{name} cannot be swept; give {allowed(setting)}")
    if not raw:
        raise InputError(f"{name} is an empty list; give at least one value")
    return tuple(dict.fromkeys(checked(name, value) for value in raw))


def checked(name: str, value: Any) -> Any:
    try:
        return _validator(name).validate_python(value)
    except pydantic.ValidationError:
        fix = f"it must be {allowed(SETTINGS[name])}"
        if isinstance(value, str) and "," in value and SETTINGS[name].sweepable:
            several = [word.strip() for word in value[:80].split(",")]
            spaced, listed = " ".join(several), ", ".join(several)
            fix += f", and several are written {spaced} after a flag, or else [{listed}]"
        raise InputError(f"{name} = {value!r:.80} is not allowed; {fix}") from None


@functools.cache
def _validator(name: str) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(SETTINGS[name].annotation)


def _case(raw: Any, axes: dict[str, tuple[Any, ...]]) -> Case:
    if not isinstance(raw, dict) or not isinstance(raw.get("when"), dict):
        raise InputError('a [[case]] needs a condition, such as when = { env = "brax/hopper" }')
    case = Case(_singles(raw["when"]), _singles({k: v for k, v in raw.items() if k != "when"}))
    for name, value in case.when.items():
        if name != "criterion" and value not in axes.get(name, ()):
            raise InputError(f"a [[case]] is for {name} = {value!r}; list that value at the top")
    for name in case.values:
        if (
            len(axes.get(name, ())) > 1
            or name in ("env", "criterion")
            or not SETTINGS[name].sweepable
        ):
            raise InputError(f"a [[case]] cannot set {name} here; set it at the top only")
    return case


def _singles(table: dict[str, Any]) -> dict[str, Any]:
    values = {name: _values(name, raw) for name, raw in table.items()}
    for name, options in values.items():
        if len(options) > 1:
            raise InputError(f"a [[case]] cannot sweep {name}; give it one value")
    return {name: options[0] for name, options in values.items()}


def _written(name: str, values: tuple[Any, ...]) -> Any:
    plain = _plain(values)
    return plain[0] if len(plain) == 1 and _depth(plain[0]) <= SETTINGS[name].depth else plain


def _written_singly(values: dict[str, Any]) -> dict[str, Any]:
    return {name: _written(name, (value,)) for name, value in values.items()}


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    return [_plain(item) for item in value] if isinstance(value, list | tuple | range) else value


def _depth(value: Any) -> int:
    return 1 + max(map(_depth, value), default=0) if isinstance(value, list) else 0


def _is_task_and_parameters(first: Any, second: Any) -> bool:
    is_task = isinstance(second, str | tuple) or callable(second) or hasattr(second, "step")
    return hasattr(first, "default_params") and not is_task


def _name_objects(setting: str, raw: Any, objects: dict[str, Any]) -> Any:
    """Replace Python objects by names that a file can hold."""
    if setting not in TAKES_OBJECTS + TAKES_FUNCTIONS:
        return raw
    # gymnax.make gives a pair: the environment and its parameters.
    is_pair = isinstance(raw, tuple) and len(raw) == 2 and _is_task_and_parameters(*raw)
    if isinstance(raw, list | tuple) and not is_pair:
        return [_name_objects(setting, item, objects) for item in raw]
    if isinstance(raw, str | int | float | dict) or (
        setting in TAKES_FUNCTIONS and not callable(raw)
    ):
        return raw
    named = raw[0] if is_pair else raw
    name = OBJECT_PREFIX + getattr(named, "__name__", type(named).__name__)
    if name in objects:
        name += f"-{len(objects) + 1}"
    objects[name] = raw
    return name
