"""σ-SAC: Soft Actor-Critic (Haarnoja et al., 2018) under noise that it cannot turn off."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from ecjax import networks, platforms
from ecjax.agents import base, critics
from ecjax.agents.base import Agent, Criterion, Metrics, PerState, Transition
from ecjax.agents.definition import Definition, Setup
from ecjax.config.declaring import Setting
from ecjax.config.values import Rate
from ecjax.exploration import Action
from ecjax.network_adapters import Network
from ecjax.trainer import InTraining, Trainer, soft_update, target_copy

LOG_STD_RANGE = -20.0, 2.0


class SACState(NamedTuple):
    actor: Any
    critic: Any
    target_critic: Any
    log_temperature: Array
    actor_opt_state: Any
    critic_opt_state: Any
    temperature_opt_state: Any


class GaussianActor(networks.Actor):
    """Observations to `[B, 2 × action_size]`: means before squashing, then log deviations."""

    def __call__(self, obs: networks.Observations) -> Array:
        return self.unsquashed(obs, 2 * self.action_size)


def sample(outputs: Array, key: Array) -> tuple[Array, Array]:
    """Squashed Gaussian actions `[B, D]` and their log densities `[B]`, from an actor's outputs."""
    mean, log_std = jnp.split(outputs, 2, axis=-1)
    log_std = jnp.clip(log_std, *LOG_STD_RANGE)
    # Drawn flat and held so, since a short last axis keeps a CPU from using its vectors.
    noise = platforms.computed_once(jax.random.normal(key, (mean.size,), mean.dtype))
    noise = noise.reshape(mean.shape)
    raw = mean + jnp.exp(log_std) * noise
    # log(1 − tanh²), in a form that stays exact where tanh saturates.
    log_slope = 2 * (math.log(2) - raw - jax.nn.softplus(-2 * raw))
    log_density = -(noise**2 + math.log(2 * math.pi)) / 2 - log_std - log_slope
    return jnp.tanh(raw), jnp.sum(log_density, axis=-1)


