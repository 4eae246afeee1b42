"""The default networks. All take a batch of float observations, `[B, ...]`.

Pictures beside other observations come as a tuple: each picture, then one vector for the rest.
"""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.nn.initializers import Initializer

from ecjax import layers

Convolution = tuple[int, int, int]
"""Features, kernel size and stride."""
Observations = Array | tuple[Array, ...]


class Conv(nn.Module):
    features: int
    size: int
    stride: int
    kernel_init: Initializer

    @nn.compact
    def __call__(self, images: Array) -> Array:
        shape = (self.size, self.size, images.shape[-1], self.features)
        kernel = self.param("kernel", self.kernel_init, shape, jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, (self.features,), jnp.float32)
        return layers.convolve(images, kernel, bias, self.stride)


class LayerNorm(nn.Module):
    """As flax's, with a cheaper gradient."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:], jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:], jnp.float32)
        return layers.layer_norm(x.reshape(-1, x.shape[-1]), scale, bias).reshape(x.shape)


class Encoder(nn.Module):
    """Unpadded convolutions on each `[B, H, W, C]`, if any, then dense layers; ReLU after each."""

    hidden: tuple[int, ...]
    conv: tuple[Convolution, ...] = ()
    layer_norm: bool = False
    kernel_init: Initializer = nn.initializers.lecun_normal()
    conv_norm: bool = False

    @nn.compact
    def __call__(self, obs: Observations) -> Array:
        flat = []
        for x in obs if isinstance(obs, tuple) else (obs,):
            for features, size, stride in self.conv if x.ndim > 2 else ():
                x = Conv(features, size, stride, self.kernel_init)(x)
                x = nn.relu(LayerNorm()(x) if self.conv_norm else x)
            flat.append(x.reshape(x.shape[0], -1))
        x = jnp.concatenate(flat, axis=1) if len(flat) > 1 else flat[0]
        for features in self.hidden:
            x = _Dense(features, kernel_init=self.kernel_init)(x)
            x = nn.relu(LayerNorm()(x) if self.layer_norm else x)
        return x


class QNetwork(nn.Module):
    """Observations to one value per action, `[B, num_actions]`."""

    num_actions: int
    hidden: tuple[int, ...] = (64, 64)
    conv: tuple[Convolution, ...] = ()
    layer_norm: bool = False
    conv_norm: bool = False
    """Layer norm over each convolution's features too."""
    dueling: bool = False
    """Give a state's value plus advantages whose mean is zero, both from the last hidden layer."""

    @nn.compact
    def __call__(self, obs: Observations) -> Array:
        x = Encoder(self.hidden, self.conv, self.layer_norm, conv_norm=self.conv_norm)(obs)
        heads = _Dense(self.num_actions + self.dueling)(x)
        if not self.dueling:
            return heads
        advantages, value = heads[:, :-1], heads[:, -1:]
        return value + advantages - jnp.mean(advantages, axis=1, keepdims=True)


class Actor(nn.Module):
    """Observations to actions in [−1, 1], `[B, action_size]`."""

    action_size: int
    hidden: tuple[int, ...] = (64, 64)
    conv: tuple[Convolution, ...] = ()
    layer_norm: bool = True

    def __call__(self, obs: Observations) -> Array:
        return jnp.tanh(self.unsquashed(obs, self.action_size))

    @nn.compact
    def unsquashed(self, obs: Observations, outputs: int) -> Array:
        x = Encoder(self.hidden, self.conv, self.layer_norm, _glorot)(obs)
        return _Dense(outputs, kernel_init=_near_zero)(x)


class Critic(nn.Module):
    """Observations and actions to values, `[B]`. The action joins the second layer, if any."""

    hidden: tuple[int, ...] = (64, 64)
    conv: tuple[Convolution, ...] = ()
    layer_norm: bool = True
    action_at_input: bool = False
    """Let it join the first dense layer instead."""

    @nn.compact
    def __call__(self, obs: Observations, action: Array) -> Array:
        join = 0 if self.action_at_input else min(1, len(self.hidden) - 1)
        x = Encoder(self.hidden[:join], self.conv, self.layer_norm, _glorot)(obs)
        # One layer over the concatenation, kept as two products: when many actions are tried in
        # one state, the state's share is computed once.
        width = self.hidden[join]
        joint_init = _uniform((6 / (x.shape[-1] + action.shape[-1] + width)) ** 0.5)
        x = _Dense(width, kernel_init=joint_init)(x)
        x += _Dense(width, kernel_init=joint_init, use_bias=False)(action)
        x = nn.relu(LayerNorm()(x) if self.layer_norm else x)
        x = Encoder(self.hidden[join + 1 :], (), self.layer_norm, _glorot)(x)
        return _Dense(1, kernel_init=_near_zero)(x)[:, 0]


def _uniform(limit: float) -> Any:
    return lambda key, shape, dtype: jax.random.uniform(key, shape, dtype, -limit, limit)


_glorot = nn.initializers.glorot_uniform()
_near_zero = _uniform(3e-3)


def _dot(x: Array, kernel: Array, *_: object, **__: object) -> Array:
    return layers.matmul(x, kernel)


_Dense = functools.partial(nn.Dense, dot_general=_dot)
