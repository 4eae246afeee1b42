"""From each earlier format of sweep.json to the next.

A folder is migrated in memory whenever it is read, and on disk only once a sweep goes on in it.
"""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

FORMAT = 3
SINCE_FORMAT_3 = (
    "train_length",
    "test_length",
    "terminations",
    "noisy_return",
    "noisy_length",
    "noisy_episodes",
)
WIDENED = ("counts.open_sums", "counts.recent_sums", "counts.totals.sums")
"""Arrays whose last axis has grown. What an older checkpoint did not count is unknown."""
Content = dict[str, Any]


def _from_1(content: Content) -> Content:
    """Format 1 kept no record of the command, the user's code, x64 or the files that it wrote.

    Its checkpoints hold their own replay. They are read as they are, until newer ones replace them.
    """
    unknown: Content = {"given": None, "code": {}, "x64": None}
    return (
        content
        | unknown
        | {"first_format": 1, "launches": content["sittings"]}
        | _agents_of_1(content["variants"])
    )


def _agents_of_1(variants: list[Content]) -> Content:
    """What format 1 left to the code: which settings were an agent's own, and how they count."""
    plain = "actor_learning_rate tau weight_penalty step_decay smoothing_clip trace_decay"
    own: Content = {name: {} for name in [*plain.split(), "target_every", "epochs", "loss"]}
    off = {"smoothing": 0.0, "actor_period": 1}
    off |= dict.fromkeys(("dueling", "twin_critics", "action_at_input"), False)
    own |= {name: {"default": value, "add_on": True} for name, value in off.items()}
    own |= {name: {"criterion": "surrogate"} for name in ("surrogate_label", "surrogate_form")}
    own["noise_samples"] = {"criterion": "expected"}

    def values_noise(variant: Content) -> bool:
        is_multi_step = variant.get("n_step", 1) > 1 or variant.get("trace_decay", 0) > 0
        return variant.get("smoothing", 0) > 0 or (is_multi_step and not variant.get("cut_returns"))

    return {"agent_settings": own, "noisy_targets": list(map(values_noise, variants))}


def _from_2(content: Content) -> Content:
    """Only the checkpoints differ: see `arrays`."""
    return content


STEPS: dict[int, Callable[[Content], Content]] = {1: _from_1, 2: _from_2}


def arrays(saved: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """A checkpoint's state as it is laid out today. Formats 1 and 2 summed only the return."""
    found = {_array_name(name): array for name, array in saved.items()}
    if "counts.open_returns" in found:
        for kind in ("open", "recent"):
            found[f"counts.{kind}_sums"] = found.pop(f"counts.{kind}_returns")[..., None]
        found["counts.totals.sums"] = np.full((*found["counts.filled"].shape, 1), np.nan, "f")
    return found


def _array_name(saved: str) -> str:
    """Today's name for an array of a checkpoint. No former name has been given a new meaning."""
    summed = re.sub(r"^tally\.totals\.(?=(loss|mean_q)$)", "tally.totals.metrics.", saved)
    return re.sub(r"^tally\.", "counts.", summed)


def migrated(content: Content) -> Content:
    for version in range(content["format"], FORMAT):
        content = STEPS[version](content) | {"format": version + 1}
    return content
