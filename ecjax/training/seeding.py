"""Every random stream of a run, derived from its seed alone."""

import enum

import jax
from jax import Array
from jax.typing import ArrayLike

from ecjax.training.splitmix import SPLITMIX

STANDARD = "threefry2x32"
_PRIME = 2**31 - 1
_MAX_ENVS = 4096


class Stream(enum.IntEnum):
    WEIGHTS = 0
    STARTS = 1
    ACTING = 2
    SAMPLING = 3
    LEARNING = 4
    TESTING = 5


def stream_key(seed: ArrayLike, stream: Stream) -> Array:
    return jax.random.fold_in(jax.random.key(seed, impl=STANDARD), int(stream))


def chain(seed: ArrayLike, stream: Stream) -> Array:
    """The start of a chain of keys, as plain numbers that a checkpoint can hold."""
    return jax.random.key_data(stream_key(seed, stream))


def advance(link: Array, count: int) -> tuple[Array, Array]:
    """The next link of a chain, and `count` keys."""
    keys = jax.random.split(jax.random.wrap_key_data(link, impl=SPLITMIX), count + 1)
    return jax.random.key_data(keys[0]), keys[1:]


def standard(keys: Array) -> Array:
    """Keys for environments, whose code may need JAX's own generator."""
    return jax.random.wrap_key_data(jax.random.key_data(keys), impl=STANDARD)


def training_seeds(seed: int, count: int, cycle: int) -> list[int]:
    """Seeds for host simulators that start at `cycle`. No two runs of a sweep share one at 0."""
    return [(seed * _MAX_ENVS + env + cycle * 1_327_217_885) % _PRIME for env in range(count)]


def testing_seeds(seed: int, count: int, repeat: int = 0) -> list[int]:
    """Negative, so that no training simulator has one."""
    return [-1 - value for value in training_seeds(seed, count, repeat)]
