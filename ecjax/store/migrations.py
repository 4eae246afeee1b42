"""From each earlier format of sweep.json to the next.

A folder is migrated in memory whenever it is read, and on disk only once a sweep goes on in it.
"""

import re
from collections.abc import Callable
from typing import Any

FORMAT = 2
Content = dict[str, Any]


def _from_1(content: Content) -> Content:
    """Format 1 kept no record of the command, the user's code, x64 or the files that it wrote.

    Its checkpoints hold their own replay. They are read as they are, until newer ones replace them.
    """
    unknown: Content = {"given": None, "code": {}, "x64": None}
    return content | unknown | {"first_format": 1, "launches": content["sittings"]}


STEPS: dict[int, Callable[[Content], Content]] = {1: _from_1}


def array_name(saved: str) -> str:
    """Today's name for an array of a checkpoint. No former name has been given a new meaning."""
    return re.sub(r"^tally\.", "counts.", saved)


def migrated(content: Content) -> Content:
    for version in range(content["format"], FORMAT):
        content = STEPS[version](content) | {"format": version + 1}
    return content