def sac(
    actor: Network,
    critic: Network,
    actor_optimizer: optax.GradientTransformation,
    critic_optimizer: optax.GradientTransformation,
    *,
    criterion: Criterion,
    sigma: PerState,
    gamma: ArrayLike = 0.99,
    tau: ArrayLike = 0.005,
    first_temperature: ArrayLike = 1.0,
    temperature_learning_rate: ArrayLike = 3e-4,
    target_entropy: ArrayLike = -1.0,
    num_samples: int = 10,
    critic_objective: critics.CriticObjective = critics.squared_error,
    actor_objective: critics.ActorObjective = critics.own_loss,
) -> Agent:
    """SAC with twin critics and a tuned temperature T, with actions in [−1, 1].

    The policy's sample is the chosen action, and σ is added to that. With a′ ~ π(s′) and Q the
    lower critic, the target is r + γ [Q⁻(s′, a′) − T log π(a′)], and the actor ascends
    Q(s, a) − T log π(a). `EXPECTED` averages both values of Q over the noise. The critics' error
    is taken at the executed action, or for `SURROGATE` at the chosen one. The critics move first.
    `policy` is the squashed mean.

    Args:
        actor: Maps observations to `[B, 2D]`: the means before squashing, then the log deviations.
        first_temperature: T before any update.
        temperature_learning_rate: Adam's rate for log T.
        target_entropy: What T steers the policy's entropy to, per dimension of the action.
        The others are as in `ddpg`.

    Example:
        >>> from ecjax.networks import Critic
        >>> adam, criterion = optax.adam(3e-4), base.SURROGATE
        >>> agent = sac(GaussianActor(2), Critic(), adam, adam, criterion=criterion, sigma=0.2)
        >>> key, obs = jax.random.key(0), jnp.zeros((5, 4))
        >>> agent.act(agent.init(key, obs), obs, key).executed.shape
        (5, 2)
    """
    actor_trainer = Trainer(actor, actor_optimizer)
    critic_trainer = Trainer(critics.ensemble(critic, is_twin=True), critic_optimizer)
    temperature_optimizer = optax.adam(jnp.asarray(temperature_learning_rate))
    value_of = critics.valuing(criterion, sigma, num_samples)

    def init(key: Array, obs: Array) -> SACState:
        actor_key, *critic_keys = jax.random.split(key, 3)
        actor, actor_opt_state = actor_trainer.init(actor_key, obs)
        critic, critic_opt_state = critic_trainer.init(critic_keys, obs, squashed_mean(actor, obs))
        log_temperature = jnp.log(jnp.asarray(first_temperature, jnp.float32))
        opt_states = actor_opt_state, critic_opt_state, temperature_optimizer.init(log_temperature)
        return SACState(actor, critic, target_copy(critic), log_temperature, *opt_states)

    def squashed_mean(actor: Any, obs: Array) -> Array:
        return jnp.tanh(jnp.split(actor_trainer.apply(actor, obs), 2, axis=-1)[0])

    def policy(state: SACState, obs: Array, key: Array | None = None) -> Array:
        return squashed_mean(state.actor, obs)

    def q(state: SACState, obs: Array, action: Array) -> Array:
        return critics.lowest(critic_trainer, state.critic, obs)(action)

    def act(
        state: SACState,
        obs: Array,
        key: Array,
        explore: ArrayLike = 0.0,
        explore_sigma: ArrayLike | None = None,
    ) -> Action:
        own_key, key = jax.random.split(key)
        drawn, _ = sample(actor_trainer.apply(state.actor, obs), own_key)
        return base.act_continuous(key, obs, drawn, sigma, explore, explore_sigma)

    def move_critics(state: SACState, batch: Transition, key: Array) -> tuple[SACState, Metrics]:
        action_key, noise_key = jax.random.split(key)
        a_t, log_density = sample(actor_trainer.apply(state.actor, batch.next_obs), action_key)
        q_t_fn = critics.lowest(critic_trainer, state.target_critic, batch.next_obs)
        value = value_of(q_t_fn, batch.next_obs, a_t, noise_key)
        target = batch.target(gamma, value - jnp.exp(state.log_temperature) * log_density)
        loss = critics.regression(batch, criterion.label(batch.action), target, critic_objective)
        critic, opt_state, metrics = critic_trainer.step(
            state.critic, state.critic_opt_state, key, loss
        )
        moved = {"critic": critic, "target_critic": soft_update(critic, state.target_critic, tau)}
        return state._replace(critic_opt_state=opt_state, **moved), metrics

    def move_actor(state: SACState, batch: Transition, key: Array) -> tuple[SACState, Metrics]:
        action_key, noise_key = jax.random.split(key)
        temperature = jnp.exp(state.log_temperature)

        def loss(online: InTraining) -> tuple[Array, tuple[Array, Array, int]]:
            action, log_density = sample(online(batch.obs), action_key)
            value = value_of(partial(q, state, batch.obs), batch.obs, action, noise_key)
            terms = critics.ActorTerms(batch, temperature * log_density - value, action)
            means = jnp.mean(value), -jnp.mean(log_density), action.shape[-1]
            return jnp.mean(actor_objective(terms)), means

        actor, opt_state, (mean_q, entropy, size) = actor_trainer.step(
            state.actor, state.actor_opt_state, key, loss
        )
        # The gradient of log T · (entropy − its target).
        change, temperature_opt_state = temperature_optimizer.update(
            (entropy - size * target_entropy).astype(jnp.float32), state.temperature_opt_state
        )
        state = state._replace(
            actor=actor,
            actor_opt_state=opt_state,
            log_temperature=state.log_temperature + change,
            temperature_opt_state=temperature_opt_state,
        )
        return state, {"mean_q": mean_q, "entropy": entropy, "temperature": temperature}

    def update(state: SACState, batch: Transition, key: Array) -> tuple[SACState, Metrics]:
        critic_key, actor_key = jax.random.split(key)
        state, of_critics = move_critics(state, batch, critic_key)
        state, of_actor = move_actor(state, batch, actor_key)
        return state, of_critics | of_actor

    return Agent(init, act, update, policy, q=q)


def build(setup: Setup, **changes: Any) -> Agent:
    own = {name: getattr(setup.settings, name) for name in SETTINGS}
    return sac(**critics.arguments(setup, GaussianActor) | own | changes)


SETTINGS = {
    "first_temperature": Setting("The weight of the entropy, before it is tuned.", 1.0, Rate),
    "temperature_learning_rate": Setting("Adam's rate for its logarithm.", 3e-4, Rate),
    "target_entropy": Setting("What the policy's entropy is steered to, per dimension.", -1.0),
}
SAC = Definition(
    "sac",
    build,
    actions="continuous",
    settings=critics.SETTINGS | SETTINGS,
    defaults=critics.DEFAULTS
    | {
        "update_every": 1.0,
        "actor_learning_rate": 3e-4,
        "tau": 0.005,
        "warmup_steps": 10_000,
        "learning_starts": 1000,
    },
    family_defaults=critics.FAMILY_DEFAULTS,
    metrics=("loss", "mean_q", "entropy", "temperature"),
    weights=("actor", "critic", "log_temperature"),
    check=critics.check,
    has_noisy_target=lambda settings: True,
    costly_criterion="expected",
)
