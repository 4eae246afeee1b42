"""Checksums of a user's code and parameters, item by item, so that a change can be named.

It follows what the objects refer to: functions, classes, globals, closures and attributes. Comments
and unrelated code in the same file do not count. Of a library's code only the name counts.
"""

import ast
import collections
import contextlib
import dataclasses
import dis
import enum
import functools
import hashlib
import importlib
import importlib.util
import inspect
import linecache
import numbers
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

Fingerprint = dict[str, str | None]
"""None marks an item that the code itself changes as it runs, such as a count of calls."""

LIBRARIES = {"ecjax", "jax", "flax", "optax", "numpy", "gymnax", "gymnasium", "brax", "mujoco"}
MAX_DEPTH = 40
MAX_NAMED_KEYS = 100
UNORDERED = " (in a set)"
# What Gymnasium's wrappers note about how they have been used.
WRAPPERS_NOTES = ("checked_", "close_called", "episode_start_time", "episode_count")


def of(objects: Sequence[Any], by_name: bool = False) -> Fingerprint:
    """`by_name` ignores the order of a class's members, which pickling does not keep."""
    walk = _Walk({_package(each) for each in objects} - LIBRARIES, by_name)
    walk.add("its arguments", list(objects))
    while walk.pending:
        name, value = walk.pending.popleft()
        walk.items[name].append(walk.definition(value))
    found: Fingerprint = {
        name: _digest(sorted(map(repr, texts)) if name.endswith(UNORDERED) else texts)
        for name, texts in sorted(walk.items.items())
    }
    # Such as the tiles that MiniGrid keeps once it has rendered.
    caches = (n for n in found if n.endswith("_cache") and _is_installed(n.partition(".")[0]))
    return found | dict.fromkeys(caches)


def settled(before: Fingerprint, after: Fingerprint) -> Fingerprint:
    """From fingerprints taken before and after the code has run."""
    return {n: before[n] if before.get(n) == after.get(n) else None for n in before | after}


def changed(first: Fingerprint, second: Fingerprint) -> list[str]:
    """The items that differ, those that both have first."""
    pairs = {name: (first.get(name, ""), second.get(name, "")) for name in first | second}
    names = [name for name, (a, b) in pairs.items() if a != b and None not in (a, b)]
    return sorted(names, key=lambda name: not all(pairs[name]))


def in_short(fingerprint: Mapping[str, Any]) -> str:
    return _digest(sorted(item for item in fingerprint.items() if item[1] is not None))[:8]


