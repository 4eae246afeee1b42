"""Brax tasks on any back end, and any object with their interface, as Playground's have."""

import contextlib
import functools
import inspect
import io
import operator
import warnings
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import version
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.interpreters import partial_eval

from ecjax.envs import keys as user_keys
from ecjax.envs import mjx_search
from ecjax.envs.base import JaxEnv, TimeStep, rendering
from ecjax.envs.jax_task import Box
from ecjax.envs.spaces import make_spec
from ecjax.errors import InputError, trying

TIME_LIMIT = 1000
# A simulation that is blowing up passes through huge values on its way to NaN.
LARGEST_SANE_VALUE = 1e8
# Positions and velocities, where Brax and Playground keep them.
PHYSICS = ("pipeline_state", "q"), ("pipeline_state", "qd"), ("data", "qpos"), ("data", "qvel")


def _brax_envs() -> ModuleType:
    # MJX prints a line about each optional package that it lacks.
    with contextlib.redirect_stdout(io.StringIO()):
        from brax import envs
    return envs


@contextlib.contextmanager
def quietly() -> Iterator[None]:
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


def make(
    name: str,
    time_limit: int | None = None,
    backend: str = "mjx",
    track: tuple[str, ...] = (),
    params: Mapping[str, Any] = {},
    **_: Any,
) -> JaxEnv:
    with quietly():
        arguments = _arguments(name, params)
        bare = (
            _swimmer(backend, arguments)
            if name == "swimmer"
            else _brax_envs().get_environment(name, backend=backend, **arguments)
        )
    env = BraxEnv(f"brax/{name}", bare, time_limit, None, track)
    env.details = {"library": "brax", "version": version("brax"), "backend": backend}
    return env


def _arguments(name: str, params: Mapping[str, Any]) -> dict[str, Any]:
    """Each task takes `n_frames` among its further keywords, and passes the others on."""
    declared = inspect.signature(_brax_envs()._envs[name]).parameters.values()
    known = {each.name: each.default for each in declared if each.kind != each.VAR_KEYWORD}
    known = {key: default for key, default in known.items() if key != "backend"} | {"n_frames": 1}
    user_keys.refuse_unknown_params(f"brax/{name}", params, known)
    return {
        key: user_keys.like(f"brax/{name}", key, value, known[key]) for key, value in params.items()
    }


def _swimmer(backend: str, arguments: dict[str, Any]) -> Any:
    """Brax offers it on `generalized` alone, whose fluid forces fail on current JAX."""
    if backend != "mjx":
        raise InputError("brax/swimmer needs fluid forces, which only mjx has working; use mjx")
    brax_envs = _brax_envs()
    env = brax_envs.get_environment("swimmer", **arguments)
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


class Starts(NamedTuple):
    """Each environment's next few starts, `[starts, envs]`, and the keys that gave them."""

    sim: Any
    key_data: Array


