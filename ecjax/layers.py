"""Matrix products, convolutions and layer norm.

An accelerator gets the plain operations. A CPU gets forms, and gradients, that are arranged to be
fast under vmap and inside loops.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from ecjax.gradients import with_gradient, with_gradient_after_vmap
from ecjax.platforms import two_forms

# Up to this many inputs per window, laying the windows out beats a real convolution.
SMALL_WINDOW = 128
# Matrix kernels waste most of their work on results with no more columns than this.
NARROW = 8
NORM_EPSILON = 1e-6
# The matmul precision that multiplies in bfloat16 and adds in float32.
BFLOAT16 = "BF16_BF16_F32"

# The CPU's forms transpose on purpose. Barriers keep XLA from undoing that.
_hold = jax.lax.optimization_barrier


def matmul(x: Array, kernel: Array) -> Array:
    """`x @ kernel` for two matrices."""
    return _matmul(x, kernel)


def layer_norm(x: Array, scale: Array, bias: Array) -> Array:
    """Give each row of a matrix a mean of 0 and a variance of 1, then scale and shift it."""
    return _layer_norm(x, scale, bias)


def convolve(images: Array, kernel: Array, bias: Array, stride: int) -> Array:
    """An unpadded convolution of `[B, H, W, C]` with `[size, size, C, F]`, plus a bias `[F]`."""
    return _convolution(stride)(images, kernel, bias)


def _product(x: Array, kernel: Array) -> Array:
    """This and its gradient transpose only what is small."""
    return _by_rows(_hold(kernel.T), x) if kernel.shape[1] <= NARROW else x @ kernel


def _wide_transpose(few: Array, many: Array) -> Array:
    """`many @ few.T`, computed as its wide transpose."""
    return _hold(jnp.inner(few, many)).T


_by_rows = jax.custom_batching.custom_vmap(_wide_transpose)


@_by_rows.def_vmap
def _stack_rows(size: int, batched: list[bool], few: Array, many: Array) -> tuple[Array, bool]:
    """Matrices that share a kernel become one. Left apart, XLA would transpose them all."""
    if batched[0]:
        return jax.vmap(_wide_transpose, (0, 0 if batched[1] else None))(few, many), True
    stacked = _by_rows(few, many.reshape(size * many.shape[1], many.shape[2]))
    return stacked.reshape(*many.shape[:2], len(few)), True


def _matmul_backward(saved: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
    x, kernel = saved
    inputs, outputs = kernel.shape
    if outputs > NARROW:
        by_x = _cpu_matmul(grad, kernel.T) if inputs <= NARROW else _hold(kernel @ _hold(grad.T)).T
        return by_x, _hold(_hold(x).T) @ grad
    rows = _hold(kernel.T)
    # A short sum fuses with the work around it, which a product cannot.
    terms = (grad[:, at, None] * rows[None, at] for at in range(outputs))
    by_x = functools.reduce(jnp.add, terms) if outputs <= NARROW // 2 else grad @ rows
    return by_x, _hold(_hold(grad.T) @ x).T


_cpu_matmul: Callable[..., Array] = with_gradient(
    _product, lambda *inputs: (_cpu_matmul(*inputs), inputs), _matmul_backward, jnp.matmul
)
_matmul = two_forms(_cpu_matmul, jnp.matmul)


def _layer_norm_forward(x: Array, scale: Array, bias: Array) -> tuple[Array, tuple[Array, ...]]:
    centred = x - _row_mean(x)
    shrink = jax.lax.rsqrt(_row_mean(centred**2) + NORM_EPSILON)
    unit = centred * shrink
    return unit * scale[None] + bias[None], (unit, shrink, scale)


def _layer_norm_backward(saved: tuple[Array, ...], grad: Array) -> tuple[Array, ...]:
    unit, shrink, scale = saved
    along = grad * unit
    by_x = grad * scale[None] - _row_mean(grad, scale) - unit * _row_mean(along, scale)
    return by_x * shrink, _column_sum(along), _column_sum(grad)


def _plain_layer_norm(x: Array, scale: Array, bias: Array) -> Array:
    centred = x - jnp.mean(x, axis=1, keepdims=True)
    shrink = jax.lax.rsqrt(jnp.mean(centred**2, axis=1, keepdims=True) + NORM_EPSILON)
    return centred * shrink * scale[None] + bias[None]


_cpu_layer_norm = with_gradient(
    lambda *inputs: _layer_norm_forward(*inputs)[0],
    _layer_norm_forward,
    _layer_norm_backward,
    _plain_layer_norm,
)
_layer_norm = two_forms(_cpu_layer_norm, _plain_layer_norm)


# On a CPU these products are several times as fast as the sums that they stand for.
def _row_mean(x: Array, weights: Array | None = None) -> Array:
    weights = _hold(jnp.ones(x.shape[1], x.dtype)) if weights is None else weights
    return jnp.dot(x, weights / x.shape[1], precision="highest")[:, None]


def _column_sum(x: Array) -> Array:
    return jnp.dot(_hold(jnp.ones(len(x), x.dtype)), x, precision="highest")


@functools.cache
def _convolution(stride: int) -> Callable[..., Array]:
    bare = functools.partial(_plain, window_strides=(stride, stride), padding="VALID")
    backward = functools.partial(_convolve_backward, stride)
    with_cpu_gradient = with_gradient(bare, lambda *inputs: (bare(*inputs), inputs), backward, bare)

    # Under a plain vmap of grad, XLA would take the kernel's gradient for a forward convolution.
    with_cudnn_gradient = with_gradient_after_vmap(bare)

    def on_cpu(images: Array, kernel: Array, bias: Array) -> Array:
        if stride == 1 and math.prod(kernel.shape[:-1]) <= SMALL_WINDOW:
            return _convolve_as_product(images, kernel, bias)
        return with_cpu_gradient(images, kernel) + bias[None, None, None]

    def elsewhere(images: Array, kernel: Array, bias: Array) -> Array:
        # JAX applies this precision to products, but not to convolutions.
        if jax.default_matmul_precision.value != BFLOAT16:
            return with_cudnn_gradient(images, kernel) + bias[None, None, None]
        rounded = with_cudnn_gradient(images.astype(jnp.bfloat16), kernel.astype(jnp.bfloat16))
        return rounded.astype(kernel.dtype) + bias[None, None, None]

    return two_forms(on_cpu, elsewhere)


def _convolve_as_product(images: Array, kernel: Array, bias: Array) -> Array:
    size, _, _, features = kernel.shape
    bands = _shifts(jnp.concatenate(_shifts(images, size, axis=2), axis=-1), size, axis=1)
    # A column of ones takes the bias, and its gradient, through the same product.
    windows = jnp.concatenate([*bands, jnp.ones_like(bands[0][..., :1])], axis=-1)
    weights = jnp.concatenate([kernel.reshape(-1, features), bias[None]])
    return (windows.reshape(-1, len(weights)) @ weights).reshape(*windows.shape[:-1], features)


def _shifts(images: Array, size: int, axis: int) -> list[Array]:
    span = images.shape[axis] - size + 1
    return [jax.lax.slice_in_dim(images, at, at + span, axis=axis) for at in range(size)]


_plain = functools.partial(jax.lax.conv_general_dilated, dimension_numbers=("NHWC", "HWIO", "NHWC"))


def _convolve_backward(stride: int, saved: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
    # JAX's own gradient permutes the axes' roles. Inside a loop, XLA's CPU back end has only a
    # ten times slower kernel for that, so both gradients are written in the plain layout.
    images, kernel = saved
    size, strides = len(kernel), (stride, stride)
    padding = [(size - 1, size - 1 + (side - size) % stride) for side in images.shape[1:3]]
    flipped = _hold(jnp.flip(kernel, (0, 1)).swapaxes(2, 3))
    by_images = _plain(grad, flipped, (1, 1), padding, lhs_dilation=strides)

    by_channel, as_kernel = _hold((_hold(images).swapaxes(0, 3), grad.transpose(1, 2, 0, 3)))
    by_kernel = _hold(_plain(by_channel, as_kernel, (1, 1), "VALID", rhs_dilation=strides))
    return by_images, by_kernel[:, :size, :size].transpose(1, 2, 0, 3)
