"""How settings become an agent: a static recipe, and the numbers that are traced through it."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from ecjax import agents, networks, normalizer, plugins
from ecjax.agents import Agent, Criterion, Network
from ecjax.config.settings import Numbers, Shapes, section_of
from ecjax.envs import Spec
from ecjax.errors import InputError

Traced = dict[str, Any]
"""One run's numbers. A feature that is off has no entry, and is left out of the program."""

PLAIN_NUMBERS = (
    "gamma",
    "learning_rate",
    "actor_learning_rate",
    "adam_eps",
    "tau",
    "weight_penalty",
    "explore_steps",
    "explore_final",
)


def traced_numbers(settings: dict[str, Any], spec: Spec, alpha_map: np.ndarray | None) -> Traced:
    given: Numbers = section_of(Numbers, settings)
    floats = {name: getattr(given, name) for name in PLAIN_NUMBERS}
    floats |= {n: getattr(given, n) for n in ("max_grad_norm", "step_decay") if getattr(given, n)}
    if spec.num_actions is None:
        floats["noise"] = np.broadcast_to(given.sigma, len(spec.action_low))
        floats["test_noise"] = given.test_sigma
    else:
        floats["noise"] = alpha_map if given.alpha == "map" else given.alpha
        floats["test_noise"] = given.test_alpha
    if given.base_policy is not None:
        floats["base_policy"] = np.divide(given.base_policy, sum(given.base_policy))

    flags = agents.CRITERIA[given.criterion]._asdict()
    # Runs that need no draws, or no second table, should not pay for their neighbours'.
    costly = {"ddpg": "values_noise", "tabular": "labels_chosen"}.get(settings["agent"])
    flags = {name: flag for name, flag in flags.items() if flag or name != costly}
    flags["label_greedy"] = given.surrogate_label == "greedy"
    return (
        {name: np.asarray(value, np.float32) for name, value in floats.items()}
        | {name: np.asarray(flag, bool) for name, flag in flags.items()}
        | {"warmup_steps": np.asarray(given.warmup_steps, np.int32)}
    )


@dataclass(frozen=True, eq=False)
class UserNetwork:
    """Compared by identity, since a user's module need not be hashable."""

    name: str
    module: Network


@dataclass(frozen=True)
class Recipe:
    agent: str
    shapes: Shapes
    spec: Spec
    network: UserNetwork | None
    actor_network: UserNetwork | None
    critic_network: UserNetwork | None

    @property
    def steps_per_cycle(self) -> int:
        return self.shapes.num_envs * self.shapes.rollout

    @property
    def steps_per_update(self) -> Fraction:
        if self.agent == "tabular":
            return Fraction(self.steps_per_cycle)
        return Fraction(self.shapes.update_every).limit_denominator(64)

    def example_obs(self, count: int = 1) -> Array:
        return jnp.zeros((count, *self.spec.obs_shape), self.spec.obs_dtype)

    def build(self, numbers: Traced, moments: normalizer.Moments | None) -> Agent:
        """One run's agent. Call it inside vmap, with that run's numbers."""
        criterion = Criterion(*(numbers.get(name, False) for name in Criterion._fields))
        common = {"criterion": criterion, "gamma": numbers["gamma"]}
        encoded = functools.partial(_encoded, functools.partial(self._encode, moments))
        shapes, noise = self.shapes, numbers["noise"]
        if self.spec.num_actions is None:
            actor, critic = self._actor_and_critic()
            return agents.ddpg(
                encoded(actor),
                encoded(critic),
                _adam(numbers, numbers["actor_learning_rate"]),
                _adam(numbers, numbers["learning_rate"]),
                sigma=noise,
                tau=numbers["tau"],
                weight_penalty=numbers["weight_penalty"],
                num_samples=shapes.noise_samples,
                **common,
            )

        common["alpha"] = (lambda obs: jnp.asarray(noise)[obs]) if noise.ndim else noise
        common["base_policy"] = numbers.get("base_policy")
        if self.agent == "ddqn":
            return agents.ddqn(
                encoded(self._q_network()),
                _adam(numbers, numbers["learning_rate"]),
                target_period=shapes.target_every / self.steps_per_update,
                loss=optax.huber_loss if shapes.loss == "huber" else jnp.square,
                label_greedy=numbers["label_greedy"],
                **common,
            )
        assert self.spec.num_states is not None
        return agents.tabular(
            self.spec.num_states,
            self.spec.num_actions,
            step_size=numbers["learning_rate"],
            step_decay=numbers.get("step_decay"),
            naive=shapes.surrogate_form == "naive",
            **common,
        )

    def check_user_networks(self) -> None:
        obs = jax.eval_shape(lambda: self._encode(None, self.example_obs(2)))
        action = jax.ShapeDtypeStruct((2, len(self.spec.action_low)), jnp.float32)
        _check_output(self.network, (2, self.spec.num_actions), obs)
        _check_output(self.actor_network, action.shape, obs)
        _check_output(self.critic_network, (2,), obs, action)

    def _q_network(self) -> Network:
        if self.network:
            return self.network.module
        assert self.spec.num_actions is not None
        return networks.QNetwork(self.spec.num_actions, *self._layers())

    def _actor_and_critic(self) -> tuple[Network, Network]:
        actor: Network = networks.Actor(len(self.spec.action_low), *self._layers())
        critic: Network = networks.Critic(*self._layers())
        return (
            self.actor_network.module if self.actor_network else actor,
            self.critic_network.module if self.critic_network else critic,
        )

    def _layers(self) -> tuple[Any, Any, bool]:
        return self.shapes.hidden, self.shapes.conv, self.shapes.layer_norm

    def _encode(self, moments: normalizer.Moments | None, obs: Array) -> Array:
        """What networks see: floats, with images as `[B, H, W, C]`."""
        if self.spec.num_states is not None:
            return jax.nn.one_hot(obs, self.spec.num_states, dtype=jnp.float32)
        if moments is not None:
            return normalizer.normalize(moments, obs.astype(jnp.float32))
        if self.spec.family == "atari":
            obs = jnp.moveaxis(obs, 1, -1)
        is_pixels = self.spec.obs_dtype == "uint8" and self.spec.image_side
        return obs.astype(jnp.float32) / 255 if is_pixels else obs.astype(jnp.float32)