class _Walk:
    def __init__(self, packages: set[str], by_name: bool) -> None:
        self._packages, self._by_name = packages, by_name
        self.items: dict[str, list[Any]] = collections.defaultdict(list)
        self.pending: collections.deque[tuple[str, Any]] = collections.deque()
        self._seen: dict[Any, Any] = {}
        """It holds on to the objects, so that no id is used twice."""
        self._open: set[int] = set()
        self._open_sets = 0

    def add(self, name: str, value: Any, depth: int = 0) -> None:
        place = name + UNORDERED * (self._open_sets > 0)
        try:
            self.items[place].append(self._value(name, value, depth))
        except Exception:
            # Any object may refuse to be looked into.
            self.items[place].append(type(value).__name__)

    def definition(self, thing: Any) -> Any:
        if isinstance(thing, FunctionType):
            return self._function(thing)
        members = vars(thing).items()
        for name, member in sorted(members) if self._by_name else members:
            if _is_written_by_hand(thing, name, member):
                self.add(f"{_name(thing)}.{name}", member)
        return [self._value("", base, 0) for base in thing.__bases__]

    def _value(self, name: str, value: Any, depth: int) -> Any:
        def inner(item: Any) -> Any:
            return self._value(name, item, depth + 1)

        if isinstance(value, str | PurePath) and PurePath(value).is_absolute():
            # A project may be moved or renamed, so only the name of a file counts.
            return PurePath(value).suffix and PurePath(value).name
        if isinstance(value, str | bytes | numbers.Number | range | PurePath | enum.Enum | None):
            return repr(value.item() if isinstance(value, np.generic) else value)
        if isinstance(value, np.dtype | ModuleType):
            return getattr(value, "__name__", None) or str(value)
        if hasattr(type(value), "__array__"):
            with contextlib.suppress(TypeError):
                array = np.asarray(value)
                return inner(array.tolist()) if array.dtype == object else _array(array)
        if depth > MAX_DEPTH or id(value) in self._open:
            return None
        is_set = isinstance(value, set | frozenset)
        self._open.add(id(value))
        self._open_sets += is_set
        try:
            return self._contents(name, value, depth, inner)
        finally:
            self._open.remove(id(value))
            self._open_sets -= is_set

    def _contents(self, name: str, value: Any, depth: int, inner: Any) -> Any:
        if isinstance(value, FunctionType | type):
            return self._reference(value, inner)
        if isinstance(value, list | tuple):
            return [inner(type(value)), *map(inner, value)]
        if isinstance(value, set | frozenset):
            return sorted(map(repr, map(inner, value)))
        if isinstance(value, Mapping) and _package(value) != "os":
            if len(value) > MAX_NAMED_KEYS or not all(isinstance(key, str) for key in value):
                return [(inner(key), inner(item)) for key, item in value.items()]
            for key, item in value.items():
                self.add(f"{name}[{key!r}]", item, depth + 1)
            return sorted(value)
        if wrapped := _wrapped(value):
            return inner(wrapped)
        kind = inner(type(value))
        if self._is_new(value):
            for key, item in _attributes(value).items():
                self.add(f"{type(value).__name__}().{key}", item, depth + 1)
        return kind

    def _reference(self, thing: Any, inner: Any) -> Any:
        is_function = isinstance(thing, FunctionType)
        module = thing.__globals__.get("__name__") if is_function else thing.__module__
        if self._is_users(module):
            if self._is_new(thing):
                self.pending.append((_name(thing), thing))
            return _name(thing)
        if is_function and hasattr(thing, "__wrapped__"):
            return inner(thing.__wrapped__)
        # A library's closure holds the arguments that made it, such as an initialiser's scale.
        return thing.__name__, list(map(inner, _closure(thing).values() if is_function else ()))

    def _function(self, function: FunctionType) -> str:
        own = _name(function)
        defaults = function.__defaults__, function.__kwdefaults__
        for name, value in (_closure(function) | {"defaults": defaults}).items():
            self.add(f"{own}: {name}", value)
        steps = [step for code in _nested(function.__code__) for step in dis.get_instructions(code)]
        words = dict.fromkeys(word for code in _nested(function.__code__) for word in code.co_names)
        scope = function.__globals__
        for step in steps:
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval in scope:
                self._add_global(scope["__name__"], step.argval, scope[step.argval], words)
            elif step.opname == "IMPORT_NAME":
                for module in self._imported(step.argval, scope.get("__package__")):
                    self._add_global("", "", module, words)
        return _text(function.__code__)

    def _add_global(self, module: str, name: str, value: Any, words: Mapping[str, Any]) -> None:
        if not isinstance(value, ModuleType):
            if self._is_new(value, (module, name)):
                self.add(f"{module}.{name}", value)
        elif self._is_users(value.__name__) and self._is_new(value, tuple(words)):
            for word in (word for word in words if word in vars(value)):
                self._add_global(value.__name__, word, vars(value)[word], words)

    def _imported(self, name: str, package: str | None) -> Iterator[ModuleType]:
        """The user's modules that an import inside a function may mean."""
        for full in filter(None, (name, package and f"{package}.{name}".rstrip("."))):
            # The function may never be called, so its import need not work.
            with contextlib.suppress(Exception):
                if self._is_users(full.partition(".")[0]):
                    yield importlib.import_module(full)

    def _is_users(self, module: str | None) -> bool:
        package = (module or "").partition(".")[0]
        if package in LIBRARIES or package in sys.stdlib_module_names or not package:
            return False
        return package in self._packages or not _is_installed(package)

    def _is_new(self, value: Any, place: Any = None) -> bool:
        is_new = (id(value), place) not in self._seen
        self._seen[id(value), place] = value
        return is_new


def _package(thing: Any) -> str:
    named = thing if isinstance(thing, FunctionType | type) else type(thing)
    return (named.__module__ or "").partition(".")[0]


@functools.cache
def _is_installed(package: str) -> bool:
    try:
        spec = importlib.util.find_spec(package)
    except ValueError:
        return False
    places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    return any({"site-packages", "dist-packages"} & set(PurePath(p).parts) for p in places if p)


