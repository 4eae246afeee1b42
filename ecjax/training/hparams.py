"""Hyperparameters: the settings that are traced and vmapped, as arrays."""

from collections.abc import Mapping
from typing import Any, Literal, get_args, get_origin

import numpy as np

from ecjax import plugins
from ecjax.agents import CRITERIA, Criterion, Definition
from ecjax.config.declaring import Setting
from ecjax.config.settings import SETTINGS
from ecjax.envs import Env, Spec

HParams = dict[str, Any]
"""One run's, by the settings' names. A feature that is off has no entry, and costs nothing."""

Signature = tuple[tuple[str, tuple[int, ...], str], ...]
"""Their names, shapes and types, which runs must share to be vmapped together."""

NOISE, TEST_NOISE = "the noise", "the test noise"
AS_TRAINED = -1.0
"""As the test noise: the noise of training, whatever its form."""
_OF_THE_NOISE = ("criterion", "alpha", "sigma", "base_policy", "test_alpha", "test_sigma")
_DTYPES = {float: np.float32, int: np.int32, bool: np.bool_}


def hparams_of(
    definition: Definition, settings: Mapping[str, Any], spec: Spec, env: Env | None
) -> HParams:
    """`env` may be left out where only the policy is wanted."""
    found = {
        name: _as_array(setting, value)
        for name, setting in definition.all_settings.items()
        if setting.is_traced and name not in _OF_THE_NOISE
        # One that does not apply takes its default, so that it parts no runs.
        if (value := settings.get(name, setting.default)) or not setting.off_at_zero
    }
    found |= {name: np.asarray(v, np.float32) for name, v in _noise(settings, spec, env).items()}
    found |= env.hparams if env else {}
    costly = CRITERIA[definition.costly_criterion or "baseline"]
    flags = zip(Criterion._fields, CRITERIA[settings["criterion"]], costly, strict=True)
    return found | {f"its {name}": np.asarray(on) for name, on, apart in flags if on or not apart}


def criterion_of(hparams: HParams) -> Criterion:
    return Criterion(*(hparams.get(f"its {name}", False) for name in Criterion._fields))


def signature(hparams: HParams) -> Signature:
    return tuple((name, value.shape, value.dtype.name) for name, value in sorted(hparams.items()))


def _as_array(setting: Setting, value: Any) -> np.ndarray:
    if get_origin(setting.allowed) is Literal:
        return np.asarray(get_args(setting.allowed).index(value), np.int32)
    return np.asarray(value, _DTYPES[type(setting.default)])


def _noise(settings: Mapping[str, Any], spec: Spec, env: Env | None) -> dict[str, Any]:
    kind = "sigma" if spec.num_actions is None else "alpha"
    level = settings.get(kind, SETTINGS[kind].default)
    found = {TEST_NOISE: settings[f"test_{kind}"]}
    if level == "map":
        found[NOISE] = env and env.alpha_map
    elif not plugins.is_reference(level):
        found[NOISE] = level if kind == "alpha" else np.broadcast_to(level, spec.action_size)
    if isinstance(shares := settings.get("base_policy"), tuple):
        found["base_policy"] = np.divide(shares, sum(shares))
    return found
