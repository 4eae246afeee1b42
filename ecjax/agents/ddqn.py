"""α-DDQN."""

from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from ecjax import losses, platforms
from ecjax.agents import base, q_networks
from ecjax.agents.base import Agent, Criterion, Metrics, PerState, Transition
from ecjax.agents.definition import Definition, Setup
from ecjax.config.declaring import Rule, Setting
from ecjax.config.values import Period
from ecjax.network_adapters import Network
from ecjax.trainer import InTraining, Trainer, target_copy


class DDQNState(NamedTuple):
    params: Any
    target_params: Any
    opt_state: Any
    target_phase: Any
    """Progress toward the next target copy. It wraps, so it cannot overflow."""


class DDQNTerms(NamedTuple):
    """What an `objective` is given. Gradients flow through `error` and `q_tm1`."""

    batch: Transition
    error: Array
    """The criterion's TD error, `[B]`."""
    q_tm1: Array
    """The online network in the states acted in, `[B, A]`."""
    q_t_value: Array
    """The target network in the next states."""
    q_t_selector: Array
    """The online network there."""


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
    objective: Callable[[DDQNTerms], tuple[Array, Metrics]] | None = None,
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
        objective: Replaces `loss`. It gives a loss for each step, and metrics of its own.

    Example:
        >>> from ecjax.networks import QNetwork
        >>> agent = ddqn(QNetwork(3), optax.adam(1e-3), criterion=base.EXPECTED, alpha=0.1)
        >>> key, obs = jax.random.key(0), jnp.zeros((5, 4))
        >>> state = agent.init(key, obs)
        >>> agent.act(state, obs, key).executed.shape
        (5,)
    """
    period = max(Fraction(target_period), Fraction(1))
    trainer = Trainer(network, optimizer)

    def init(key: Array, obs: Array) -> DDQNState:
        params, opt_state = trainer.init(key, obs)
        return DDQNState(params, target_copy(params), opt_state, jnp.int32(0))

    def update(state: DDQNState, batch: Transition, key: Array) -> tuple[DDQNState, Metrics]:
        def mean_loss(online: InTraining) -> tuple[Array, Metrics]:
            q_tm1 = online(batch.obs)
            q_t = [trainer.apply(p, batch.next_obs) for p in (state.target_params, state.params)]
            # At zero target noise this is also the baseline's and the surrogate's error.
            error = losses.expected_q_learning(
                q_tm1,
                criterion.label(batch.action),
                batch.reward,
                batch.discount(gamma),
                q_t[0],
                q_t[1],
                criterion.target_noise(base.at(alpha, batch.next_obs)),
                base.at(base_policy, batch.next_obs),
            )
            terms = DDQNTerms(batch, error, q_tm1, *q_t)
            each, more = objective(terms) if objective else (loss(error), {})
            value = batch.mean(each)
            return value, batch.report(value, jnp.mean(q_tm1), error) | more

        params, opt_state, metrics = trainer.step(state.params, state.opt_state, key, mean_loss)
        due, phase = jnp.divmod(state.target_phase + period.denominator, period.numerator)
        target = platforms.repeat(due, 1, lambda *_: params, state.target_params)
        return DDQNState(params, target, opt_state, phase), metrics

    acting = q_networks.functions(trainer, alpha, base_policy, label_greedy)
    return Agent(init, update=update, state_axes=DDQNState(0, 0, 0, None), **acting)


def build(setup: Setup, **changes: Any) -> Agent:
    period = setup.settings.target_every / setup.steps_per_update
    return ddqn(**q_networks.arguments(setup) | {"target_period": period} | changes)


DDQN = Definition(
    "ddqn",
    build,
    actions="discrete",
    settings={"target_every": Setting("Environment steps per target copy.", 500, Period)}
    | q_networks.SETTINGS,
    defaults={
        "num_envs": 4,
        "learning_starts": 1000,
        "explore_steps": Rule(
            "a fifth of the run, at most 1,000,000", lambda run: min(run["steps"] // 5, 1_000_000)
        ),
    },
    family_defaults={
        "image": {
            "steps": 1_000_000,
            "hidden": (128,),
            "learning_rate": 5e-4,
            "learning_starts": 5000,
            "target_every": 1000,
            "replay_size": 100_000,
        },
        # The paper's settings, but for the length, the loss and four environments in place of one.
        "atari": {
            "steps": 10_000_000,
            "hidden": (256,),
            "learning_rate": 1e-4,
            "max_grad_norm": 10.0,
            "learning_starts": 10_000,
            "target_every": 1000,
            "replay_size": 10_000,
            **q_networks.ATARI_SCORING,
        },
    },
    weights=("params",),
    check=q_networks.check,
    unroll=2,
)