def _name(thing: Any) -> str:
    return f"{thing.__module__}.{thing.__qualname__}"


def _is_written_by_hand(owner: type, name: str, member: Any) -> bool:
    """Python, dataclasses and flax add members of their own."""
    if any(name in _added_by(base) for base in owner.__mro__ if _package(base) == "flax"):
        return False
    if not name.startswith("__"):
        return not inspect.ismemberdescriptor(member) and not name.startswith("_abc_")
    function = inspect.unwrap(getattr(member, "__func__", member))
    if not isinstance(function, FunctionType) or function.__name__ != name:
        return False
    is_generated = dataclasses.is_dataclass(owner) and function.__code__.co_filename[0] == "<"
    return not is_generated or function.__code__.co_qualname.startswith(owner.__qualname__)


@functools.cache
def _added_by(base: type) -> set[str]:
    """The data that a library's class gives to each subclass."""
    members = vars(type("Empty", (base,), {}))
    return {name for name, member in members.items() if not callable(member)}


def _wrapped(value: Any) -> list[Any]:
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial | functools.partialmethod):
        return [value.func, value.args, value.keywords]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, functools.cached_property):
        return [value.func]
    # Such as staticmethod, jax.jit and functools.cache.
    found = inspect.getattr_static(value, "__wrapped__", None)
    return [] if found is None else [value.__wrapped__]


def _attributes(value: Any) -> dict[str, Any]:
    if _package(value) == "ecjax" and hasattr(value, "users_code"):
        return {"users_code": value.users_code}
    if dataclasses.is_dataclass(value):
        # A library may add fields that have defaults.
        pairs = ((field, getattr(value, field.name, None)) for field in dataclasses.fields(value))
        return {f.name: item for f, item in pairs if item is not f.default and f.name != "parent"}
    is_plain = isinstance(value, SimpleNamespace) or type(value).__name__ == "Namespace"
    if _package(value) in sys.stdlib_module_names and not is_plain:
        # Loggers, locks and files are no parameters.
        return {}
    slots = inspect.getmembers_static(type(value), inspect.ismemberdescriptor)
    held = {name: getattr(value, name, None) for name, _ in slots if not name.startswith("__")}
    held |= getattr(value, "__dict__", {})
    notes = ("_cached_spec", *(WRAPPERS_NOTES if _package(value) == "gymnasium" else ()))
    return {name: item for name, item in held.items() if not str(name).startswith(notes)}


def _closure(function: FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            found[name] = cell.cell_contents
    return found


def _array(array: np.ndarray) -> tuple[Any, ...]:
    return array.shape, array.dtype.name, hashlib.sha256(array.tobytes()).hexdigest()


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _text(code: CodeType) -> str:
    """Its source, which every Python reads alike, unless the file has been edited since."""
    codes, texts = _parsed("".join(linecache.getlines(code.co_filename)))
    if code in codes and code.co_firstlineno in texts:
        return texts[code.co_firstlineno]
    steps = (step for each in _nested(code) for step in dis.get_instructions(each))
    # A set's order differs between processes.
    shown = {CodeType: lambda c: c.co_name, frozenset: lambda s: sorted(map(repr, s))}
    return repr([(s.opname, shown.get(type(s.argval), repr)(s.argval)) for s in steps])


@functools.lru_cache(maxsize=64)
def _parsed(source: str) -> tuple[set[CodeType], dict[int, str]]:
    """A file's code objects, and the text of its functions by their first line."""
    try:
        tree = ast.parse(source)
        codes = set(_nested(compile(tree, "", "exec", dont_inherit=True)))
    except SyntaxError:
        return set(), {}
    functions = [n for n in ast.walk(tree) if isinstance(n, ast.FunctionDef | ast.Lambda)]
    for node in functions:
        if isinstance(node, ast.FunctionDef) and ast.get_docstring(node) is not None:
            node.body = node.body[1:] or [ast.Pass()]
    texts: dict[int, str] = collections.defaultdict(str)
    for node in functions:
        texts[min(n.lineno for n in (node, *getattr(node, "decorator_list", ())))] += ast.unparse(
            node
        )
    return codes, dict(texts)


def _digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
