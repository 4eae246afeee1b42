"""σ-DDPG, with the three options that make it TD3."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from ecjax import losses, networks, platforms
from ecjax.agents import base, critics
from ecjax.agents.base import BOUNDS, Agent, Criterion, Metrics, PerState, Transition
from ecjax.agents.definition import Definition, Setup
from ecjax.config.declaring import Rule, Setting
from ecjax.config.values import Few, Size
from ecjax.exploration import Action
from ecjax.network_adapters import Network
from ecjax.trainer import InTraining, Trainer, soft_update, target_copy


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
    critic_objective: critics.CriticObjective = critics.squared_error,
    actor_objective: critics.ActorObjective = critics.own_loss,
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
        critic_objective: Gives a critic's loss for each step, and metrics of its own.
        actor_objective: Gives the actor's loss for each step.

    Example:
        >>> from ecjax.networks import Actor, Critic
        >>> adam = optax.adam(1e-3)
        >>> agent = ddpg(Actor(2), Critic(), adam, adam, criterion=base.SURROGATE, sigma=0.2)
        >>> key, obs = jax.random.key(0), jnp.zeros((5, 4))
        >>> agent.act(agent.init(key, obs), obs, key).executed.shape
        (5, 2)
    """
    actor_trainer = Trainer(actor, actor_optimizer)
    critic_trainer = Trainer(critics.ensemble(critic, twin_critics), critic_optimizer)
    value_of = critics.valuing(criterion, sigma, num_samples)

    def init(key: Array, obs: Array) -> DDPGState:
        actor_key, critic_key = jax.random.split(key)
        actor, actor_opt_state = actor_trainer.init(actor_key, obs)
        keys, action = (critic_key, jax.random.fold_in(key, 2)), actor_trainer.apply(actor, obs)
        critic, critic_opt_state = critic_trainer.init(keys, obs, action)
        delay = (jnp.int32(0), jnp.float32(0)) if actor_period > 1 else ()
        targets = target_copy(actor), target_copy(critic)
        return DDPGState(actor, critic, *targets, actor_opt_state, critic_opt_state, *delay)

    def policy(state: DDPGState, obs: Array, key: Array | None = None) -> Array:
        return actor_trainer.apply(state.actor, obs)

    def q(state: DDPGState, obs: Array, action: Array) -> Array:
        return critic_trainer.apply(state.critic, obs, action)[0]

    def act(
        state: DDPGState,
        obs: Array,
        key: Array,
        explore: ArrayLike = 0.0,
        explore_sigma: ArrayLike | None = None,
    ) -> Action:
        return base.act_continuous(key, obs, policy(state, obs), sigma, explore, explore_sigma)

    def move_critics(state: DDPGState, batch: Transition, key: Array) -> tuple[DDPGState, Metrics]:
        mean_t = actor_trainer.apply(state.target_actor, batch.next_obs)
        if smoothing is not None:
            key, own_key = jax.random.split(key)
            mean_t = losses.smooth_target_action(
                mean_t, smoothing, smoothing_clip, own_key, **BOUNDS
            )
        q_t_fn = critics.lowest(critic_trainer, state.target_critic, batch.next_obs)
        target = batch.target(gamma, value_of(q_t_fn, batch.next_obs, mean_t, key))
        label = criterion.label(batch.action)
        loss = critics.regression(batch, label, target, critic_objective, weight_penalty)
        critic, opt_state, metrics = critic_trainer.step(
            state.critic, state.critic_opt_state, key, loss
        )
        return state._replace(critic=critic, critic_opt_state=opt_state), metrics

    def move_actor(state: DDPGState, judge: DDPGState, batch: Transition, key: Array) -> DDPGState:
        """Ascend the first critic of `judge`, and let the targets follow."""

        def loss(online: InTraining) -> tuple[Array, Array]:
            action = online(batch.obs)
            value = value_of(partial(q, judge, batch.obs), batch.obs, action, key)
            each = actor_objective(critics.ActorTerms(batch, -value, action))
            return jnp.mean(each), jnp.mean(value)

        actor, opt_state, mean_q = actor_trainer.step(state.actor, state.actor_opt_state, key, loss)
        return state._replace(
            actor=actor,
            actor_opt_state=opt_state,
            target_actor=soft_update(actor, state.target_actor, tau),
            target_critic=soft_update(state.critic, state.target_critic, tau),
            actor_q=mean_q.astype(jnp.float32),
        )

    def update(
        before: DDPGState, batch: Transition, key: Array, actor_is_due: bool | None = None
    ) -> tuple[DDPGState, Metrics]:
        """A caller that knows `actor_is_due` spares an accelerator the moves that it discards."""
        critic_key, actor_key = jax.random.split(key)
        state, metrics = move_critics(before, batch, critic_key)
        if actor_period == 1:
            state = move_actor(state, before, batch, actor_key)
            return state._replace(actor_q=None), metrics | {"mean_q": state.actor_q}
        due, phase = jnp.divmod(state.actor_phase + 1, actor_period)
        moves = due if actor_is_due is None else int(actor_is_due)
        state = platforms.repeat(moves, 1, lambda _, s: move_actor(s, s, batch, actor_key), state)
        mean_q = jnp.where(state.actor_q == 0, metrics["mean_q"], state.actor_q)
        return state._replace(actor_phase=phase), metrics | {"mean_q": mean_q}

    axes = DDPGState(0, 0, 0, 0, 0, 0, None, 0)
    return Agent(init, act, update, policy, axes, q, actor_period=actor_period)


def build(setup: Setup, **changes: Any) -> Agent:
    own = {name: getattr(setup.settings, name) for name in SETTINGS}
    return ddpg(**critics.arguments(setup, networks.Actor) | own | changes)


SMOOTHED = Rule("smoothing", lambda run: run.get("smoothing", 0) > 0)
SETTINGS = {
    "weight_penalty": Setting("Weight of Σw²/2 in the critic's loss.", 0.01, Size),
    "smoothing": Setting(
        "Deviation of the regularising noise on the target's action.",
        0.0,
        Size,
        add_on=True,
        off_at_zero=True,
    ),
    "smoothing_clip": Setting("The limit on it.", 0.5, Size, when=(SMOOTHED,)),
    "twin_critics": Setting(
        "Two critics, of which the target takes the lower.", False, add_on=True
    ),
    "actor_period": Setting(
        "Critic updates per update of the actor and the targets.", 1, Few, add_on=True
    ),
}
DDPG = Definition(
    "ddpg",
    build,
    actions="continuous",
    settings=critics.SETTINGS | SETTINGS,
    defaults=critics.DEFAULTS | {"update_every": 2.0},
    family_defaults=critics.FAMILY_DEFAULTS
    | {
        "vector": critics.FAMILY_DEFAULTS["vector"]
        | {"actor_learning_rate": 1e-3, "weight_penalty": 0.0}
    },
    weights=("actor", "critic"),
    check=critics.check,
    has_noisy_target=SMOOTHED.of,
    costly_criterion="expected",
)
