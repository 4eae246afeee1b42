"""How an agent describes itself to a sweep, and what the sweep gives it in return."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from fractions import Fraction
from typing import Any, Literal

import optax
from jax import Array

from ecjax.agents import base
from ecjax.agents.base import Agent, Criterion, PerState
from ecjax.config.declaring import Setting
from ecjax.config.settings import SETTINGS
from ecjax.envs import Spec
from ecjax.exploration import Action
from ecjax.network_adapters import PureNetwork

Values = Mapping[str, Any]


@dataclass(frozen=True)
class Setup:
    """One run's ingredients. A sweep makes it inside `vmap`, so its floats are traced."""

    spec: Spec
    """The task's `obs_shape` and its `num_actions`, or else its `action_size`."""
    settings: Any
    """The agent's own settings and the shared ones, as attributes."""
    criterion: Criterion
    noise: PerState
    """α or σ."""
    base_policy: PerState | None
    steps_per_update: Fraction
    network: Callable[..., PureNetwork]
    """`network(default, setting="network")` is the user's network if that setting gives one, or
    else `default`. Either way it takes raw observations, which it encodes and normalises."""
    optimizer: Callable[..., optax.GradientTransformation]
    """`optimizer(learning_rate)` is the sweep's optimiser, with its schedule and clipping."""

    def target_noise(self, obs: Array) -> tuple[Any, ...]:
        """What the criterion's bootstrap assumes in these states: (α, π0), or (σ,)."""
        level = self.criterion.target_noise(base.at(self.noise, obs))
        return (level, base.at(self.base_policy, obs)) if self.spec.num_actions else (level,)

    def acting(self, policy: Callable[[Any, Array], Array]) -> Callable[..., Action]:
        """The usual `act`, which explores around `policy(state, obs)` and then adds the noise."""

        def act(state: Any, obs: Array, key: Array, *args: Any, **explore: Any) -> Action:
            best = policy(state, obs)
            if (count := self.spec.num_actions) is None:
                return base.act_continuous(key, obs, best, self.noise, *args, **explore)
            noise = self.noise, self.base_policy
            return base.act_discrete(key, obs, best, count, *noise, *args, **explore)

        return act


@dataclass(frozen=True, eq=False)
class Definition:
    """All that a sweep knows of an agent."""

    name: str
    build: Callable[..., Agent]
    """`build(setup)` gives one run's pure functions."""
    _: KW_ONLY
    actions: Literal["discrete", "continuous"]
    """Continuous ones lie in [−1, 1]."""
    learns_from: Literal["replay", "rollouts"] = "replay"
    """`update` gets a batch `[B]` from replay, or the rollout just played, `[T, envs]`."""
    settings: Mapping[str, Setting] = field(default_factory=dict)
    """Its own, beside the shared ones."""
    defaults: Values = field(default_factory=dict)
    """For any setting. A `Rule` works its value out from the others."""
    family_defaults: Mapping[str, Values] = field(default_factory=dict)
    """Likewise, for the tasks of one family: vector, image, body, atari or grid."""
    metrics: tuple[str, ...] = ("loss", "mean_q")
    """The scalars that `update` reports. Each is a column of metrics.csv."""
    weights: tuple[str, ...] = ()
    """The fields of its state that `init_from` fills. A field `target_<name>` gets a copy."""
    is_tabular: bool = False
    """It needs numbered states, and has no networks."""
    check: Callable[[Values], None] = lambda settings: None
    """Raises `InputError` for settings that do not go together."""
    is_multi_step: Callable[[Values], bool] = lambda settings: False
    """Whether it makes multi-step returns itself, and so reads `cut_returns`."""
    has_noisy_target: Callable[[Values], bool] = lambda settings: False
    """Whether even its baseline values some noise. Tables mark that."""
    costly_criterion: Literal["expected", "surrogate"] | None = None
    """Its runs are compiled apart. For the others its flag in `Criterion` is a plain `False`."""
    unroll: int = 1
    """One-step rollouts per turn of an accelerator's loop. More than 1 is safe only if the next
    action depends on the whole update, which keeps them in order."""

    def derive(
        self,
        name: str,
        build: Callable[..., Agent],
        *,
        settings: Mapping[str, Setting] | None = None,
        defaults: Values | None = None,
        metrics: tuple[str, ...] = (),
    ) -> "Definition":
        """An agent like this one, with more settings and metrics. Its `defaults` always win."""
        families = {
            family: {key: value for key, value in values.items() if key not in (defaults or {})}
            for family, values in self.family_defaults.items()
        }
        return dataclasses.replace(
            self,
            name=name,
            build=build,
            settings={**self.settings, **(settings or {})},
            defaults={**self.defaults, **(defaults or {})},
            family_defaults=families,
            metrics=(*self.metrics, *metrics),
        )

    @functools.cached_property
    def all_settings(self) -> dict[str, Setting]:
        return SETTINGS | dict(self.settings)

    @property
    def users_code(self) -> list[Any]:
        """For fingerprints, which must outlast a change to ecjax's own agents and defaults."""
        return [] if getattr(self.build, "__module__", "").startswith("ecjax.") else [self.build]

    @property
    def __name__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"Definition({self.name!r})"
