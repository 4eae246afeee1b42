"""What all agents share: criteria, transitions and the shape of an agent."""

import functools
from collections.abc import Callable, Mapping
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

    def mean(self, losses: Array) -> Array:
        """Average one loss per step, by the steps' weights if they have any."""
        return jnp.mean(losses if self.weight is None else self.weight * losses)

    def report(self, loss: Array, mean_q: Array, error: Array) -> Metrics:
        metrics = {"loss": loss, "mean_q": mean_q}
        return metrics if self.weight is None else metrics | {"error": jnp.abs(error)}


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
    """`update(state, batch, key)` learns from a batch, and reports `loss` and `mean_q`. For a
    prioritised batch it also reports each step's absolute TD `error`."""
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
    zeros = jax.tree.map(jnp.zeros_like, params)
    updates, new_opt_state = optimizer.update(if_trainable(grads, zeros), opt_state, params)
    # The moments of a whole-numbered constant would turn into floats.
    opt_state = jax.tree.map(
        lambda a, b: jnp.asarray(a, jnp.result_type(b)), new_opt_state, opt_state
    )
    return if_trainable(optax.apply_updates(params, updates), params), opt_state


def if_trainable(new: Any, old: Any) -> Any:
    """`new`, but with `old`'s flax collections other than "params", such as batch statistics."""

    def is_variables(node: Any) -> bool:
        return isinstance(node, Mapping) and "params" in node

    def merged(old: Any, new: Any) -> Any:
        if not is_variables(old) or len(old) == 1:
            return new
        return type(old)({**old, "params": new["params"]})

    return jax.tree.map(merged, old, new, is_leaf=is_variables)


gradient = functools.partial(jax.grad, allow_int=True)
"""A network's constants may be whole numbers."""


def distinct_copy(params: Any) -> Any:
    """Target weights need buffers of their own, or the state cannot be donated."""
    return jax.tree.map(jnp.copy, params)
