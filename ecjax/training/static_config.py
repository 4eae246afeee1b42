"""What the runs of one compiled program share, and how each gets its agent and replay from it."""

import functools
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from ecjax import layers, normalizer, platforms, replay
from ecjax.agents import Agent, Definition, Network, Setup, Transition
from ecjax.agents.base import PerState
from ecjax.config.settings import Static
from ecjax.envs import Spec, parts
from ecjax.errors import suggest
from ecjax.exploration import Action
from ecjax.network_adapters import PureNetwork, adapt
from ecjax.training import optimizers, user_code
from ecjax.training.hparams import NOISE, HParams, criterion_of


@dataclass(frozen=True)
class StaticConfig:
    definition: Definition
    settings: Static
    own_settings: tuple[tuple[str, Any], ...]
    """The agent's, less the traced ones."""
    spec: Spec
    user: user_code.UserCode
    asked_for: set[str] = field(default_factory=set, compare=False)
    """The settings that the agent has read so far."""

    @property
    def has_replay(self) -> bool:
        return self.definition.learns_from == "replay"

    @property
    def steps_per_cycle(self) -> int:
        return self.settings.num_envs * self.settings.rollout

    @property
    def steps_per_update(self) -> Fraction:
        if not self.has_replay:
            return Fraction(self.steps_per_cycle)
        return Fraction(self.settings.update_every).limit_denominator(64)

    @property
    def unrolled_cycles(self) -> int:
        """For an accelerator: short cycles share the kernels of a loop's counting and copying."""
        return self.definition.unroll if self.settings.rollout == 1 else 1

    def testing(self, episodes: int) -> "StaticConfig":
        """The same, with tests of this many episodes."""
        settings: Any = self.settings
        return replace(self, settings=replace(settings, test_episodes=episodes))

    def precision(self) -> AbstractContextManager[Any]:
        """Trace the networks inside this."""
        name, accelerated = self.settings.precision, platforms.accelerated.value
        if accelerated is None:
            accelerated = jax.default_backend() != "cpu"
        # To JAX, "bfloat16" names a device's default, which on a GPU is TensorFloat-32.
        is_half = name == "bfloat16" and accelerated
        return jax.default_matmul_precision(layers.BFLOAT16 if is_half else name)

    def example_obs(self, count: int = 1) -> Array:
        return jnp.zeros((count, *self.spec.obs_shape), self.spec.obs_dtype)

    def example_transition(self) -> Transition:
        struct: Any = jax.ShapeDtypeStruct
        obs = struct(self.spec.obs_shape, self.spec.obs_dtype)
        if self.spec.num_actions is None:
            vector = struct((self.spec.action_size,), jnp.float32)
            action = Action(vector, vector)
        else:
            action = Action(struct((), jnp.int32), struct((), jnp.int32), struct((), bool))
        return Transition(obs, action, struct((), jnp.float32), struct((), bool), obs)

    def noise(self, hparams: HParams) -> PerState:
        if function := self.user.alpha or self.user.sigma:
            return function
        level = hparams[NOISE]
        is_map = self.spec.num_actions is not None and level.ndim
        return (lambda obs: jnp.asarray(level)[obs]) if is_map else level

    def base_policy(self, hparams: HParams) -> PerState | None:
        return self.user.base_policy or hparams.get("base_policy")

    def agent(
        self, hparams: HParams, moments: normalizer.Moments | None, step: Array | None = None
    ) -> Agent:
        """One run's. Call it inside vmap, with that run's hyperparameters.

        `step` sets the learning rates, if they have a schedule.
        """
        own = self.definition.all_settings.items()
        values: dict[str, Any] = {name: None for name, setting in own if setting.off_at_zero}
        values |= vars(self.settings) | dict(self.own_settings) | hparams
        setup = Setup(
            self.spec,
            _Attributes(values, self.asked_for),
            criterion_of(hparams),
            self.noise(hparams),
            self.base_policy(hparams),
            self.steps_per_update,
            functools.partial(self._network, moments),
            functools.partial(self._optimizer, hparams, step),
        )
        return self.definition.build(setup)

    def replay(self, hparams: HParams) -> replay.Replay:
        """One run's buffer. Call it inside vmap, with that run's hyperparameters."""
        example, settings = self.example_transition(), self.settings
        if self.spec.family == "atari":
            buffer = replay.frame_replay(example, settings.replay_size, settings.num_envs)
        else:
            buffer = replay.uniform_replay(example, settings.replay_size)
        if settings.n_step > 1:
            buffer = replay.n_step_replay(
                buffer, settings.n_step, hparams["gamma"], settings.num_envs
            )
        if settings.prioritized:
            exponents = hparams["priority_exponent"], hparams["importance_exponent"]
            buffer = replay.prioritized_replay(buffer, *exponents)
        return buffer

    def _optimizer(
        self, hparams: HParams, step: Array | None, rate: Any
    ) -> optax.GradientTransformation:
        self.asked_for.update(optimizers.SETTINGS)
        if step is not None:
            rate = rate * optimizers.share_of_rate(self.settings.rate_schedule, hparams, step)
        given = self.user.optimizer
        return optimizers.make(given.found if given else None, hparams, rate)

    def _network(
        self, moments: normalizer.Moments | None, default: Network, setting: str = "network"
    ) -> PureNetwork:
        self.asked_for.update((setting, "normalize_obs"))
        given = self.user._asdict().get(setting)
        network, encode = (
            adapt(given.found if given else default),
            functools.partial(self._encode, moments),
        )

        def init(key: Array, obs: Array, *rest: Array) -> Any:
            if given:
                user_code.check_outputs(given.name, network, adapt(default), encode(obs), *rest)
            return network.init(key, encode(obs), *rest)

        return PureNetwork(
            init,
            lambda variables, obs, *rest: network.apply(variables, encode(obs), *rest),
            lambda variables, key, obs, *rest: network.train(variables, key, encode(obs), *rest),
        )

    def _encode(self, moments: normalizer.Moments | None, obs: Array) -> Any:
        """What networks see: floats, with images as `[B, H, W, C]`."""
        if self.spec.obs_parts:
            scaled = (
                None if moments is None else normalizer.normalize(moments, self.spec.numbers(obs))
            )
            return parts.encode(self.spec.obs_parts, obs, scaled)
        if self.spec.num_states is not None:
            return jax.nn.one_hot(obs, self.spec.num_states, dtype=jnp.float32)
        if moments is not None:
            return self.spec.channels_last(normalizer.normalize(moments, obs.astype(jnp.float32)))
        obs = self.spec.channels_last(obs)
        is_pixels = self.spec.obs_dtype == "uint8" and self.spec.image_side
        return obs.astype(jnp.float32) / 255 if is_pixels else obs.astype(jnp.float32)


class _Attributes:
    """Notes which of them are read."""

    def __init__(self, values: Mapping[str, Any], read: set[str]) -> None:
        self._values, self._read = values, read

    def __getattr__(self, name: str) -> Any:
        if name not in self._values:
            fix = suggest(name, self._values, "declare it in the definition's `settings`")
            raise AttributeError(f"the agent has no setting {name}; {fix}")
        self._read.add(name)
        return self._values[name]
