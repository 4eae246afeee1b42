"""Networks from flax linen, flax NNX and Equinox as the same three pure functions.

A network's variables are a mapping. Only its "params" entry is trained, and the others hold state
such as batch statistics.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

# The usual names of a module's switch, with the value that each takes in training.
MODE_ARGUMENTS = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
    "inference": False,
}
BATCH_AXIS = "batch"


class Network(Protocol):
    """A flax module, or anything else with `init(key, *inputs)` and `apply(params, *inputs)`."""

    @property
    def init(self) -> Callable[..., Any]: ...

    @property
    def apply(self) -> Callable[..., Any]: ...


class PureNetwork(NamedTuple):
    init: Callable[..., Any]
    """`init(key, *inputs)` gives the variables."""
    apply: Callable[..., Any]
    """`apply(variables, *inputs)` has no dropout, and uses the running statistics."""
    train: Callable[..., tuple[Any, Any]]
    """`train(variables, key, *inputs)` gives the outputs in training mode, and new variables."""


def adapt(network: Network) -> PureNetwork:
    if isinstance(network, PureNetwork):
        return network
    if isinstance(network, nn.Module) and _mode(network, True):
        return _from_linen(network)

    def train(variables: Any, key: Array, *inputs: Any) -> tuple[Any, Any]:
        return network.apply(variables, *inputs), variables

    return PureNetwork(network.init, network.apply, train)


def from_nnx(make: Callable[..., Any]) -> PureNetwork:
    """`make(rngs=...)` builds the module, as it should be in training."""
    from flax import nnx

    kinds: Any = nnx.Param, nnx.RngKey, nnx.RngCount, ...
    graph, *shapes = nnx.split(nnx.eval_shape(lambda: make(rngs=nnx.Rngs(0))), *kinds)
    _, keys, counts, _ = shapes

    def variables_of(module: Any) -> dict[str, Any]:
        params, _, _, state = map(nnx.to_pure_dict, nnx.state(module, *kinds))
        return {"params": params, "state": state}

    def call(variables: Any, key: Array, inputs: Any, is_training: bool) -> tuple[Any, Any]:
        # The module's own random streams start anew from `key` at each call.
        rngs = nnx.Rngs(key)
        fresh = jax.tree.map(lambda _: rngs(), keys), jax.tree.map(jnp.zeros_like, counts)
        module = nnx.merge(graph, variables["params"], variables["state"], *fresh, copy=True)
        if not is_training:
            module.eval()
        outputs = module(*inputs, **_mode(module, is_training), **_taken(module, rngs=rngs))
        return outputs, variables_of(module)

    return _from_call(lambda key, *_: variables_of(make(rngs=nnx.Rngs(key))), call)


def from_equinox(make: Callable[..., Any]) -> PureNetwork:
    """`make(key=...)` builds a module that takes one example. Its batch axis is named "batch"."""
    import equinox as eqx

    make_with_state = eqx.nn.make_with_state(make)
    shapes = eqx.filter_eval_shape(make_with_state, key=jax.random.key(0))
    arrays, static = eqx.partition(shapes, lambda leaf: isinstance(leaf, jax.ShapeDtypeStruct))
    places, structure = jax.tree.flatten_with_path(arrays)
    names = [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in places]
    trained = {
        name
        for name, (path, leaf) in zip(names, places, strict=True)
        if path[0].idx == 0 and jnp.issubdtype(leaf.dtype, jnp.inexact)
    }

    def variables_of(module: Any, state: Any) -> dict[str, Any]:
        leaves = jax.tree.leaves(eqx.filter((module, state), eqx.is_array))
        named = dict(zip(names, leaves, strict=True))
        return {"params": {name: named.pop(name) for name in sorted(trained)}, "state": named}

    def call(variables: Any, key: Array, inputs: Any, is_training: bool) -> tuple[Any, Any]:
        named = variables["params"] | variables["state"]
        module, state = eqx.combine(jax.tree.unflatten(structure, map(named.get, names)), static)
        module = module if is_training else eqx.nn.inference_mode(module)
        is_stateful = bool(jax.tree.leaves(state))

        def one(key: Array, *example: Any) -> tuple[Any, Any]:
            options = _mode(module, is_training) | _taken(module, key=key)
            if is_stateful:
                return module(*example, state=state, **options)
            return module(*example, **options), state

        batched = jax.vmap(one, out_axes=(0, None), axis_name=BATCH_AXIS)
        count = jax.tree.leaves(inputs)[0].shape[0]
        outputs, state = batched(jax.random.split(key, count), *inputs)
        return outputs, variables_of(module, state)

    return _from_call(lambda key, *_: variables_of(*make_with_state(key=key)), call)


def _from_linen(module: nn.Module) -> PureNetwork:
    def train(variables: Any, key: Array, *inputs: Any) -> tuple[Any, Any]:
        state = [name for name in variables if name != "params"]
        # Flax draws from "params" for any stream that it is not given.
        options = {"rngs": {"params": key}, "mutable": state, **_mode(module, True)}
        outputs, changed = module.apply(variables, *inputs, **options)
        return outputs, {**variables, **changed}

    return PureNetwork(
        lambda key, *inputs: module.init(key, *inputs, **_mode(module, False)),
        lambda variables, *inputs: module.apply(variables, *inputs, **_mode(module, False)),
        train,
    )


def _from_call(init: Callable[..., Any], call: Callable[..., tuple[Any, Any]]) -> PureNetwork:
    return PureNetwork(
        init,
        lambda variables, *inputs: call(variables, jax.random.key(0), inputs, False)[0],
        lambda variables, key, *inputs: call(variables, key, inputs, True),
    )


def _mode(module: Any, is_training: bool) -> dict[str, Any]:
    return _taken(module, **{name: on == is_training for name, on in MODE_ARGUMENTS.items()})


def _taken(module: Any, **options: Any) -> dict[str, Any]:
    """Those of the options that a module's call names."""
    parameters = inspect.signature(type(module).__call__).parameters
    return {name: value for name, value in options.items() if name in parameters}
