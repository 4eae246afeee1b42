"""What agents that act by a Q network share."""

from typing import Any, Literal, get_args

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from ecjax import networks
from ecjax.agents import base
from ecjax.agents.base import PerState
from ecjax.agents.definition import Setup, Values
from ecjax.config.declaring import Setting
from ecjax.errors import InputError
from ecjax.exploration import Action
from ecjax.trainer import Trainer

Label = Literal["chosen", "greedy"]
SETTINGS = {
    "surrogate_label": Setting(
        "The label of a random choice: the choice itself, or the authors' greedy action.",
        "chosen",
        Label,
        traced=True,
        criterion="surrogate",
    ),
    "dueling": Setting("Value and advantage heads.", False, add_on=True),
    "loss": Setting("Loss on TD errors.", "squared", Literal["squared", "huber"]),
}
ATARI_SCORING = {"test_alpha": 0.001, "train_episodes": 100, "test_episodes": 5}


def functions(
    trainer: Trainer, alpha: PerState, base_policy: PerState | None, label_greedy: ArrayLike
) -> dict[str, Any]:
    """An agent's `q`, `policy` and `act`."""

    def q(state: Any, obs: Array) -> Array:
        return trainer.apply(state.params, obs)

    def policy(state: Any, obs: Array, key: Array | None = None) -> Array:
        return jnp.argmax(q(state, obs), axis=-1).astype(jnp.int32)

    def act(state: Any, obs: Array, key: Array, explore: ArrayLike = 0.0) -> Action:
        values = q(state, obs)
        greedy = jnp.argmax(values, axis=-1).astype(jnp.int32)
        action = base.act_discrete(key, obs, greedy, values.shape[-1], alpha, base_policy, explore)
        return action._replace(chosen=jnp.where(label_greedy, greedy, action.chosen))

    return {"q": q, "policy": policy, "act": act}


def arguments(setup: Setup, conv_norm: bool = False) -> dict[str, Any]:
    """Those that the factories of such agents share."""
    settings, count = setup.settings, setup.spec.num_actions
    assert count is not None
    layers = settings.hidden, settings.conv, settings.layer_norm, conv_norm, settings.dueling

    def loss(error: Array) -> Array:
        # The setting is read only here, so that it is refused beside an objective that replaces it.
        return optax.huber_loss(error) if settings.loss == "huber" else jnp.square(error)

    return {
        "network": setup.network(networks.QNetwork(count, *layers)),
        "optimizer": setup.optimizer(settings.learning_rate),
        "criterion": setup.criterion,
        "alpha": setup.noise,
        "base_policy": setup.base_policy,
        "gamma": settings.gamma,
        "loss": loss,
        "label_greedy": settings.surrogate_label == get_args(Label).index("greedy"),
    }


def check(settings: Values) -> None:
    if settings.get("dueling") and "network" in settings:
        raise InputError("dueling changes only the built-in network; build the heads into yours")
