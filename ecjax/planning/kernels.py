"""Counting the kernels and host waits in a program that XLA has compiled for a GPU."""

import re
from collections import Counter, defaultdict
from typing import NamedTuple

# These only name or arrange buffers, and launch nothing.
FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
FREE |= {"after-all", "add-dependency"}
_COMPUTATION = re.compile(r"(ENTRY )?%(\S+) \(.*\{$")
_OPCODE = re.compile(r" = .*?[\])}] ([a-z][a-z-]*)\(")
_CALLED = re.compile(r"(?:body|to_apply|_computations?)=\{?(%[^\s,}]+(?:, %[^\s,}]+)*)")


class Counts(NamedTuple):
    kernels: Counter[str]
    waits: Counter[str]
    """Times that the host must wait for the card, to learn whether a loop or a branch goes on."""


def count(text: str, scopes: tuple[str, ...] = ()) -> Counts:
    """For one call of a program, given as its optimised text.

    Each count is filed under the innermost of `scopes` (see `jax.named_scope`), or else under "".
    A branch counts as its longest side, and a loop of unknown length as one turn and one wait.
    """
    bodies: dict[str, list[str]] = defaultdict(list)
    name = entry = ""
    for line in text.splitlines():
        if header := _COMPUTATION.match(line):
            name, entry = header[2], header[2] if header[1] else entry
        elif name and line.startswith("  "):
            bodies[name].append(line)

    def walk(name: str, outer: str, times: int) -> Counts:
        found = Counts(Counter(), Counter())
        for line in bodies[name]:
            opcode, scope = _first(_OPCODE, line), _scope(line, scopes) or outer
            if opcode not in ("while", "conditional", "call"):
                found.kernels[scope] += times * (
                    opcode not in FREE and not opcode.endswith("-done")
                )
                continue
            turns = _first(r'"known_trip_count":\{"n":"(\d+)"', line)
            if opcode != "call" and not turns:
                found.waits[scope] += times
                test = walk(_first(r"condition=%([^\s,]+)", line), scope, times)
                found.kernels.update(test.kernels)
            called = (n.strip(" %") for names in _CALLED.findall(line) for n in names.split(","))
            sides = [walk(name, scope, times * int(turns or 1)) for name in called]
            for total, part in zip(found, max(sides, key=lambda c: c.kernels.total()), strict=True):
                total.update(part)
        return found

    return walk(entry, "", 1)


def _scope(line: str, scopes: tuple[str, ...]) -> str:
    words = re.findall(r"\w+", _first(r'op_name="([^"]*)"', line))
    return next((word for word in reversed(words) if word in scopes), "")


def _first(pattern: str | re.Pattern[str], line: str) -> str:
    return found[1] if (found := re.search(pattern, line)) else ""
