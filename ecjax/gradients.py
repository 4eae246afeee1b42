"""Hand-written gradients that leave `jax.jvp` working, which `jax.custom_vjp` does not.

The tangent is computed by a linear primitive, whose transpose is the hand-written gradient.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Function = Callable[..., Any]


def with_gradient(
    fast: Function, forward: Function, backward: Function, plain: Function
) -> Function:
    """`fast`, a function of arrays, with `forward` and `backward` as in `jax.custom_vjp`.

    `forward` saves a tuple of arrays. `jax.jvp` differentiates `plain`, which equals `fast`.
    """
    function = jax.custom_jvp(fast)

    @function.defjvp
    def with_tangent(inputs: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
        out, saved = forward(*inputs)
        count = len(inputs)
        return out, _tangent.bind(
            *inputs,
            *saved,
            *tangents,
            push=lambda *arrays: jax.jvp(plain, arrays[:count], arrays[-count:])[1],
            pull=lambda grad, *known: backward(known[count:], grad),
            count=count,
        )

    return function


def with_gradient_after_vmap(function: Function) -> Function:
    """The same function. Under `vmap(grad(...))` it gets the operations of `grad(vmap(...))`."""
    return with_gradient(
        function,
        lambda *inputs: (function(*inputs), inputs),
        lambda inputs, grad: _pull_back(function)(grad, *inputs),
        function,
    )


def _pull_back(function: Function) -> Function:
    def plain(grad: Array, *inputs: Array) -> tuple[Array, ...]:
        return jax.vjp(function, *inputs)[1](grad)

    def batched(size: int, has_axis: list[bool], *arrays: Array) -> Any:
        pairs = zip(arrays, has_axis, strict=True)
        whole = (x if is_whole else jax.lax.broadcast(x, (size,)) for x, is_whole in pairs)
        return _pull_back(jax.vmap(function))(*whole), (True,) * (len(arrays) - 1)

    with_rule = jax.custom_batching.custom_vmap(plain)
    with_rule.def_vmap(batched)
    # JAX cannot take the gradient of a function that has a rule for vmap.
    differentiable = jax.custom_jvp(lambda *arrays: with_rule(*arrays))
    # The value comes from the function itself, since vmap must give both the same axes.
    differentiable.defjvp(lambda x, tangents: (differentiable(*x), jax.jvp(plain, x, tangents)[1]))
    return differentiable


def _evaluate(*arrays: Array, push: Function, **_: Any) -> Array:
    return push(*arrays)


def _shape(*arrays: Any, push: Function, **_: Any) -> Any:
    return jax.make_jaxpr(push)(*arrays).out_avals[0]


def _differentiate(arrays: Any, tangents: Any, *, push: Function, **_: Any) -> tuple[Array, Array]:
    return jax.jvp(push, tuple(arrays), tuple(map(ad.instantiate_zeros, tangents)))


def _transpose(grad: Any, *arrays: Any, pull: Function, count: int, **_: Any) -> list[Any]:
    known, tangents = arrays[:-count], arrays[-count:]
    grads = zip(tangents, pull(ad.instantiate_zeros(grad), *known), strict=True)
    return [None] * len(known) + [g if ad.is_undefined_primal(t) else None for t, g in grads]


def _batch(
    arrays: Any, axes: Any, *, push: Function, pull: Function, count: int
) -> tuple[Any, int]:
    def pull_all(grad: Array, *known: Array) -> list[Array]:
        grads = jax.vmap(pull, (0, *axes[:-count]))(grad, *known)
        return [
            g.sum(axis=0) if axis is None else jax.numpy.moveaxis(g, 0, axis)
            for g, axis in zip(grads, axes[-count:], strict=True)
        ]

    return _tangent.bind(*arrays, push=jax.vmap(push, tuple(axes)), pull=pull_all, count=count), 0


_tangent = Primitive("ecjax_tangent")
_tangent.def_impl(_evaluate)
_tangent.def_abstract_eval(_shape)
mlir.register_lowering(_tangent, mlir.lower_fun(_evaluate, multiple_results=False))
ad.primitive_jvps[_tangent] = _differentiate
ad.primitive_transposes[_tangent] = _transpose
batching.primitive_batchers[_tangent] = _batch
