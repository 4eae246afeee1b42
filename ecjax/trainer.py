"""Gradient steps on a network, with its dropout and its untrained state handled."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from ecjax.network_adapters import Network, PureNetwork, adapt

# Far beyond the keys that `split` makes from the same one.
FIRST_DROPOUT_KEY = 2**30


class InTraining:
    """A network as a function of its inputs, with dropout on. Each call moves its statistics."""

    def __init__(self, network: PureNetwork, variables: Any, key: Array) -> None:
        self.variables = variables
        self._network, self._key, self._calls = network, key, 0

    def __call__(self, *inputs: Any) -> Any:
        key = jax.random.fold_in(self._key, FIRST_DROPOUT_KEY + self._calls)
        outputs, self.variables = self._network.train(self.variables, key, *inputs)
        self._calls += 1
        return outputs

    @property
    def params(self) -> Any:
        return trainable(self.variables)


class Trainer:
    """A network with its optimiser.

    Example:
        >>> import flax.linen as nn
        >>> trainer, key, x = Trainer(nn.Dense(1), optax.sgd(0.25)), jax.random.key(0), jnp.ones(1)
        >>> variables, opt_state = trainer.init(key, x)
        >>> objective = lambda network: (jnp.sum((network(x) - 3) ** 2), {})
        >>> variables, opt_state, _ = trainer.step(variables, opt_state, key, objective)
        >>> round(float(trainer.apply(variables, x)[0]), 4)
        3.0
    """

    def __init__(self, network: Network, optimizer: optax.GradientTransformation) -> None:
        self._network, self._optimizer = adapt(network), optimizer
        self.apply = self._network.apply
        """`apply(variables, *inputs)`, without dropout: for acting, targets and tests."""

    def init(self, key: Any, *inputs: Any) -> tuple[Any, Any]:
        """The network's variables, and the optimiser's state."""
        variables = self._network.init(key, *inputs)
        return variables, self._optimizer.init(trainable(variables))

    def step(
        self,
        variables: Any,
        opt_state: Any,
        key: Array,
        objective: Callable[[InTraining], tuple[Array, Any]],
    ) -> tuple[Any, Any, Any]:
        """Descend on `objective(network)`, which gives a loss and metrics. Passes those on."""

        def of_params(params: Any) -> tuple[Array, tuple[Any, Any]]:
            network = InTraining(self._network, _with_params(variables, params), key)
            loss, metrics = objective(network)
            return loss, (network.variables, metrics)

        params = trainable(variables)
        (value, (moved, metrics)), grads = jax.value_and_grad(of_params, has_aux=True)(params)
        # Line searches and Polyak's step need the loss itself.
        loss = {"value": value, "grad": grads, "value_fn": lambda params: of_params(params)[0]}
        update = optax.with_extra_args_support(self._optimizer).update
        changes, opt_state = update(grads, opt_state, params, **loss)
        return _with_params(moved, optax.apply_updates(params, changes)), opt_state, metrics


def trainable(variables: Any) -> Any:
    def params_only(node: Any) -> Any:
        return type(node)({"params": node["params"]}) if _is_variables(node) else node

    return jax.tree.map(params_only, variables, is_leaf=_is_variables)


def target_copy(variables: Any) -> Any:
    """Target weights need buffers of their own, or the state cannot be donated."""
    return jax.tree.map(jnp.copy, variables)


def soft_update(online: Any, target: Any, tau: ArrayLike) -> Any:
    """Move a target's weights by the share `tau`. Its other state is copied."""
    return _with_params(online, optax.incremental_update(trainable(online), trainable(target), tau))


def _with_params(variables: Any, params: Any) -> Any:
    def merged(node: Any, new: Any) -> Any:
        return type(node)({**node, **new}) if _is_variables(node) else new

    return jax.tree.map(merged, variables, params, is_leaf=_is_variables)


def _is_variables(node: Any) -> bool:
    return isinstance(node, Mapping) and "params" in node
