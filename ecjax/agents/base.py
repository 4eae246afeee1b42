"""What all agents share: criteria, transitions and the shape of an agent."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from ecjax import exploration
from ecjax.exploration import Action

PerState = ArrayLike | Callable[[Array], ArrayLike]
"""One value for all states, or a function from a batch of observations to a value for each."""

Metrics = dict[str, Array]


class Criterion(NamedTuple):
    """What an agent does about its noise. It is data, so it can be vmapped over."""

    labels_chosen: ArrayLike
    """Take the TD error at the chosen action, not the executed one."""
    values_noise: ArrayLike
    """Bootstrap from the value under the noise, not the greedy value."""

    def label(self, action: Action) -> Array:
        return jnp.where(self.labels_chosen, action.chosen, action.executed)

    def target_noise(self, level: ArrayLike) -> Array:
        return jnp.where(self.values_noise, jnp.asarray(level), 0.0)


BASELINE = Criterion(labels_chosen=False, values_noise=False)
EXPECTED = Criterion(labels_chosen=False, values_noise=True)
SURROGATE = Criterion(labels_chosen=True, values_noise=False)
CRITERIA = {"baseline": BASELINE, "expected": EXPECTED, "surrogate": SURROGATE}


class Transition(NamedTuple):
    """A batch of steps. `next_obs` is the state really reached, never the start after a reset."""

    obs: Array
    action: Action
    reward: Array
    terminated: Array
    """The task itself ended. A time limit is not a termination."""
    next_obs: Array

    def discount(self, gamma: ArrayLike) -> Array:
        return jnp.where(self.terminated, 0.0, gamma)


class Network(Protocol):
    """A flax module, or anything else with `init(key, *inputs)` and `apply(params, *inputs)`."""

    @property
    def init(self) -> Callable[..., Any]: ...

    @property
    def apply(self) -> Callable[..., Any]: ...


class Agent(NamedTuple):
    """Pure functions over a named state. Observations always have one leading batch axis."""

    init: Callable[[Array, Array], Any]
    """`init(key, obs)` gives the first state."""
    act: Callable[..., Action]
    """`act(state, obs, key, explore=0.0)` chooses, at random with probability `explore`, and
    then perturbs. Send `.executed` to the environment and store the whole `Action`."""
    update: Callable[[Any, Transition, Array], tuple[Any, Metrics]]
    """`update(state, batch, key)` takes one learning step, and reports `loss` and `mean_q`."""
    policy: Callable[..., Array]
    """`policy(state, obs, key=None)` is the learned choice, with no noise. A key breaks ties."""
    state_axes: Any = 0
    """Optional vmap axes for the state. They keep counters shared, which makes updates cheaper."""


def at(value: PerState | None, obs: Array) -> Any:
    """Resolve a setting that may depend on the state."""
    return value(obs) if callable(value) else value


def act_discrete(
    key: Array,
    obs: Array,
    greedy: Array,
    num_actions: int,
    explore: ArrayLike,
    alpha: PerState,
    base_policy: PerState | None,
) -> Action:
    choice_key, noise_key = jax.random.split(key)
    chosen = exploration.choose_discrete(choice_key, greedy, num_actions, explore)
    noise = at(alpha, obs), at(base_policy, obs)
    return exploration.perturb_discrete(noise_key, chosen, num_actions, *noise)


def descend(
    optimizer: optax.GradientTransformation, params: Any, opt_state: Any, grads: Any
) -> tuple[Any, Any]:
    updates, opt_state = optimizer.update(grads, opt_state, params)
    return optax.apply_updates(params, updates), opt_state


def distinct_copy(params: Any) -> Any:
    """Target weights need buffers of their own, or the state cannot be donated."""
    return jax.tree.map(jnp.copy, params)
