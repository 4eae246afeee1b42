"""The user's own tasks, agents, networks and functions, as objects or as `package.module:name`."""

import pkgutil
import re
from collections.abc import Mapping
from typing import Any

from ecjax.config.parse import OBJECT_PREFIX
from ecjax.config.values import REFERENCE
from ecjax.errors import InputError, trying


def is_reference(value: Any) -> bool:
    return isinstance(value, str) and re.match(REFERENCE, value) is not None


def find(name: str, objects: Mapping[str, Any]) -> Any:
    if name in objects:
        return objects[name]
    if name.startswith(OBJECT_PREFIX):
        raise InputError(
            f"{name} was a Python object, which a folder cannot hold; "
            "pass it again, as in ecjax.resume(folder, env=...) or agent=..."
        )
    with trying(name):
        try:
            return pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            raise InputError(
                f"cannot load {name}: {error}; write package.module:factory, with the module "
                "importable"
            ) from None
