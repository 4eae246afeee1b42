"""σ-DDPG."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from ecjax import exploration, losses
from ecjax.agents import base
from ecjax.agents.base import Agent, Criterion, Metrics, Network, PerState, Transition
from ecjax.exploration import Action

BOUNDS = {"low": -1.0, "high": 1.0}


class DDPGState(NamedTuple):
    actor: Any
    critic: Any
    target_actor: Any
    target_critic: Any
    actor_opt_state: Any
    critic_opt_state: Any


def ddpg(
    actor: Network,
    critic: Network,
    actor_optimizer: optax.GradientTransformation,
    critic_optimizer: optax.GradientTransformation,
    *,
    criterion: Criterion,
    sigma: PerState,
    gamma: ArrayLike = 0.99,
    tau: ArrayLike = 0.01,
    weight_penalty: ArrayLike = 0.0,
    num_samples: int = 10,
) -> Agent:
    """DDPG under clipped Gaussian noise, with actions in [−1, 1].

    The critic's target is r + γ Q⁻(s′, μ⁻(s′)) and the actor ascends Q(s, μ(s)). `EXPECTED`
    averages both over the noise. The critic's error is taken at the executed action, or for
    `SURROGATE` at the chosen one. Both gradients are taken before either network moves.

    Args:
        actor: Maps observations `[B, ...]` to actions `[B, D]` in [−1, 1].
        critic: Maps observations and actions to values `[B]`.
        actor_optimizer: Any optax optimiser.
        critic_optimizer: Any optax optimiser.
        criterion: `BASELINE`, `EXPECTED` or `SURROGATE`.
        sigma: A scalar, a vector `[D]`, or a function from observations to `[B, D]`.
        gamma: The discount.
        tau: The share by which the targets follow at each update.
        weight_penalty: Adds this times Σw²/2 over the critic's matrices to its loss.
        num_samples: Draws per average over the noise. Not traceable.

    Example:
        >>> from ecjax.networks import Actor, Critic
        >>> adam = optax.adam(1e-3)
        >>> agent = ddpg(Actor(2), Critic(), adam, adam, criterion=base.SURROGATE, sigma=0.2)
        >>> key, obs = jax.random.key(0), jnp.zeros((5, 4))
        >>> agent.act(agent.init(key, obs), obs, key).executed.shape
        (5, 2)
    """

    def init(key: Array, obs: Array) -> DDPGState:
        actor_key, critic_key = jax.random.split(key)
        actor_params = actor.init(actor_key, obs)
        critic_params = critic.init(critic_key, obs, actor.apply(actor_params, obs))
        return DDPGState(
            actor_params,
            critic_params,
            base.distinct_copy(actor_params),
            base.distinct_copy(critic_params),
            actor_optimizer.init(actor_params),
            critic_optimizer.init(critic_params),
        )

    def policy(state: DDPGState, obs: Array, key: Array | None = None) -> Array:
        return actor.apply(state.actor, obs)

    def act(state: DDPGState, obs: Array, key: Array, explore: ArrayLike = 0.0) -> Action:
        choice_key, noise_key = jax.random.split(key)
        chosen = exploration.choose_continuous(choice_key, policy(state, obs), explore, **BOUNDS)
        return exploration.perturb_gaussian(noise_key, chosen, base.at(sigma, obs), **BOUNDS)

    def under_noise(expected: Any, surrogate: Any, obs: Array, key: Array) -> Any:
        """Pick a loss's form. A criterion known to ignore the noise is spared the draws."""
        if criterion.values_noise is False:
            return surrogate
        noise = criterion.target_noise(base.at(sigma, obs))
        return partial(expected, sigma=noise, key=key, num_samples=num_samples, **BOUNDS)

    def update(state: DDPGState, batch: Transition, key: Array) -> tuple[DDPGState, Metrics]:
        critic_key, actor_key = jax.random.split(key)
        critic_error = under_noise(
            losses.expected_critic_error, losses.surrogate_critic_error, batch.next_obs, critic_key
        )
        actor_loss = under_noise(
            losses.expected_actor_loss, losses.surrogate_actor_loss, batch.obs, actor_key
        )

        def critic_objective(params: Any) -> tuple[Array, Array]:
            error = critic_error(
                partial(critic.apply, params, batch.obs),
                criterion.label(batch.action),
                batch.reward,
                batch.discount(gamma),
                partial(critic.apply, state.target_critic, batch.next_obs),
                actor.apply(state.target_actor, batch.next_obs),
            )
            squares = sum(jnp.sum(w**2) for w in jax.tree.leaves(params) if w.ndim > 1)
            td_loss = jnp.mean(error**2)
            return td_loss + weight_penalty * squares / 2, td_loss

        def actor_objective(params: Any) -> Array:
            q_fn = partial(critic.apply, state.critic, batch.obs)
            return jnp.mean(actor_loss(q_fn, actor.apply(params, batch.obs)))

        critic_grads, td_loss = jax.grad(critic_objective, has_aux=True)(state.critic)
        minus_q, actor_grads = jax.value_and_grad(actor_objective)(state.actor)
        new_critic, critic_opt_state = base.descend(
            critic_optimizer, state.critic, state.critic_opt_state, critic_grads
        )
        new_actor, actor_opt_state = base.descend(
            actor_optimizer, state.actor, state.actor_opt_state, actor_grads
        )
        state = DDPGState(
            new_actor,
            new_critic,
            optax.incremental_update(new_actor, state.target_actor, tau),
            optax.incremental_update(new_critic, state.target_critic, tau),
            actor_opt_state,
            critic_opt_state,
        )
        return state, {"loss": td_loss, "mean_q": -minus_q}

    return Agent(init, act, update, policy)
