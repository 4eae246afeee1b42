"""From `env_params` to a Gymnasium constructor's keywords, refusing those that it would ignore."""

import contextlib
import dis
import functools
import gc
import inspect
import weakref
from collections.abc import Iterable, Iterator, Mapping
from types import FunctionType
from typing import Any

from ecjax.envs import keys
from ecjax.errors import InputError
from ecjax.simulators.sources import Source, is_gymnasiums, layers

PLAIN = bool | int | float | str | tuple | list


def keywords_for(source: Source, params: Mapping[str, Any]) -> dict[str, Any]:
    if not params:
        return {}
    if source.entry is None:
        raise InputError(
            f"{source.name} is already made, so env_params cannot reach it; pass its class, or a "
            "function that makes it"
        )
    for outer, key in ((a, b) for a in params for b in params if b.startswith(f"{a}.")):
        raise InputError(f"env_params sets both {outer} and {key}; keep one")
    named, is_open = _named(source.entry), _rest(source.entry) is not None
    heads = {key: key.partition(".")[0] for key in params}
    if not is_open:
        keys.refuse_unknown_params(source.name, heads.values(), named)

    flat = {key: value for key, value in params.items() if key in named}
    if len(flat) == len(params):
        return flat
    defaults = named | dict(source.preset)
    sure = {key: value for key, value in params.items() if heads[key] in named}
    try:
        sample = source.build(flat, None, False, 0)
        held = vars(sample.unwrapped)
    except Exception:
        # It cannot do without the others, so its attributes would only echo them.
        sample, held = source.build(_nested(params, defaults, {}), None, False, 0), {}
    sample.close()
    keywords = _nested(params, defaults, held)

    if unsure := [heads[key] for key in params if key not in sure]:
        known = {*named, *source.preset, *_passed_on(source.entry, sample)}
        if _fate(source, keywords, "no_such_parameter") != "used":
            known |= _settings_among(held)
        dropped = {key for key in unsure if _fate(source, keywords, key) == "dropped"}
        keys.refuse_unknown_params(source.name, unsure, known - dropped)
    for key in (key for key in params if "." in key):
        _check_dotted(source.name, key, [defaults, held], sample)
    return keywords


def _nested(
    params: Mapping[str, Any], defaults: Mapping[str, Any], held: Mapping[str, Any]
) -> dict[str, Any]:
    """Dotted keys as dicts, which keep the other entries that they would have had."""
    found = {key: value for key, value in params.items() if "." not in key}
    for head in dict.fromkeys(key.partition(".")[0] for key in params if "." in key):
        inner = {k.partition(".")[2]: v for k, v in params.items() if k.startswith(f"{head}.")}
        preset = _table(defaults, head)
        # A task fills in its own defaults, but seldom within an inner dict that it is given.
        found[head] = preset | _nested(inner, preset | _table(held, head), {})
    return found


def _check_dotted(name: str, key: str, tables: list[Mapping[str, Any]], sample: Any) -> None:
    path = key.split(".")
    for depth in range(1, len(path)):
        holder, prefix = path[depth - 1], ".".join(path[:depth])
        if any(isinstance(table.get(holder), PLAIN) for table in tables):
            raise InputError(f"{name}'s {prefix} is not a table; set {prefix} itself")
        tables = [_table(table, holder) for table in tables]
        known = {each for table in tables for each in table} | _read_from(holder, _methods(sample))
        if depth > 1:
            # As highway-env hands config["observation"] to its `observation_type`.
            parts = (v for k, v in vars(sample.unwrapped).items() if k == f"{holder}_type")
            known |= {each for part in parts for each in _named(type(part))} - {"env"}
        # Where nothing shows what it holds, any word of the task's code may be meant.
        known = known or _strings(_methods(sample))
        listed = [f"{prefix}.{each}" for each in known]
        keys.refuse_unknown_params(name, [f"{prefix}.{path[depth]}"], listed)


