"""α-DDQN."""

from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from ecjax import losses
from ecjax.agents import base
from ecjax.agents.base import Agent, Criterion, Metrics, Network, PerState, Transition
from ecjax.exploration import Action


class DDQNState(NamedTuple):
    params: Any
    target_params: Any
    opt_state: Any
    target_phase: Any
    """Progress toward the next target copy. It wraps, so it cannot overflow."""


def ddqn(
    network: Network,
    optimizer: optax.GradientTransformation,
    *,
    criterion: Criterion,
    alpha: PerState,
    base_policy: PerState | None = None,
    gamma: ArrayLike = 0.99,
    target_period: int | Fraction = 125,
    loss: Callable[[Array], Array] = jnp.square,
    label_greedy: ArrayLike = False,
) -> Agent:
    """Double DQN under α-mixture noise.

    With a* the online network's best action in s′ and Q⁻ the target network, the target is
    r + γ Q⁻(s′, a*), or for `EXPECTED` r + γ [(1 − α) Q⁻(s′, a*) + α Σ π0 Q⁻(s′, ·)]. The error
    is taken at the executed action, or for `SURROGATE` at the chosen one.

    Args:
        network: Maps observations `[B, ...]` to values `[B, A]`.
        optimizer: Any optax optimiser.
        criterion: `BASELINE`, `EXPECTED` or `SURROGATE`.
        alpha: The noise level, or a function of the observations.
        base_policy: π0 as probabilities `[A]`, or a function of the observations. Uniform if None.
        gamma: The discount.
        target_period: Updates between copies to the target network. Not traceable.
        loss: Turns TD errors into losses.
        label_greedy: Record the greedy action as chosen even when `explore` replaced it, as the
            paper's authors do.

    Example:
        >>> from ecjax.networks import QNetwork
        >>> agent = ddqn(QNetwork(3), optax.adam(1e-3), criterion=base.EXPECTED, alpha=0.1)
        >>> key, obs = jax.random.key(0), jnp.zeros((5, 4))
        >>> state = agent.init(key, obs)
        >>> agent.act(state, obs, key).executed.shape
        (5,)
    """
    period = max(Fraction(target_period), Fraction(1))

    def init(key: Array, obs: Array) -> DDQNState:
        params = network.init(key, obs)
        return DDQNState(params, base.distinct_copy(params), optimizer.init(params), jnp.int32(0))

    def policy(state: DDQNState, obs: Array, key: Array | None = None) -> Array:
        return jnp.argmax(network.apply(state.params, obs), axis=-1).astype(jnp.int32)

    def act(state: DDQNState, obs: Array, key: Array, explore: ArrayLike = 0.0) -> Action:
        num_actions = jax.eval_shape(network.apply, state.params, obs).shape[-1]
        greedy = policy(state, obs)
        action = base.act_discrete(key, obs, greedy, num_actions, explore, alpha, base_policy)
        return action._replace(chosen=jnp.where(label_greedy, greedy, action.chosen))

    def update(state: DDQNState, batch: Transition, key: Array) -> tuple[DDQNState, Metrics]:
        def objective(params: Any) -> tuple[Array, Array]:
            q_tm1 = network.apply(params, batch.obs)
            # At zero target noise this is also the baseline's and the surrogate's error.
            error = losses.expected_q_learning(
                q_tm1,
                criterion.label(batch.action),
                batch.reward,
                batch.discount(gamma),
                network.apply(state.target_params, batch.next_obs),
                network.apply(state.params, batch.next_obs),
                criterion.target_noise(base.at(alpha, batch.next_obs)),
                base.at(base_policy, batch.next_obs),
            )
            return jnp.mean(loss(error)), jnp.mean(q_tm1)

        (value, mean_q), grads = jax.value_and_grad(objective, has_aux=True)(state.params)
        params, opt_state = base.descend(optimizer, state.params, state.opt_state, grads)
        due, phase = jnp.divmod(state.target_phase + period.denominator, period.numerator)
        # A loop of zero or one turns leaves the target in place, where a `cond` would copy it.
        target = jax.lax.fori_loop(0, due, lambda *_: params, state.target_params)
        return DDQNState(params, target, opt_state, phase), {"loss": value, "mean_q": mean_q}

    return Agent(init, act, update, policy, state_axes=DDQNState(0, 0, 0, None))
