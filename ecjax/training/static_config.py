"""How settings become an agent and its replay: a static recipe that numbers are traced through."""

import functools
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from ecjax import agents, layers, networks, normalizer, platforms, replay
from ecjax.agents import Agent, Network, Transition
from ecjax.agents.base import PerState
from ecjax.config.settings import REPLAYING, Static, section_of
from ecjax.envs import Spec
from ecjax.exploration import Action
from ecjax.training import user_code
from ecjax.training.hparams import HParams, criterion_of


@dataclass(frozen=True)
class StaticConfig:
    agent: str
    settings: Static
    spec: Spec
    user: user_code.UserCode

    @property
    def steps_per_cycle(self) -> int:
        return self.settings.num_envs * self.settings.rollout

    @property
    def steps_per_update(self) -> Fraction:
        if self.agent not in REPLAYING:
            return Fraction(self.steps_per_cycle)
        return Fraction(self.settings.update_every).limit_denominator(64)

    @property
    def descents_per_update(self) -> int:
        batches = self.steps_per_cycle // self.settings.batch_size
        return self.settings.epochs * batches if self.agent == "pqn" else 1

    @property
    def unrolled_cycles(self) -> int:
        """For an accelerator: short cycles share the kernels of a loop's counting and copying.

        That is safe where the next action depends on the whole update, which keeps them in order.
        """
        return {"tabular": 8, "ddqn": 2}.get(self.agent, 1) if self.settings.rollout == 1 else 1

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
            vector = struct((len(self.spec.action_low),), jnp.float32)
            action = Action(vector, vector)
        else:
            action = Action(struct((), jnp.int32), struct((), jnp.int32), struct((), bool))
        return Transition(obs, action, struct((), jnp.float32), struct((), bool), obs)

    def noise(self, hparams: HParams) -> PerState:
        if function := self.user.alpha or self.user.sigma:
            return function
        level = hparams["noise"]
        is_map = self.spec.num_actions is not None and level.ndim
        return (lambda obs: jnp.asarray(level)[obs]) if is_map else level

    def base_policy(self, hparams: HParams) -> PerState | None:
        return self.user.base_policy or hparams.get("base_policy")

    def build(self, hparams: HParams, moments: normalizer.Moments | None) -> Agent:
        """One run's agent. Call it inside vmap, with that run's numbers."""
        common: dict[str, Any] = {"criterion": criterion_of(hparams), "gamma": hparams["gamma"]}
        encoded = functools.partial(_encoded, functools.partial(self._encode, moments))
        shapes, optimizer = self.settings, _adam(hparams, hparams["learning_rate"])
        if self.spec.num_actions is None:
            actor, critic = self._actor_and_critic()
            return agents.ddpg(
                encoded(actor),
                encoded(critic),
                _adam(hparams, hparams["actor_learning_rate"]),
                optimizer,
                sigma=self.noise(hparams),
                tau=hparams["tau"],
                weight_penalty=hparams["weight_penalty"],
                num_samples=shapes.noise_samples,
                twin_critics=shapes.twin_critics,
                actor_period=shapes.actor_period,
                smoothing=hparams.get("smoothing"),
                smoothing_clip=hparams["smoothing_clip"],
                **common,
            )

        common |= {"alpha": self.noise(hparams), "base_policy": self.base_policy(hparams)}
        if self.agent == "tabular":
            assert self.spec.num_states is not None
            return agents.tabular(
                self.spec.num_states,
                self.spec.num_actions,
                step_size=hparams["learning_rate"],
                step_decay=hparams.get("step_decay"),
                naive=shapes.surrogate_form == "naive",
                **common,
            )

        network = encoded(self._q_network())
        common["loss"] = optax.huber_loss if shapes.loss == "huber" else jnp.square
        common["label_greedy"] = hparams["label_greedy"]
        if self.agent == "ddqn":
            period = shapes.target_every / self.steps_per_update
            return agents.ddqn(network, optimizer, target_period=period, **common)
        return agents.pqn(
            network,
            optimizer,
            trace_decay=hparams["trace_decay"],
            cut_returns=hparams["cut_returns"],
            epochs=shapes.epochs,
            batch_size=shapes.batch_size,
            **common,
        )

    def replay(self, hparams: HParams) -> replay.Replay:
        """One run's buffer. Call it inside vmap, with that run's numbers."""
        example, shapes = self.example_transition(), self.settings
        if self.spec.family == "atari":
            buffer = replay.frame_replay(example, shapes.replay_size, shapes.num_envs)
        else:
            buffer = replay.uniform_replay(example, shapes.replay_size)
        if shapes.n_step > 1:
            buffer = replay.n_step_replay(buffer, shapes.n_step, hparams["gamma"], shapes.num_envs)
        if shapes.prioritized:
            exponents = hparams["priority_exponent"], hparams["importance_exponent"]
            buffer = replay.prioritized_replay(buffer, *exponents)
        return buffer

    def check_user_code(self) -> None:
        self.user.check(self.spec, functools.partial(self._encode, None))

    def _q_network(self) -> Network:
        if self.user.network:
            return self.user.network.found
        assert self.spec.num_actions is not None
        conv_norm = self.settings.layer_norm and self.agent == "pqn"
        return networks.QNetwork(
            self.spec.num_actions, *self._layers(), conv_norm, self.settings.dueling
        )

    def _actor_and_critic(self) -> tuple[Network, Network]:
        actor, critic = self.user.actor_network, self.user.critic_network
        at_input = self.settings.action_at_input
        return (
            actor.found if actor else networks.Actor(len(self.spec.action_low), *self._layers()),
            critic.found if critic else networks.Critic(*self._layers(), at_input),
        )

    def _layers(self) -> tuple[Any, Any, bool]:
        return self.settings.hidden, self.settings.conv, self.settings.layer_norm

    def _encode(self, moments: normalizer.Moments | None, obs: Array) -> Array:
        """What networks see: floats, with images as `[B, H, W, C]`."""
        if self.spec.num_states is not None:
            return jax.nn.one_hot(obs, self.spec.num_states, dtype=jnp.float32)
        if moments is not None:
            return self.spec.channels_last(normalizer.normalize(moments, obs.astype(jnp.float32)))
        obs = self.spec.channels_last(obs)
        is_pixels = self.spec.obs_dtype == "uint8" and self.spec.image_side
        return obs.astype(jnp.float32) / 255 if is_pixels else obs.astype(jnp.float32)