class RecipeBook:
    """Makes the recipes of one sweep, loading each of the user's networks once."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        self._objects = objects
        self._load = functools.cache(self._load_network)

    def recipe(self, settings: dict[str, Any], spec: Spec) -> Recipe:
        outputs = spec.num_actions or len(spec.action_low)
        names = (settings.get(role) for role in ("network", "actor_network", "critic_network"))
        own = (self._load(name, outputs) if name else None for name in names)
        return Recipe(settings["agent"], section_of(Shapes, settings), spec, *own)

    def _load_network(self, name: str, outputs: int) -> UserNetwork:
        found = plugins.find(name, self._objects)
        is_built = hasattr(found, "apply") and not isinstance(found, type)
        module = found if is_built else found(outputs)
        if not isinstance(module, nn.Module) and not hasattr(module, "apply"):
            raise InputError(f"{name} is not a network; give a flax module or a factory of one")
        return UserNetwork(name, module)


class _Encoded(NamedTuple):
    init: Callable[..., Any]
    apply: Callable[..., Any]


def _encoded(encode: Callable[[Array], Array], network: Network) -> Network:
    return _Encoded(
        lambda key, obs, *rest: network.init(key, encode(obs), *rest),
        lambda params, obs, *rest: network.apply(params, encode(obs), *rest),
    )


def _check_output(network: UserNetwork | None, wanted: tuple[Any, ...], *inputs: Any) -> None:
    if network is None:
        return
    module = network.module
    params = jax.eval_shape(lambda *x: module.init(jax.random.key(0), *x), *inputs)
    shape = jax.eval_shape(module.apply, params, *inputs).shape
    if shape != wanted:
        raise InputError(
            f"{network.name} gives shape {shape} for a batch of 2; make it give {wanted}"
        )


def _adam(numbers: Traced, learning_rate: Array) -> optax.GradientTransformation:
    adam = optax.adam(learning_rate, eps=numbers["adam_eps"])
    if "max_grad_norm" not in numbers:
        return adam
    limit = numbers["max_grad_norm"]

    def clip(grad: Array, _: Any) -> Array:
        return grad * (limit / jnp.maximum(jnp.sqrt(jnp.sum(grad**2)), limit))

    return optax.chain(optax.stateless_with_tree_map(clip), adam)
