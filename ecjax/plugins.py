"""The user's own environments and networks, given as objects or as `package.module:factory`."""

import pkgutil
import re
from collections.abc import Mapping
from typing import Any

from ecjax.config.parse import OBJECT_PREFIX
from ecjax.errors import InputError


def is_reference(name: str) -> bool:
    return name.startswith(OBJECT_PREFIX) or re.fullmatch(r"[\w.]+:[\w.]+", name) is not None


def find(name: str, objects: Mapping[str, Any]) -> Any:
    if name in objects:
        return objects[name]
    if name.startswith(OBJECT_PREFIX):
        raise InputError(
            f"{name} was a Python object, which a folder cannot hold; "
            "pass it again, as in ecjax.resume(folder, env=...)"
        )
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"cannot load {name}: {error}; write package.module:factory, with the module importable"
        ) from None