class RecipeBook:
    """Makes the recipes of one sweep, loading each piece of the user's code once."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        self._load = functools.cache(functools.partial(user_code.load, objects))

    def static(self, settings: dict[str, Any], spec: Spec) -> StaticConfig:
        pieces = (self._load(role, settings.get(role), spec) for role in user_code.UserCode._fields)
        return StaticConfig(
            settings["agent"], section_of(Static, settings), spec, user_code.UserCode(*pieces)
        )


class _Encoded(NamedTuple):
    init: Callable[..., Any]
    apply: Callable[..., Any]


def _encoded(encode: Callable[[Array], Array], network: Network) -> Network:
    return _Encoded(
        lambda key, obs, *rest: network.init(key, encode(obs), *rest),
        lambda params, obs, *rest: network.apply(params, encode(obs), *rest),
    )


def _adam(hparams: HParams, learning_rate: Array) -> optax.GradientTransformation:
    adam = optax.adam(learning_rate, eps=hparams["adam_eps"])
    if "max_grad_norm" not in hparams:
        return adam
    limit = hparams["max_grad_norm"]

    def clip(grad: Array, _: Any) -> Array:
        return grad * (limit / jnp.maximum(jnp.sqrt(jnp.sum(grad**2)), limit))

    return optax.chain(optax.stateless_with_tree_map(clip), adam)
