"""The settings that are traced and vmapped, as arrays."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ecjax import plugins
from ecjax.agents import CRITERIA, Criterion
from ecjax.config.settings import Traced, section_of
from ecjax.envs import Env, Spec
from ecjax.planning.plan import Variant

HParams = dict[str, Any]
"""One run's numbers. A feature that is off has no entry, and is left out of the program."""

PLAIN = (
    "gamma",
    "learning_rate",
    "actor_learning_rate",
    "adam_eps",
    "tau",
    "weight_penalty",
    "smoothing_clip",
    "trace_decay",
    "priority_exponent",
    "importance_exponent",
    "explore_steps",
    "explore_final",
)
OFF_AT_ZERO = ("max_grad_norm", "step_decay", "smoothing")
# Runs that need no draws, or no second table, should not pay for their neighbours'.
COSTLY_FLAGS = {"ddpg": "values_noise", "td3": "values_noise", "tabular": "labels_chosen"}


def hparams_of(settings: dict[str, Any], spec: Spec, env: Env | None) -> HParams:
    """`env` may be left out where only the policy is wanted."""
    given: Traced = section_of(Traced, settings)
    floats = {name: getattr(given, name) for name in PLAIN}
    floats |= {name: value for name in OFF_AT_ZERO if (value := getattr(given, name))}
    floats |= env.hparams if env else {}
    is_discrete = spec.num_actions is not None
    floats["test_noise"] = given.test_alpha if is_discrete else given.test_sigma
    level = given.alpha if is_discrete else given.sigma
    if level == "map":
        floats["noise"] = env and env.alpha_map
    elif not plugins.is_reference(level):
        floats["noise"] = level if is_discrete else np.broadcast_to(level, len(spec.action_low))
    if isinstance(given.base_policy, tuple):
        floats["base_policy"] = np.divide(given.base_policy, sum(given.base_policy))

    costly = COSTLY_FLAGS.get(settings["agent"])
    flags = {
        n: flag for n, flag in CRITERIA[given.criterion]._asdict().items() if flag or n != costly
    }
    flags |= {"label_greedy": given.surrogate_label == "greedy", "cut_returns": given.cut_returns}
    return (
        {name: np.asarray(value, np.float32) for name, value in floats.items()}
        | {name: np.asarray(flag, bool) for name, flag in flags.items()}
        | {"warmup_steps": np.asarray(given.warmup_steps, np.int32)}
    )


def stacked_hparams(variants: Sequence[Variant]) -> HParams:
    """The numbers of a block, which has one variant per run."""
    each = [hparams_of(v.settings, v.env.spec, v.env) for v in variants]
    return jax.tree.map(lambda *values: np.stack(values), *each)


def criterion_of(hparams: HParams) -> Criterion:
    return Criterion(*(hparams.get(name, False) for name in Criterion._fields))
