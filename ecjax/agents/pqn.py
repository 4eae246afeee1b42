"""α-PQN."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from ecjax import losses
from ecjax.agents import base, q_networks
from ecjax.agents.base import Agent, Criterion, Metrics, PerState, Transition
from ecjax.agents.definition import Definition, Setup, Values
from ecjax.config.declaring import Rule, Setting
from ecjax.config.values import Few, Share
from ecjax.errors import InputError
from ecjax.network_adapters import Network
from ecjax.trainer import InTraining, Trainer


class PQNState(NamedTuple):
    params: Any
    opt_state: Any


class PQNTerms(NamedTuple):
    """What an `objective` is given. Gradients flow through `error` and `q_tm1`."""

    error: Array
    """The λ-return less the value of `label`, `[B]`."""
    q_tm1: Array
    """The network in the states acted in, `[B, A]`."""
    label: Array
    """The criterion's action."""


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
    objective: Callable[[PQNTerms], tuple[Array, Metrics]] | None = None,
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
        objective: Replaces `loss`. It gives a loss for each step, and metrics of its own.
    """
    trainer = Trainer(network, optimizer)

    def init(key: Array, obs: Array) -> PQNState:
        return PQNState(*trainer.init(key, obs))

    def returns(params: Any, rollout: Transition) -> Array:
        def look_ahead(next_obs: Array) -> tuple[Array, Array]:
            q_t = trainer.apply(params, next_obs)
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

        def descend(state: PQNState, drawn: tuple[Array, Array]) -> tuple[PQNState, Metrics]:
            picked, key = drawn
            obs, label, target = (x.at[picked].get(mode="promise_in_bounds") for x in steps)

            def mean_loss(online: InTraining) -> tuple[Array, Metrics]:
                q = online(obs)
                terms = PQNTerms(target - losses.action_value(q, label), q, label)
                each, more = objective(terms) if objective else (loss(terms.error), {})
                return jnp.mean(each), {"loss": jnp.mean(each), "mean_q": jnp.mean(q)} | more

            params, opt_state, metrics = trainer.step(state.params, state.opt_state, key, mean_loss)
            return PQNState(params, opt_state), metrics

        orders = jnp.argsort(jax.random.bits(key, (epochs, count), jnp.uint32), axis=1)
        batches = orders.reshape(-1, batch_size)
        state, metrics = jax.lax.scan(
            descend, state, (batches, jax.random.split(key, len(batches)))
        )
        return state, jax.tree.map(jnp.mean, metrics)

    acting = q_networks.functions(trainer, alpha, base_policy, label_greedy)
    return Agent(init, update=update, **acting)


def build(setup: Setup, **changes: Any) -> Agent:
    settings = setup.settings
    names = ("trace_decay", "cut_returns", "epochs", "batch_size")
    own = {name: getattr(settings, name) for name in names}
    agent = pqn(**q_networks.arguments(setup, conv_norm=settings.layer_norm) | own | changes)
    batches = setup.steps_per_update // settings.batch_size
    return agent._replace(gradient_steps=settings.epochs * batches)


def check(settings: Values) -> None:
    q_networks.check(settings)
    if (size := settings["num_envs"] * settings["rollout"]) % settings["batch_size"]:
        raise InputError(f"batch_size must divide num_envs × rollout, which is {size}; change one")


PQN = Definition(
    "pqn",
    build,
    actions="discrete",
    learns_from="rollouts",
    settings={
        "trace_decay": Setting("λ of Q(λ).", 0.65, Share),
        "epochs": Setting("Passes over each rollout.", 2, Few),
        **q_networks.SETTINGS,
    },
    defaults={
        "num_envs": 32,
        "rollout": 16,
        "batch_size": 64,
        "layer_norm": True,
        "max_grad_norm": 10.0,
        "trace_decay": 0.9,
        "explore_steps": Rule("a tenth of the run", lambda run: min(run["steps"] // 10, 2 * 10**9)),
    },
    family_defaults={
        "image": {
            "steps": 2_000_000,
            "hidden": (128,),
            "batch_size": 128,
            "learning_rate": 5e-4,
            "trace_decay": 0.65,
        },
        # As in purejaxql, PQN's own code, but for the optimiser.
        "atari": {
            "steps": 10_000_000,
            "num_envs": 128,
            "rollout": 32,
            "batch_size": 128,
            "hidden": (512,),
            "learning_rate": 2.5e-4,
            "trace_decay": 0.65,
            **q_networks.ATARI_SCORING,
        },
    },
    weights=("params",),
    check=check,
    is_multi_step=lambda settings: settings["trace_decay"] > 0,
)
