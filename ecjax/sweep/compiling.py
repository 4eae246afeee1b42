"""Compiling a function once per device, with the options that suit it on a CPU."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import jax

from ecjax import platforms
from ecjax.sweep import loop
from ecjax.sweep.recipe import Recipe

Options = dict[str, Any]

# Compiles physics in half the time. It would slow learners by a fifth.
QUICK: Options = {"xla_cpu_use_fusion_emitters": False}
# Compiles ten times sooner, for code that runs once.
UNOPTIMIZED: Options = QUICK | {"xla_backend_optimization_level": 0}
# Eigen beats the default library by a fifth on networks of Atari's size.
EIGEN: Options = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE"}
# Otherwise barriers are dropped before fusion, which repeats draws and norms at every use.
# The pass that makes one kernel of a small loop must go too: a barrier there ends the process.
KEEP_BARRIERS: Options = {
    "xla_disable_hlo_passes": "cse_barrier_expander,small-while-loop-hoisting"
}
# Where a CPU has AVX-512, this gains about a twentieth.
WIDE_VECTORS: Options = {"xla_cpu_prefer_vector_width": 512}

# Compiling one MJX body takes gigabytes, so a machine with many cores must not do them all at once.
_compiling = threading.Semaphore(2)


def learning_options(recipe: Recipe) -> Options:
    is_large = any(stride > 1 for _, _, stride in recipe.shapes.conv)
    needs_barriers = recipe.agent != "ddqn"
    return WIDE_VECTORS | (EIGEN if is_large else {}) | (KEEP_BARRIERS if needs_barriers else {})


class Compiled:
    """A function that is compiled once per device, however many threads ask for it at once."""

    def __init__(
        self,
        function: Callable[..., Any],
        donate: tuple[int, ...] = (),
        on_cpu: Options | None = None,
    ) -> None:
        def typed(*args: Any) -> Any:
            return loop.strongly_typed(function(*args))

        typed.__name__ = getattr(function, "func", function).__name__
        self.jitted = jax.jit(typed, donate_argnums=donate)
        self._on_cpu = on_cpu or {}
        self._executables: dict[Any, Callable[..., Any]] = {}
        self._lock = threading.Lock()

    def prepare(self, device: Any, *args: Any) -> Callable[..., Any]:
        if device not in self._executables:
            with (
                self._lock,
                _compiling,
                jax.default_device(device),
                platforms.accelerated(device.platform != "cpu"),
            ):
                if device not in self._executables:
                    options = known(self._on_cpu) if device.platform == "cpu" else {}
                    self._executables[device] = self.jitted.lower(*args).compile(options)
        return self._executables[device]

    def __call__(self, device: Any, *args: Any) -> Any:
        return self.prepare(device, *args)(*args)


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
