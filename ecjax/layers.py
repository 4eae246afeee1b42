"""Matrix products and convolutions, arranged to stay fast inside vmap and compiled loops."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

# Up to this many inputs per window, laying the windows out beats a real convolution.
SMALL_WINDOW = 128

# The backward passes below transpose on purpose. Barriers keep XLA from undoing that.
_hold = jax.lax.optimization_barrier


@jax.custom_vjp
def matmul(x: Array, kernel: Array) -> Array:
    """`x @ kernel` for two matrices. Its gradient transposes activations, never the kernel."""
    return x @ kernel


def _matmul_backward(saved: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
    x, kernel = saved
    return _hold(kernel @ _hold(grad.T)).T, _hold(_hold(x).T) @ grad


matmul.defvjp(lambda x, kernel: (x @ kernel, (x, kernel)), _matmul_backward)


def convolve(images: Array, kernel: Array, bias: Array, stride: int) -> Array:
    """An unpadded convolution of `[B, H, W, C]` with `[size, size, C, F]`, plus a bias `[F]`."""
    size, _, channels, features = kernel.shape
    if stride > 1 or size * size * channels > SMALL_WINDOW:
        return _convolve(images, kernel, stride) + bias[None, None, None]
    bands = _shifts(jnp.concatenate(_shifts(images, size, axis=2), axis=-1), size, axis=1)
    # A column of ones takes the bias, and its gradient, through the same product.
    windows = jnp.concatenate([*bands, jnp.ones_like(bands[0][..., :1])], axis=-1)
    weights = jnp.concatenate([kernel.reshape(-1, features), bias[None]])
    return (windows.reshape(-1, len(weights)) @ weights).reshape(*windows.shape[:-1], features)


def _shifts(images: Array, size: int, axis: int) -> list[Array]:
    span = images.shape[axis] - size + 1
    return [jax.lax.slice_in_dim(images, at, at + span, axis=axis) for at in range(size)]


_plain = functools.partial(jax.lax.conv_general_dilated, dimension_numbers=("NHWC", "HWIO", "NHWC"))


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _convolve(images: Array, kernel: Array, stride: int) -> Array:
    return _plain(images, kernel, (stride, stride), "VALID")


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


_convolve.defvjp(
    lambda images, kernel, stride: (_convolve(images, kernel, stride), (images, kernel)),
    _convolve_backward,
)
