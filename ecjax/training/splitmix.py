"""SplitMix64 (Steele, Lea and Flood, 2014) as a JAX random generator.

The loop draws a few numbers at every step. On a CPU, JAX's own generator takes most of a tabular
step to make them, while this one fuses into the work around it. A key is a 64-bit state, held as
two words, and its n-th output serves both as random bits and as its n-th child key.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.random import define_prng_impl

Words = tuple[Array, Array]
GOLDEN = 0x9E3779B97F4A7C15


def _times(x: Words, constant: int) -> Words:
    high, low = (jnp.full_like(x[0], np.uint32(word)) for word in divmod(constant, 2**32))
    return x[0] * low + x[1] * high + jax.lax.mulhi(x[1], low), x[1] * low


def _xorshift(x: Words, bits: int) -> Words:
    return x[0] ^ (x[0] >> bits), x[1] ^ ((x[1] >> bits) | (x[0] << (32 - bits)))


def _output(key: Array, position: Array) -> Words:
    high, low = _times((jnp.zeros_like(position), position), GOLDEN)
    x = key[0] + high + (key[1] + low < low), key[1] + low
    x = _times(_xorshift(x, 30), 0xBF58476D1CE4E5B9)
    x = _times(_xorshift(x, 27), 0x94D049BB133111EB)
    return _xorshift(x, 31)


def _positions(shape: tuple[int, ...]) -> Array:
    return jnp.arange(1, math.prod(shape) + 1, dtype=jnp.uint32).reshape(shape)


def _split(key: Array, shape: tuple[int, ...]) -> Array:
    return jnp.stack(_output(key, _positions(shape)), axis=-1)


def _random_bits(key: Array, bit_width: int, shape: tuple[int, ...]) -> Array:
    high, low = _output(key, _positions(shape))
    if bit_width == 64:
        return (high.astype(jnp.uint64) << 32) | low
    return high.astype(f"uint{bit_width}")


SPLITMIX = define_prng_impl(
    key_shape=(2,),
    seed=lambda seed: jnp.stack([jnp.uint32(0), seed.astype(jnp.uint32)]),
    split=_split,
    random_bits=_random_bits,
    fold_in=lambda key, data: jnp.stack(_output(key, ~jnp.asarray(data, jnp.uint32))),
    name="splitmix64",
    tag="smx",
)
