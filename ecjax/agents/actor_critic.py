"""σ-DDPG, and the three parts that make it TD3."""

from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from ecjax import exploration, losses, platforms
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
    actor_phase: Any = None
    """Updates since the actor last moved, if it is delayed."""
    actor_q: Any = None
    """If it is delayed: the mean value of its actions when it last moved, or 0 before that."""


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
    twin_critics: bool = False,
    actor_period: int = 1,
    smoothing: ArrayLike | None = None,
    smoothing_clip: ArrayLike = 0.5,
) -> Agent:
    """DDPG under clipped Gaussian noise, with actions in [−1, 1].

    The critic's target is r + γ Q⁻(s′, μ⁻(s′)) and the actor ascends Q(s, μ(s)). `EXPECTED`
    averages both over the noise. The critic's error is taken at the executed action, or for
    `SURROGATE` at the chosen one. Both gradients are taken before either network moves, unless
    the actor is delayed. `mean_q` is what the actor ascends, as of its latest move.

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
        twin_critics: Learn a pair of critics. The target takes the lower; the actor, the first.
        actor_period: Critic updates per update of the actor and the targets. Not traceable.
        smoothing: Deviation of the noise on the target's action, for every criterion alike.
            `EXPECTED` averages over σ around the smoothed action.
        smoothing_clip: The limit on that noise.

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
        action = actor.apply(actor_params, obs)
        critic_params = critic.init(critic_key, obs, action)
        if twin_critics:
            critic_params = critic_params, critic.init(jax.random.fold_in(key, 2), obs, action)
        return DDPGState(
            actor_params,
            critic_params,
            base.distinct_copy(actor_params),
            base.distinct_copy(critic_params),
            actor_optimizer.init(actor_params),
            critic_optimizer.init(critic_params),
            jnp.int32(0) if actor_period > 1 else None,
            jnp.float32(0) if actor_period > 1 else None,
        )

    def each_critic(params: Any, obs: Array) -> list[losses.Critic]:
        return [partial(critic.apply, one, obs) for one in (params if twin_critics else [params])]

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

    def move_critics(state: DDPGState, batch: Transition, key: Array) -> tuple[DDPGState, Metrics]:
        mean_t = actor.apply(state.target_actor, batch.next_obs)
        if smoothing is not None:
            key, own_key = jax.random.split(key)
            mean_t = losses.smooth_target_action(
                mean_t, smoothing, smoothing_clip, own_key, **BOUNDS
            )
        q_t_fn = reduce(losses.lower_critic, each_critic(state.target_critic, batch.next_obs))
        critic_error = under_noise(
            losses.expected_critic_error, losses.surrogate_critic_error, batch.next_obs, key
        )
        # The error of a critic that says zero is the target, which the twins share.
        label = criterion.label(batch.action)
        zero = jnp.zeros(label.shape[:-1], label.dtype)
        target = critic_error(
            lambda _: zero, label, batch.reward, batch.discount(gamma), q_t_fn, mean_t
        )

        def objective(params: Any) -> tuple[Array, Metrics]:
            values = [q_fn(label) for q_fn in each_critic(params, batch.obs)]
            td_losses = [batch.mean((target - q) ** 2) for q in values]
            squares = sum(jnp.sum(w**2) for w in jax.tree.leaves(params) if w.ndim > 1)
            metrics = batch.report(td_losses[0], jnp.mean(values[0]), target - values[0])
            return reduce(jnp.add, td_losses) + weight_penalty * squares / 2, metrics

        grads, metrics = base.gradient(objective, has_aux=True)(state.critic)
        params, opt_state = base.descend(
            critic_optimizer, state.critic, state.critic_opt_state, grads
        )
        return state._replace(critic=params, critic_opt_state=opt_state), metrics

    def follow(online: Any, target: Any) -> Any:
        return base.if_trainable(optax.incremental_update(online, target, tau), target)

    def move_actor(state: DDPGState, judge: Any, obs: Array, key: Array) -> DDPGState:
        """Ascend the first critic of `judge`, and let the targets follow."""
        actor_loss = under_noise(losses.expected_actor_loss, losses.surrogate_actor_loss, obs, key)

        def objective(params: Any) -> Array:
            return jnp.mean(actor_loss(each_critic(judge, obs)[0], actor.apply(params, obs)))

        minus_q, grads = jax.value_and_grad(objective, allow_int=True)(state.actor)
        params, opt_state = base.descend(actor_optimizer, state.actor, state.actor_opt_state, grads)
        return state._replace(
            actor=params,
            actor_opt_state=opt_state,
            target_actor=follow(params, state.target_actor),
            target_critic=follow(state.critic, state.target_critic),
            actor_q=-minus_q.astype(jnp.float32),
        )

    def update(
        before: DDPGState, batch: Transition, key: Array, actor_is_due: bool | None = None
    ) -> tuple[DDPGState, Metrics]:
        """A caller that knows `actor_is_due` spares an accelerator the moves that it discards."""
        critic_key, actor_key = jax.random.split(key)
        state, metrics = move_critics(before, batch, critic_key)
        if actor_period == 1:
            state = move_actor(state, before.critic, batch.obs, actor_key)
            return state._replace(actor_q=None), metrics | {"mean_q": state.actor_q}
        due, phase = jnp.divmod(state.actor_phase + 1, actor_period)
        moves = due if actor_is_due is None else int(actor_is_due)
        state = platforms.repeat(
            moves, 1, lambda _, s: move_actor(s, s.critic, batch.obs, actor_key), state
        )
        mean_q = jnp.where(state.actor_q == 0, metrics["mean_q"], state.actor_q)
        return state._replace(actor_phase=phase), metrics | {"mean_q": mean_q}

    return Agent(init, act, update, policy, state_axes=DDPGState(0, 0, 0, 0, 0, 0, None, 0))


td3 = partial(ddpg, twin_critics=True, actor_period=2, smoothing=0.2, tau=0.005)
"""`ddpg` with the settings of Fujimoto, van Hoof and Meger (2018)."""
