"""Trees of arrays as a few flat columns, so that a write or a gather is one operation."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


class Packer:
    """Packs rows like `example` into a column of 32-bit words. Arrays of bytes stay apart."""

    def __init__(self, example: Any) -> None:
        self._structure: Any
        self._fields, self._structure = jax.tree.flatten(jax.eval_shape(lambda row: row, example))
        if any(field.dtype.itemsize > 4 for field in self._fields):
            raise TypeError("replay holds fields of at most 32 bits; cast the example first")
        self._widths = [math.prod(field.shape) for field in self._fields]
        self._apart = [i for i, f in enumerate(self._fields) if f.dtype.itemsize == 1 and f.shape]
        self._packed = [i for i in range(len(self._fields)) if i not in self._apart]

    def zeros(self, *rows: int) -> tuple[Array, ...]:
        words = jnp.zeros((*rows, sum(self._widths[i] for i in self._packed)), jnp.int32)
        others = (jnp.zeros((*rows, self._widths[i]), self._fields[i].dtype) for i in self._apart)
        return words, *others

    def pack(self, rows: Any) -> tuple[Array, ...]:
        leaves = self._structure.flatten_up_to(rows)
        flat = [
            jnp.asarray(leaf, field.dtype).reshape(len(leaf), width)
            for leaf, field, width in zip(leaves, self._fields, self._widths, strict=True)
        ]
        words = jnp.concatenate([_to_words(flat[i]) for i in self._packed], axis=1)
        return words, *(flat[i] for i in self._apart)

    def unpack(self, words: Array, *others: Array) -> Any:
        flat = dict(zip(self._apart, others, strict=True))
        start = 0
        for i in self._packed:
            flat[i] = _from_words(words[:, start : start + self._widths[i]], self._fields[i].dtype)
            start += self._widths[i]
        return self._structure.unflatten(
            flat[i].reshape(len(words), *field.shape) for i, field in enumerate(self._fields)
        )


def _to_words(x: Array) -> Array:
    if jnp.issubdtype(x.dtype, jnp.floating):
        return jax.lax.bitcast_convert_type(x.astype(jnp.float32), jnp.int32)
    return x.astype(jnp.int32)


def _from_words(words: Array, dtype: jnp.dtype) -> Array:
    if jnp.issubdtype(dtype, jnp.floating):
        words = jax.lax.bitcast_convert_type(words, jnp.float32)
    return words.astype(dtype)
