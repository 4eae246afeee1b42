"""What all agents share: criteria, transitions and the shape of an agent."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from ecjax import exploration
from ecjax.exploration import Action

PerState = ArrayLike | Callable[[Array], ArrayLike]
"""One value for all states, or a function from a batch of observations to a value for each."""

Metrics = dict[str, Array]
BOUNDS = {"low": -1.0, "high": 1.0}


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

    def is_off_policy(self, action: Action, greedy: Array) -> Array:
        """Whether a discrete step left the policy being valued, so that returns stop before it.

        The noise is part of a conscious criterion's policy, and no part of the baseline's.
        """
        conscious = jnp.logical_or(self.labels_chosen, self.values_noise)
        return jnp.where(conscious, action.chosen, action.executed) != greedy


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
    ended: Array | None = None
    """For multi-step returns: the episode is over, by a termination or a time limit."""
    off_policy: Array | None = None
    """For n-step replay: the returns of earlier steps stop before this one."""
    n_step_discount: Array | None = None
    """Set by n-step replay, where `reward` and `next_obs` span several steps."""
    weight: Array | None = None
    """Set by prioritised replay: the factor on this step's loss."""
    slot: Array | None = None
    """Set by prioritised replay: where the step is stored."""

    def discount(self, gamma: ArrayLike) -> Array:
        if self.n_step_discount is not None:
            return self.n_step_discount
        return jnp.where(self.terminated, 0.0, gamma)

    def target(self, gamma: ArrayLike, next_value: Array) -> Array:
        """The reward plus the discounted value of `next_obs`, with no gradient."""
        exploration.check_shape("the next state's value", next_value, jnp.shape(self.reward))
        return jax.lax.stop_gradient(self.reward + self.discount(gamma) * next_value)

    def mean(self, losses: Array) -> Array:
        """Average one loss per step, by the steps' weights if they have any."""
        exploration.check_shape("the loss", losses, jnp.shape(self.reward))
        return jnp.mean(losses if self.weight is None else self.weight * losses)

    def report(self, loss: Array, mean_q: Array, error: Array) -> Metrics:
        """The usual metrics, with what prioritised replay needs."""
        metrics = {"loss": loss, "mean_q": mean_q}
        return metrics if self.weight is None else metrics | {"error": jnp.abs(error)}


class Agent(NamedTuple):
    """Pure functions over a named state. Observations always have one leading batch axis."""

    init: Callable[[Array, Array], Any]
    """`init(key, obs)` gives the first state."""
    act: Callable[..., Action]
    """`act(state, obs, key, explore=0.0)` chooses, at random with probability `explore`, and
    then perturbs. Send `.executed` to the environment and store the whole `Action`. A continuous
    agent also takes `explore_sigma=None`, the deviation of Gaussian noise on its choice."""
    update: Callable[[Any, Transition, Array], tuple[Any, Metrics]]
    """`update(state, batch, key)` learns from a batch, and reports `loss` and `mean_q`. For a
    prioritised batch it also reports each step's absolute TD `error`."""
    policy: Callable[..., Array]
    """`policy(state, obs, key=None)` is the learned choice, with no noise. A key breaks ties."""
    state_axes: Any = 0
    """Optional vmap axes for the state. They keep counters shared, which makes updates cheaper."""
    q: Callable[..., Array] | None = None
    """`q(state, obs)` gives values `[B, A]`. A critic's `q(state, obs, action)` gives `[B]`."""
    probabilities: Callable[[Any, Array], Array] | None = None
    """`probabilities(state, obs)`, if a discrete policy spreads over ties. For exact gaps."""
    actor_period: int = 1
    """If above 1, `update` may be told `actor_is_due`, which is true at every such update."""
    gradient_steps: int = 1
    """Per call of `update`."""


def at(value: PerState | None, obs: Array) -> Any:
    """Resolve a setting that may depend on the state."""
    return value(obs) if callable(value) else value


def act_discrete(
    key: Array,
    obs: Array,
    greedy: Array,
    num_actions: int,
    alpha: PerState,
    base_policy: PerState | None,
    explore: ArrayLike = 0.0,
) -> Action:
    choice_key, noise_key = jax.random.split(key)
    chosen = exploration.choose_discrete(choice_key, greedy.astype(jnp.int32), num_actions, explore)
    noise = at(alpha, obs), at(base_policy, obs)
    return exploration.perturb_discrete(noise_key, chosen, num_actions, *noise)


def act_continuous(
    key: Array,
    obs: Array,
    best: Array,
    sigma: PerState,
    explore: ArrayLike = 0.0,
    explore_sigma: ArrayLike | None = None,
) -> Action:
    choice_key, noise_key = jax.random.split(key)
    if explore_sigma is not None:
        choice_key, own_key = jax.random.split(choice_key)
        best = exploration.perturb_gaussian(own_key, best, explore_sigma, **BOUNDS).executed
    chosen = exploration.choose_continuous(choice_key, best, explore, **BOUNDS)
    return exploration.perturb_gaussian(noise_key, chosen, at(sigma, obs), **BOUNDS)
