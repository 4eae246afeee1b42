"""Agents that act by a Q network: α-DDQN and α-PQN."""

from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from ecjax import losses, platforms
from ecjax.agents import base
from ecjax.agents.base import Agent, Criterion, Metrics, Network, PerState, Transition
from ecjax.exploration import Action


class DDQNState(NamedTuple):
    params: Any
    target_params: Any
    opt_state: Any
    target_phase: Any
    """Progress toward the next target copy. It wraps, so it cannot overflow."""


class PQNState(NamedTuple):
    params: Any
    opt_state: Any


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

    act, policy = _acting(network, alpha, base_policy, label_greedy)

    def update(state: DDQNState, batch: Transition, key: Array) -> tuple[DDQNState, Metrics]:
        def objective(params: Any) -> tuple[Array, Metrics]:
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
            value = batch.mean(loss(error))
            return value, batch.report(value, jnp.mean(q_tm1), error)

        grads, metrics = base.gradient(objective, has_aux=True)(state.params)
        params, opt_state = base.descend(optimizer, state.params, state.opt_state, grads)
        due, phase = jnp.divmod(state.target_phase + period.denominator, period.numerator)
        target = platforms.repeat(due, 1, lambda *_: params, state.target_params)
        return DDQNState(params, target, opt_state, phase), metrics

    return Agent(init, act, update, policy, state_axes=DDQNState(0, 0, 0, None))


def pqn(
    network: Network,
    optimizer: optax.GradientTransformation,
    *,
    criterion: Criterion,
    alpha: PerState,
    base_policy: PerState | None = None,
    gamma: ArrayLike = 0.99,
    trace_decay: ArrayLike = 0.65,
    cut_returns: ArrayLike = True,
    epochs: int = 2,
    batch_size: int = 128,
    loss: Callable[[Array], Array] = jnp.square,
    label_greedy: ArrayLike = False,
) -> Agent:
    """PQN (Gallici et al., 2024) under α-mixture noise: Q(λ) with no replay or target network.

    `update` takes the rollout just played, `[T, envs]`, with `ended` set. It computes the
    λ-returns once, and regresses on them in shuffled batches. The network should use layer norm.

    Args:
        network, optimizer, criterion, alpha, base_policy, gamma, loss, label_greedy: As in `ddqn`.
        trace_decay: λ.
        cut_returns: Stop returns before steps that `criterion.is_off_policy`. Otherwise they run
            on, as published, and the baseline learns the expected q at noise λε.
        epochs: Passes over the rollout. Not traceable.
        batch_size: Steps per gradient step. It must divide T × envs. Not traceable.
    """

    def init(key: Array, obs: Array) -> PQNState:
        params = network.init(key, obs)
        return PQNState(params, optimizer.init(params))

    act, policy = _acting(network, alpha, base_policy, label_greedy)

    def returns(params: Any, rollout: Transition) -> Array:
        def look_ahead(next_obs: Array) -> tuple[Array, Array]:
            q_t = network.apply(params, next_obs)
            noise = criterion.target_noise(base.at(alpha, next_obs)), base.at(base_policy, next_obs)
            return losses.mixture_value(q_t, q_t, *noise), jnp.argmax(q_t, axis=-1)

        v_t, greedy_t = jax.lax.map(look_ahead, rollout.next_obs)
        assert rollout.ended is not None
        action_t = jax.tree.map(lambda x: jnp.roll(x, -1, axis=0), rollout.action)
        cut = jnp.logical_and(cut_returns, criterion.is_off_policy(action_t, greedy_t))
        lambda_t = jnp.where(cut | rollout.ended, 0.0, trace_decay)
        return losses.lambda_returns(rollout.reward, rollout.discount(gamma), v_t, lambda_t)

    def update(state: PQNState, rollout: Transition, key: Array) -> tuple[PQNState, Metrics]:
        count = rollout.reward.size
        if rollout.ended is None or rollout.reward.ndim != 2 or count % batch_size:
            raise ValueError(
                f"pqn needs a rollout [T, envs] with `ended` set, whose size {batch_size} divides"
            )
        by_time = rollout.obs, criterion.label(rollout.action), returns(state.params, rollout)
        steps = [x.reshape(count, *x.shape[2:]) for x in by_time]

        def objective(params: Any, picked: Array) -> tuple[Array, Metrics]:
            obs, label, target = (x.at[picked].get(mode="promise_in_bounds") for x in steps)
            q = network.apply(params, obs)
            value = jnp.mean(loss(target - losses.action_value(q, label)))
            return value, {"loss": value, "mean_q": jnp.mean(q)}

        def descend(state: PQNState, picked: Array) -> tuple[PQNState, Metrics]:
            grads, metrics = base.gradient(objective, has_aux=True)(state.params, picked)
            return PQNState(*base.descend(optimizer, *state, grads)), metrics

        orders = jnp.argsort(jax.random.bits(key, (epochs, count), jnp.uint32), axis=1)
        state, metrics = jax.lax.scan(descend, state, orders.reshape(-1, batch_size))
        return state, jax.tree.map(jnp.mean, metrics)

    return Agent(init, act, update, policy)


def _acting(
    network: Network, alpha: PerState, base_policy: PerState | None, label_greedy: ArrayLike
) -> tuple[Callable[..., Action], Callable[..., Array]]:
    def policy(state: Any, obs: Array, key: Array | None = None) -> Array:
        return jnp.argmax(network.apply(state.params, obs), axis=-1).astype(jnp.int32)

    def act(state: Any, obs: Array, key: Array, explore: ArrayLike = 0.0) -> Action:
        q = network.apply(state.params, obs)
        greedy = jnp.argmax(q, axis=-1).astype(jnp.int32)
        action = base.act_discrete(key, obs, greedy, q.shape[-1], explore, alpha, base_policy)
        return action._replace(chosen=jnp.where(label_greedy, greedy, action.chosen))

    return act, policy