class BraxEnv(JaxEnv):
    def __init__(
        self,
        name: str,
        env: Any,
        time_limit: int | None = None,
        channels: str | None = None,
        track: tuple[str, ...] = (),
    ) -> None:
        layer = env
        while layer is not None:
            if type(layer).__name__.endswith(("AutoResetWrapper", "EpisodeWrapper", "VmapWrapper")):
                raise InputError(
                    f"{name} has Brax's training wrappers, which hide the true final observation "
                    "and time-outs; pass the bare environment, as get_environment gives it"
                )
            layer = getattr(layer, "env", None)
        self._name, self._env, self.tracked = name, env, track
        # Physics takes seconds to trace, and `jit` remembers the trace.
        self._reset = jax.jit(lambda key_data: env.reset(_key(key_data)))
        self._step = jax.jit(self._step_one)
        obs = self._example().obs
        known = user_keys.trackable(_reported(self._example()))
        user_keys.refuse_unknown_tracked(name, track, known)
        # Brax's actions lie in [−1, 1]; tasks with other ranges rescale them by themselves.
        self.spec = make_spec(
            name,
            jax.tree.map(lambda x: Box(-np.inf, np.inf, x.shape, x.dtype), obs),
            Box(-1.0, 1.0, (env.action_size,)),
            time_limit or TIME_LIMIT,
            family="body" if all(x.ndim <= 1 for x in jax.tree.leaves(obs)) else "",
            channels=channels,
        )
        self.details = {"library": "brax-style"}
        self.can_render = hasattr(env, "render")

    def try_out(self) -> None:
        if self.users_code:
            with trying(self._name):
                jax.eval_shape(lambda: self.play_randomly(1))

    def reset(self, keys: Array) -> tuple[BraxState, Array]:
        key_data = jax.vmap(lambda key: jax.random.bits(key, (2,), jnp.uint32))(keys)
        sim, never = jax.vmap(self._reset)(key_data), jnp.zeros(len(keys), bool)
        spare = self._only_needed(sim)
        state = BraxState(sim, never.astype(jnp.int32), spare, never, _next_key(key_data))
        return state, self.spec.agent_obs(sim.obs)

    def essentials(self, state: BraxState) -> BraxState:
        return state._replace(sim=self._only_needed(state.sim))

    def draw_ahead(self, state: BraxState, steps: int) -> Starts:
        _, chain = jax.lax.scan(lambda key, _: (_next_key(key), key), state.spare_key, length=steps)
        return Starts(jax.vmap(self._starts)(chain), chain)

    def step(
        self, state: BraxState, actions: Array, keys: Array, restart: bool = True, ahead: Any = None
    ) -> tuple[BraxState, TimeStep]:
        sim, valid = jax.vmap(self._step)(jax.vmap(self._padded)(state.sim), actions)
        terminated = valid & (sim.done.reshape(len(valid)) != 0)
        ended = terminated | ~valid | (state.time + 1 >= self.spec.time_limit)
        reward = jnp.where(valid, sim.reward.reshape(len(valid)), 0).astype(jnp.float32)
        info = {key: jnp.where(valid, x, 0) for key, x in jax.vmap(self._tracked)(sim).items()}

        state = state._replace(sim=sim, time=state.time + 1)
        if restart:
            state = self._restart(state, ended, ahead)
        obs, final_obs = (self.spec.agent_obs(s.obs) for s in (state.sim, sim))
        return state, TimeStep(obs, final_obs, reward, terminated, ended, reward, valid, info)

    def pictures(self, episode: Sequence[tuple[Any, Any]]) -> Iterator[np.ndarray]:
        with rendering():
            # Playground renders whole states.
            shown = [getattr(state.sim, "pipeline_state", state.sim) for state, _ in episode]
            return iter(self._env.render(shown))

    def _tracked(self, sim: Any) -> dict[str, Array]:
        return user_keys.picked(_reported(sim), self.tracked)

    def _restart(self, state: BraxState, ended: Array, ahead: Starts | None) -> BraxState:
        if ahead is None:
            # A CPU can branch for free. It draws spare starts for all at once, and only when some
            # environment has ended twice since the last draw.
            refill = jnp.any(ended & ~state.has_spare)
            start = jax.lax.cond(refill, lambda: self._starts(state.spare_key), lambda: state.spare)
            state = state._replace(spare=start, has_spare=state.has_spare | refill)
        else:
            is_next = jnp.all(ahead.key_data == state.spare_key[None], axis=-1)
            place = jnp.argmax(is_next, axis=0), jnp.arange(len(ended))
            start = jax.tree.map(lambda x: x.at[place].get(mode="promise_in_bounds"), ahead.sim)

        def where_ended(new: Array, old: Array) -> Array:
            return jnp.where(ended.reshape(-1, *[1] * (old.ndim - 1)), new, old)

        return state._replace(
            sim=jax.tree.map(where_ended, start, self._only_needed(state.sim)),
            time=jnp.where(ended, 0, state.time),
            has_spare=state.has_spare & ~ended,
            spare_key=where_ended(_next_key(state.spare_key), state.spare_key),
        )

    def _starts(self, key_data: Array) -> Any:
        return self._only_needed(jax.vmap(self._reset)(key_data))

    def _step_one(self, before: Any, action: Array) -> tuple[Any, Array]:
        """One environment's next state, and whether the simulator has held up."""
        with mjx_search.stopping_early():
            sim = self._env.step(before, action)
        sim = jax.tree.map(lambda new, like: jnp.asarray(new, like.dtype), sim, self._example())
        # Ant and humanoid count a NaN height as healthy, so `done` cannot be trusted here.
        physics = [getattr(getattr(sim, part, None), name, None) for part, name in PHYSICS]
        watched = jax.tree.leaves((sim.obs, sim.reward, physics))
        checked = jnp.concatenate([jnp.ravel(x) for x in watched])
        return sim, jnp.all(jnp.abs(checked) < LARGEST_SANE_VALUE)

    def _example(self) -> Any:
        found = self._reset.eval_shape(np.zeros(2, np.uint32))
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), found)

    def _padded(self, sim: Any) -> Any:
        """One environment's whole state, with zeros for the arrays that were left out."""
        return jax.tree.map(
            lambda like, x: jnp.zeros_like(like) if x is None else x, self._example(), sim
        )

    def _only_needed(self, sim: Any) -> Any:
        return jax.tree.map(lambda needed, x: x if needed else None, self._needed, sim)

    @functools.cached_property
    def _needed(self) -> Any:
        """For each array of the state, whether any later step's outcome depends on it.

        MJX's state has over a hundred arrays, and a step computes nearly all of them anew. Without
        them, a start needs no solver and a restart touches only a few.
        """

        def step(sim: Any, action: Array) -> Any:
            sim, valid = self._step(sim, action)
            return sim, (sim.reward, sim.done, valid, self._tracked(sim))

        action = jax.ShapeDtypeStruct(self.spec.action_shape, jnp.float32)
        jaxpr = jax.make_jaxpr(step)(self._example(), action).jaxpr
        nothing = jax.tree.map(lambda _: False, self._example())
        seen = jax.tree.map(lambda _: True, nothing.obs)
        needed, structure = jax.tree.flatten(nothing.replace(obs=seen))
        outcome = [True] * (len(jaxpr.outvars) - len(needed))
        per_env = self._is_per_env()
        while True:
            read = partial_eval.dce_jaxpr(jaxpr, [*needed, *outcome])[1][:-1]
            read = list(map(operator.and_, read, per_env))
            if (more := list(map(operator.or_, needed, read))) == needed:
                return jax.tree.unflatten(structure, needed)
            needed = more

    def _is_per_env(self) -> list[bool]:
        """For each array of the state. Warp has scratch space that a whole batch shares."""
        one = jax.tree.leaves(self._example())
        impl = getattr(getattr(self._example(), "data", None), "impl", None)
        if getattr(impl, "value", None) != "warp":
            return [True] * len(one)
        many = jax.eval_shape(jax.vmap(self._reset), np.zeros((2, 2), np.uint32))
        return [a.ndim > b.ndim for a, b in zip(jax.tree.leaves(many), one, strict=True)]


def _reported(sim: Any) -> dict[str, Any]:
    return {**getattr(sim, "info", {}), **getattr(sim, "metrics", {})}


def _key(data: Array) -> Array:
    return jax.random.wrap_key_data(data, impl="threefry2x32")


def _next_key(key_data: Array) -> Array:
    # Folding in a small number would repeat a key that the task's own `split` makes.
    fold = jax.vmap(lambda data: jax.random.fold_in(_key(data), 2**31 - 1))
    return jax.random.key_data(fold(key_data))
