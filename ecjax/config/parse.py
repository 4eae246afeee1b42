"""Settings as users write them, in TOML files, flags and Python calls, checked one by one."""

import functools
import math
import os
import tomllib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ecjax.config.settings import ENV_PARAMS, SETTINGS
from ecjax.errors import InputError, read_user_text, suggest

MAX_FILE_BYTES = 10_000_000
OBJECT_PREFIX = "python/"
TAKES_OBJECTS = ("env", "agent", "optimizer", "network", "actor_network", "critic_network")
TAKES_FUNCTIONS = ("alpha", "sigma", "base_policy")
ALREADY_MADE = (
    "the optimizer has a learning rate already; give a function of the rate, such as "
    "functools.partial(optax.adamw, weight_decay=0.01)"
)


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

    @property
    def names(self) -> list[str]:
        return [*self.axes, *(name for case in self.cases for name in case.values)]

    def overridden_by(self, other: "Config") -> "Config":
        kept = [
            Case(case.when, {k: v for k, v in case.values.items() if k not in other.axes})
            for case in self.cases
        ]
        return Config(self.axes | other.axes, (*kept, *other.cases), self.objects | other.objects)

    def as_table(self) -> dict[str, Any]:
        """The form that `from_table` reads."""
        names = (name for name in {**SETTINGS, **self.axes} if name in self.axes)
        table = {name: _written(name, self.axes[name]) for name in names}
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
        for name, raw in _flat(table).items()
        if name != "case" and raw is not None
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


def _flat(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """With one setting for each entry of the table `env_params`, however deeply it nests."""
    found: dict[str, Any] = {}
    for key, raw in table.items():
        name = f"{prefix}{key}"
        is_table = f"{name}.".startswith(ENV_PARAMS) and isinstance(raw, Mapping)
        if f"{name}." == ENV_PARAMS and not is_table and raw is not None:
            raise InputError(
                "env_params is a table; write --set env_params.length=4, or in Python "
                'env_params={"length": 4}'
            )
        entries = _flat(raw, f"{name}.") if is_table else {name: raw}
        for twice in entries.keys() & found.keys():
            raise InputError(f"{twice} is given twice; give it once")
        found |= entries
    return found


def _task_parameter(name: str, value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(_task_parameter(name, item) for item in value)
    if isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    raise InputError(
        f"{name} = {value!r:.80} is not allowed; give a finite number, a truth value, a word or "
        "a list of them, or build the task in a function of your own"
    )


def _values(name: str, raw: Any) -> tuple[Any, ...]:
    raw = _plain(raw)
    is_single = _depth(raw) <= _depth_of(name)
    if not is_single and not _is_sweepable(name):
        raise InputError(f"{name} cannot be swept; give {SETTINGS[name].wanted}")
    if not is_single and not raw:
        raise InputError(f"{name} is an empty list; give at least one value")
    return tuple(dict.fromkeys(checked(name, value) for value in ([raw] if is_single else raw)))


def checked(name: str, value: Any) -> Any:
    """What may be an agent's own setting is checked once the agent is known."""
    if name in SETTINGS:
        return SETTINGS[name].checked(name, value)
    if name.startswith(ENV_PARAMS):
        return _task_parameter(name, value)
    if isinstance(value, dict):
        raise InputError(f"unknown table [{name}]; settings stand at the top, under no heading")
    if not isinstance(value, str | int | float):
        fix = suggest(name, SETTINGS, "an agent's own setting takes a number or a word")
        raise InputError(f"{name} = {value!r:.80} is not allowed; {fix}")
    return value


def refuse_unknown(names: Iterable[str], known: Collection[str]) -> None:
    for name in (name for name in names if name not in known):
        fix = suggest(name, [*known, "env_params"], "`ecjax settings` lists them")
        raise InputError(f"unknown setting {name!r}; {fix}")


def _depth_of(name: str) -> int:
    return SETTINGS[name].depth if name in SETTINGS else 0


def _is_sweepable(name: str) -> bool:
    return name not in SETTINGS or SETTINGS[name].sweepable


def _case(raw: Any, axes: dict[str, tuple[Any, ...]]) -> Case:
    if not isinstance(raw, dict) or not isinstance(raw.get("when"), dict):
        raise InputError('a [[case]] needs a condition, such as when = { env = "brax/hopper" }')
    case = Case(_singles(raw["when"]), _singles({k: v for k, v in raw.items() if k != "when"}))
    for name, value in case.when.items():
        if name != "criterion" and value not in axes.get(name, ()):
            raise InputError(f"a [[case]] is for {name} = {value!r}; list that value at the top")
    for name in case.values:
        if len(axes.get(name, ())) > 1 or name in ("env", "criterion") or not _is_sweepable(name):
            raise InputError(f"a [[case]] cannot set {name} here; set it at the top only")
    return case


def _singles(table: dict[str, Any]) -> dict[str, Any]:
    values = {name: _values(name, raw) for name, raw in _flat(table).items()}
    for name, options in values.items():
        if len(options) > 1:
            raise InputError(f"a [[case]] cannot sweep {name}; give it one value")
    return {name: options[0] for name, options in values.items()}


def _written(name: str, values: tuple[Any, ...]) -> Any:
    plain = _plain(values)
    return plain[0] if len(plain) == 1 and _depth(plain[0]) <= _depth_of(name) else plain


def _written_singly(values: dict[str, Any]) -> dict[str, Any]:
    return {name: _written(name, (value,)) for name, value in values.items()}


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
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
    if setting == "optimizer" and hasattr(raw, "update"):
        raise InputError(ALREADY_MADE)
    # gymnax.make gives a pair: the environment and its parameters.
    is_pair = isinstance(raw, tuple) and len(raw) == 2 and _is_task_and_parameters(*raw)
    if isinstance(raw, list | tuple) and not is_pair:
        return [_name_objects(setting, item, objects) for item in raw]
    if isinstance(raw, str | int | float | dict) or (
        setting in TAKES_FUNCTIONS and not callable(raw)
    ):
        return raw
    named = raw[0] if is_pair else raw
    named = named.func if isinstance(named, functools.partial) else named
    name = OBJECT_PREFIX + getattr(named, "__name__", type(named).__name__)
    if name in objects:
        name += f"-{len(objects) + 1}"
    objects[name] = raw
    return name
