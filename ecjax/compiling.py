"""Compiling a function once per device, with the options that suit it on a CPU."""

import functools
import threading
from collections.abc import Callable, Iterable
from concurrent import futures
from typing import Any

import jax
import jax.numpy as jnp

from ecjax import platforms

Options = dict[str, Any]

# Compiles physics in half the time. It would slow learners by a fifth.
QUICK: Options = {"xla_cpu_use_fusion_emitters": False}
# Compiles ten times sooner, for code that runs once.
UNOPTIMIZED: Options = QUICK | {"xla_backend_optimization_level": 0}
# Eigen beats the default library by a fifth on networks of Atari's size.
EIGEN: Options = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE"}
# Where a CPU has AVX-512, this gains about a twentieth.
WIDE_VECTORS: Options = {"xla_cpu_prefer_vector_width": 512}

# Merging the products that share a kernel takes more kernels to join their inputs than it saves.
ON_GPU: Options = {"xla_gpu_dot_merger_threshold_mb": 0}

# Compiling one MJX body takes gigabytes, so a machine with many cores must not do them all at once.
AT_ONCE = 2
_compiling = threading.Semaphore(AT_ONCE)


def strongly_typed(tree: Any) -> Any:
    """Weak types that differ between calls would compile a program twice."""
    return jax.tree.map(lambda x: jax.lax.convert_element_type(x, jnp.result_type(x)), tree)


class Compiled:
    """A function that is compiled once per device, however many threads ask for it at once."""

    def __init__(
        self,
        function: Callable[..., Any],
        donate: tuple[int, ...] = (),
        on_cpu: Options | None = None,
    ) -> None:
        def typed(*args: Any) -> Any:
            return strongly_typed(function(*args))

        typed.__name__ = getattr(function, "func", function).__name__
        self.jitted = jax.jit(typed, donate_argnums=donate)
        self._on_cpu = on_cpu or {}
        self._executables: dict[Any, jax.stages.Compiled] = {}
        self._lock = threading.Lock()

    def trace(self, device: Any, *args: Any) -> jax.stages.Traced:
        """`args` may be shapes alone, and `device` one that can only be compiled for."""
        there = jax.sharding.SingleDeviceSharding(device)
        shapes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, _dtype(x), sharding=there), args
        )
        with platforms.accelerated(platforms.is_accelerator(device)):
            return self.jitted.trace(*shapes)

    def prepare(self, device: Any, *args: Any) -> jax.stages.Compiled:
        key = device, platforms.is_accelerator(device)
        if key not in self._executables:
            with self._lock, _compiling:
                if key not in self._executables:
                    options = known({"cpu": self._on_cpu, "gpu": ON_GPU}.get(device.platform, {}))
                    # Lowering traces too, as for random keys.
                    with platforms.accelerated(key[1]):
                        lowered = self.trace(device, *args).lower()
                    self._executables[key] = lowered.compile(options)
        return self._executables[key]

    def __call__(self, device: Any, *args: Any) -> Any:
        return self.prepare(device, *args)(*args)


def _dtype(array: Any) -> Any:
    return jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True)


def side_by_side(function: Callable[..., Any], *arguments: Iterable[Any]) -> list[Any]:
    """Map a function that compiles. An error or Ctrl-C does not wait for the other calls."""
    threads = futures.ThreadPoolExecutor(AT_ONCE)
    try:
        return list(threads.map(function, *arguments))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def known(options: Options) -> Options:
    """XLA drops options between releases, and these only save time."""
    return {name: value for name, value in options.items() if _is_known(name, value)}


@functools.cache
def _is_known(name: str, value: Any) -> bool:
    try:
        jax.jit(lambda: None).lower().compile({name: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True
