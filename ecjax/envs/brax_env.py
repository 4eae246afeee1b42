"""Brax tasks on any back end, and any object with their interface."""

import contextlib
import io
import warnings
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ecjax.envs import mjx_search
from ecjax.envs.base import JaxEnv, TimeStep, make_spec, rendering
from ecjax.errors import InputError

TIME_LIMIT = 1000
# A simulation that is blowing up passes through huge values on its way to NaN.
LARGEST_SANE_VALUE = 1e8


def _brax_envs() -> ModuleType:
    # MJX prints a line about each optional package that it lacks.
    with contextlib.redirect_stdout(io.StringIO()):
        from brax import envs
    return envs


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Brax's model files draw deprecation notices, which MuJoCo would also log to a file."""
    import mujoco

    before = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(lambda _: None)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        mujoco.set_mju_user_warning(before)


def names() -> list[str]:
    # `fast` is a fixture of Brax's own tests.
    return sorted(set(_brax_envs()._envs) - {"fast"})


def make(name: str, time_limit: int | None = None, backend: str = "mjx", **_: Any) -> JaxEnv:
    with _quietly():
        bare = (
            _swimmer(backend)
            if name == "swimmer"
            else _brax_envs().get_environment(name, backend=backend)
        )
    env = BraxEnv(f"brax/{name}", bare, time_limit)
    env.details = {"library": "brax", "version": version("brax"), "backend": backend}
    return env


def _swimmer(backend: str) -> Any:
    """Brax offers it on `generalized` alone, whose fluid forces fail on current JAX."""
    if backend != "mjx":
        raise InputError("brax/swimmer needs fluid forces, which only mjx has working; use mjx")
    brax_envs = _brax_envs()
    env = brax_envs.get_environment("swimmer")
    brax_envs.PipelineEnv.__init__(env, env.sys, backend, env._n_frames)
    return env


class BraxState(NamedTuple):
    sim: Any
    time: Array
    spare: Any
    """The next episode's start, where `has_spare` is set."""
    has_spare: Array
    spare_key: Array
    """The key that the next start is drawn with, so that it does not matter when it is drawn."""


class BraxEnv(JaxEnv):
    def __init__(self, name: str, env: Any, time_limit: int | None) -> None:
        layer = env
        while layer is not None:
            if type(layer).__name__ in ("AutoResetWrapper", "EpisodeWrapper", "VmapWrapper"):
                raise InputError(
                    f"{name} has Brax's training wrappers, which hide the true final observation "
                    "and time-outs; pass the bare environment, as get_environment gives it"
                )
            layer = getattr(layer, "env", None)
        self._env = env
        obs = jax.eval_shape(lambda: env.reset(jax.random.key(0))).obs
        if not hasattr(obs, "shape"):
            raise InputError(f"{name} has Dict observations; wrap it to give one array")
        # Brax's actions lie in [−1, 1]; tasks with other ranges rescale them by themselves.
        self.spec = make_spec(
            name,
            SimpleNamespace(low=None, shape=obs.shape, dtype=obs.dtype),
            SimpleNamespace(low=-1.0, high=1.0, shape=(env.action_size,)),
            time_limit or TIME_LIMIT,
            family="body" if obs.ndim == 1 else "",
        )
        self.details = {"library": "brax-style"}
        self.can_render = hasattr(env, "render")
        self.is_users_code = not type(env).__module__.startswith("brax.")

    def reset(self, keys: Array) -> tuple[BraxState, Array]:
        key_data = jax.vmap(lambda key: jax.random.bits(key, (2,), jnp.uint32))(keys)
        sim = self._starts(key_data)
        never = jnp.zeros(len(keys), bool)
        state = BraxState(sim, never.astype(jnp.int32), sim, never, _next_key(key_data))
        return state, sim.obs.astype(self.spec.obs_dtype)

    def step(
        self, state: BraxState, actions: Array, keys: Array, restart: bool = True
    ) -> tuple[BraxState, TimeStep]:
        with mjx_search.stopping_early():
            sim = jax.vmap(self._env.step)(state.sim, actions)
        sim = jax.tree.map(lambda new, old: new.astype(old.dtype), sim, state.sim)
        # Ant and humanoid count a NaN height as healthy, so `done` cannot be trusted here.
        physics = [getattr(sim.pipeline_state, name, sim.reward) for name in ("q", "qd")]
        checked = [x.reshape(len(keys), -1) for x in (sim.obs, sim.reward, *physics)]
        valid = jnp.all(jnp.abs(jnp.concatenate(checked, axis=1)) < LARGEST_SANE_VALUE, axis=1)
        terminated = valid & (sim.done != 0)
        ended = terminated | ~valid | (state.time + 1 >= self.spec.time_limit)
        reward = jnp.where(valid, sim.reward, 0).astype(jnp.float32)

        state = state._replace(sim=sim, time=state.time + 1)
        if restart:
            state = self._restart(state, ended)
        obs, final_obs = (s.obs.astype(self.spec.obs_dtype) for s in (state.sim, sim))
        return state, TimeStep(obs, final_obs, reward, terminated, ended, reward, valid)

    def pictures(self, episode: Sequence[tuple[Any, Any]]) -> Iterator[np.ndarray]:
        with rendering():
            return iter(self._env.render([state.sim.pipeline_state for state, _ in episode]))

    def _restart(self, state: BraxState, ended: Array) -> BraxState:
        # A reset costs about as much as a step. Spare starts are drawn for all at once, and only
        # when some environment has ended twice since the last draw.
        refill = jnp.any(ended & ~state.has_spare)
        spare = jax.lax.cond(refill, lambda: self._starts(state.spare_key), lambda: state.spare)

        def where_ended(new: Array, old: Array) -> Array:
            return jnp.where(ended.reshape(-1, *[1] * (old.ndim - 1)), new, old)

        return BraxState(
            sim=jax.tree.map(where_ended, spare, state.sim),
            time=jnp.where(ended, 0, state.time),
            spare=spare,
            has_spare=(state.has_spare | refill) & ~ended,
            spare_key=where_ended(_next_key(state.spare_key), state.spare_key),
        )

    def _starts(self, key_data: Array) -> Any:
        with mjx_search.stopping_early():
            return jax.vmap(lambda data: self._env.reset(_key(data)))(key_data)


def _key(data: Array) -> Array:
    return jax.random.wrap_key_data(data, impl="threefry2x32")


def _next_key(key_data: Array) -> Array:
    # Folding in a small number would repeat a key that the task's own `split` makes.
    fold = jax.vmap(lambda data: jax.random.fold_in(_key(data), 2**31 - 1))
    return jax.random.key_data(fold(key_data))