class _Probe:
    """Stands in for a value, and notes whether it is looked at."""

    def __init__(self, looks: list[bool]) -> None:
        self._looks = looks

    def __bool__(self) -> bool:
        self._looks.append(True)
        return True

    def __eq__(self, other: object) -> bool:
        return not self

    def __hash__(self) -> int:
        return int(bool(self))

    def __str__(self) -> str:
        return str(bool(self))


def _fate(source: Source, keywords: Mapping[str, Any], key: str) -> str:
    """Whether the constructor has "used", "kept" or "dropped" a keyword."""
    looks: list[bool] = []
    alive = weakref.ref(probe := _Probe(looks))
    try:
        env = source.entry(**{**source.preset, **keywords, key: probe})
    except Exception:
        return "used"
    with contextlib.closing(env):
        del probe
        if alive() is not None:
            gc.collect(0)
        return "used" if looks else "dropped" if alive() is None else "kept"


def _passed_on(entry: Any, sample: Any) -> set[str]:
    """The keywords that may be meant where a constructor takes `**kwargs`."""
    while isinstance(entry, functools.partial):
        entry = entry.func
    functions = [] if isinstance(entry, type) else [entry]
    for kind in (entry if isinstance(entry, type) else type(sample.unwrapped)).__mro__[:-1]:
        if "__init__" in vars(kind):
            functions.append(vars(kind)["__init__"])
            if _rest(functions[-1]) is None:
                break
    if not isinstance(entry, type):
        own = (type(each) for each in layers(sample)[:-1] if not is_gymnasiums(type(each)))
        functions += [kind.__init__ for kind in own]
    code = [*(each for each in functions if isinstance(each, FunctionType)), *_methods(sample)]
    read = (_read_from(rest, code) for rest in filter(None, map(_rest, functions)))
    return set().union(*map(_named, functions), *read) - {"self", "env"}


def _settings_among(attributes: Mapping[str, Any]) -> set[str]:
    """What a constructor that takes any keyword may set with it."""
    tables = [attributes, *(each for each in attributes.values() if isinstance(each, dict))]
    found = (key for table in tables for key, value in table.items() if isinstance(value, PLAIN))
    return {key for key in found if isinstance(key, str) and not key.startswith("_")}


def _named(function: Any) -> dict[str, Any]:
    """Its keywords, with their defaults."""
    found = inspect.signature(function).parameters.values()
    return {p.name: p.default for p in found if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}


def _rest(function: Any) -> str | None:
    """The name of its `**kwargs`."""
    found = inspect.signature(function).parameters.values()
    return next((p.name for p in found if p.kind is p.VAR_KEYWORD), None)


def _table(holder: Mapping[str, Any], key: str) -> dict[str, Any]:
    return dict(holder[key]) if isinstance(holder.get(key), Mapping) else {}


def _methods(env: Any) -> Iterator[FunctionType]:
    for kind in (kind for layer in layers(env) for kind in type(layer).__mro__):
        if not kind.__module__.startswith(("gymnasium.core", "gymnasium.wrappers")):
            yield from (each for each in vars(kind).values() if isinstance(each, FunctionType))


def _read_from(holder: str, functions: Iterable[FunctionType]) -> set[str]:
    """The keys in code such as `holder["key"]` and `self.holder.get("key")`."""
    found = set()
    for function in functions:
        before: list[Any] = [None, None]
        for step in dis.get_instructions(function):
            is_asked = before[0] == holder and before[1] in ("get", "pop", "setdefault")
            if step.opname == "LOAD_CONST" and (before[1] == holder or is_asked):
                found.add(step.argval)
            # Newer Pythons load two variables in one step.
            is_pair = "FAST" in step.opname and isinstance(step.argval, tuple)
            before = [before[1], step.argval[-1] if is_pair else step.argval]
    return {each for each in found if isinstance(each, str)}


def _strings(functions: Iterable[FunctionType]) -> set[str]:
    constants = (each for function in functions for each in function.__code__.co_consts)
    return {each for each in constants if isinstance(each, str) and each.isidentifier()}
