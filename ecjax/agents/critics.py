"""What agents with an actor and critics share."""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from ecjax import exploration, losses, networks
from ecjax.agents import base
from ecjax.agents.base import BOUNDS, Criterion, Metrics, PerState, Transition
from ecjax.agents.definition import Setup, Values
from ecjax.config.declaring import Setting
from ecjax.config.values import Count, Rate, Share
from ecjax.errors import InputError
from ecjax.network_adapters import Network, PureNetwork, adapt
from ecjax.trainer import InTraining, Trainer

SETTINGS = {
    "actor_learning_rate": Setting("The actor's learning rate.", 1e-4, Rate),
    "tau": Setting("Share by which the targets follow per update.", 0.01, Share),
    "action_at_input": Setting(
        "The critic takes the action at its first dense layer, not its second.", False, add_on=True
    ),
    "noise_samples": Setting("Draws per average over the noise.", 10, Count, criterion="expected"),
}
# The paper's.
DEFAULTS = {
    "steps": 1_000_000,
    "rollout": 100,
    "batch_size": 64,
    "replay_size": 1_000_000,
    "layer_norm": True,
    "normalize_obs": True,
}
FAMILY_DEFAULTS: dict[str, dict[str, Any]] = {
    "vector": {"steps": 50_000, "warmup_steps": 1000, "replay_size": 100_000},
    "image": {"replay_size": 100_000, "normalize_obs": False},
}


class CriticTerms(NamedTuple):
    """What a `critic_objective` is given, once for each critic."""

    batch: Transition
    error: Array
    """target − q at the criterion's action, `[B]`."""
    target: Array
    q_fn: losses.Critic
    """This critic in the batch's states, as a function of actions."""


class ActorTerms(NamedTuple):
    """What an `actor_objective` is given."""

    batch: Transition
    loss: Array
    """The agent's own, `[B]`."""
    action: Array
    """The actor's choices in the batch's states."""


CriticObjective = Callable[[CriticTerms], tuple[Array, Metrics]]
ActorObjective = Callable[[ActorTerms], Array]


def squared_error(terms: CriticTerms) -> tuple[Array, Metrics]:
    return terms.error**2, {}


def own_loss(terms: ActorTerms) -> Array:
    return terms.loss


def ensemble(critic: Network, is_twin: bool) -> PureNetwork:
    """One critic or two, as a network that gives a list of values. Its `init` takes two keys."""
    single = adapt(critic)

    def each(variables: Any) -> Any:
        return variables if is_twin else [variables]

    def init(keys: tuple[Array, Array], *inputs: Array) -> Any:
        made = tuple(single.init(key, *inputs) for key in keys[: 1 + is_twin])
        return made if is_twin else made[0]

    def apply(variables: Any, obs: Array, action: Array) -> list[Array]:
        values = [single.apply(one, obs, action) for one in each(variables)]
        exploration.check_shape("the critic's output", values[0], action.shape[:-1])
        return values

    def train(variables: Any, key: Array, *inputs: Array) -> tuple[Any, Any]:
        pairs = zip(each(variables), jax.random.split(key), strict=False)
        values, moved = zip(*(single.train(*pair, *inputs) for pair in pairs), strict=True)
        return values, moved if is_twin else moved[0]

    return PureNetwork(init, apply, train)


def lowest(critics: Trainer, variables: Any, obs: Array) -> losses.Critic:
    return lambda action: reduce(jnp.minimum, critics.apply(variables, obs, action))


def valuing(criterion: Criterion, sigma: PerState, num_samples: int) -> Callable[..., Array]:
    """`value(q_fn, obs, chosen, key)`: what a choice is worth, under the noise if that counts."""

    def value(q_fn: losses.Critic, obs: Array, chosen: Array, key: Array) -> Array:
        # A criterion that is known to ignore the noise is spared the draws.
        if criterion.values_noise is False:
            return q_fn(chosen)
        noise = criterion.target_noise(base.at(sigma, obs))
        return losses.smoothed_q(q_fn, chosen, noise, key, num_samples=num_samples, **BOUNDS)

    return value


def regression(
    batch: Transition,
    label: Array,
    target: Array,
    objective: CriticObjective,
    weight_penalty: ArrayLike | None = None,
) -> Callable[[InTraining], tuple[Array, Metrics]]:
    """The critics' summed loss, with the first one's metrics."""

    def total(network: InTraining) -> tuple[Array, Metrics]:
        reports = []
        for index, q in enumerate(network(batch.obs, label)):

            def q_fn(action: Array, index: int = index) -> Array:
                return network(batch.obs, action)[index]

            each, more = objective(CriticTerms(batch, target - q, target, q_fn))
            reports.append(batch.report(batch.mean(each), jnp.mean(q), target - q) | more)
        loss = reduce(jnp.add, (report["loss"] for report in reports))
        if weight_penalty is not None:
            squares = sum(jnp.sum(w**2) for w in jax.tree.leaves(network.params) if w.ndim > 1)
            loss += weight_penalty * squares / 2
        return loss, reports[0]

    return total


def arguments(setup: Setup, actor_type: Callable[..., Network]) -> dict[str, Any]:
    """Those that the factories of such agents share."""
    settings = setup.settings
    layers = settings.hidden, settings.conv, settings.layer_norm
    critic = networks.Critic(*layers, settings.action_at_input)
    return {
        "actor": setup.network(actor_type(setup.spec.action_size, *layers), "actor_network"),
        "critic": setup.network(critic, "critic_network"),
        "actor_optimizer": setup.optimizer(settings.actor_learning_rate),
        "critic_optimizer": setup.optimizer(settings.learning_rate),
        "criterion": setup.criterion,
        "sigma": setup.noise,
        "gamma": settings.gamma,
        "tau": settings.tau,
        "num_samples": settings.noise_samples,
    }


def check(settings: Values) -> None:
    if not settings["hidden"]:
        raise InputError("the critic needs a dense layer; give hidden at least one width")
    if settings.get("action_at_input") and "critic_network" in settings:
        raise InputError("action_at_input changes only the built-in critic; leave it out")
