"""Grid worlds, whose exact model also scores the policies that are learned on them."""

import copy
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ecjax import mdp
from ecjax.config.settings import SETTINGS
from ecjax.envs import keys as user_keys
from ecjax.envs.base import Env, JaxEnv, TimeStep
from ecjax.envs.spaces import Spec
from ecjax.mdp import gridmap
from ecjax.mdp.gridmap import GridMap
from ecjax.platforms import host_device

REST_REWARD = "the rest reward"


def names() -> list[str]:
    return list(gridmap.BUILT_IN)


def make(
    name: str,
    saved_text: str | None,
    time_limit: int | None = None,
    gamma: float = SETTINGS["gamma"].default,
    track: tuple[str, ...] = (),
    **_: Any,
) -> JaxEnv:
    user_keys.refuse_unknown_tracked(f"grid/{name}", track, GridEnv.tracked)
    grid = GridMap.parse(saved_text) if saved_text else GridMap.load(name)
    return _shared_env(grid, gamma, time_limit or max(1000, 4 * int(grid.free.sum())))


class GridEnv(JaxEnv):
    can_render = True
    tracked = ("falls",)
    _rest_reward: Array | None = None

    def __init__(self, grid: GridMap, gamma: float | None, time_limit: int) -> None:
        """Without `gamma`, the reward that depends on it is NaN until `with_hparams` sets it."""
        self._grid, self._start = grid, grid.start
        reached, rewards, ends = grid.moves(np.nan if gamma is None else gamma)
        if gamma is not None:
            self._model, self._host = grid.mdp(gamma), host_device()
            resting = rewards[np.isnan(grid.moves(np.nan)[1])]
            self.hparams = {REST_REWARD: np.asarray(resting[0], np.float32)} if resting.size else {}
        # One table, so that a step is one lookup. Float32 holds the cell numbers exactly.
        self._moves = np.stack([reached, rewards, ends, grid.falls], axis=-1)
        self._moves = self._moves.reshape(-1, 4).astype(np.float32)
        self.spec = Spec(
            "grid",
            time_limit,
            (),
            "int32",
            len(reached),
            len(gridmap.MOVES),
            task_obs_dtype="int32",
        )
        self.details = {"library": "ecjax grid", "map": grid.text}
        self.alpha_map = grid.alpha
        self.exact_gap = self._exact_gap

    @property
    def generic(self) -> Env:
        return _shared_env(self._grid, None, self.spec.time_limit)

    def with_hparams(self, hparams: Mapping[str, Array], count: int) -> JaxEnv:
        if REST_REWARD not in hparams:
            return self
        env = copy.copy(self)
        env._rest_reward = jnp.repeat(hparams[REST_REWARD], count)
        return env

    def reset(self, keys: Array) -> tuple[Any, Array]:
        start = jnp.full(len(keys), self._start, jnp.int32)
        return (start, jnp.zeros_like(start)), start

    def step(
        self, state: Any, actions: Array, keys: Array, restart: bool = True, ahead: Any = None
    ) -> tuple[Any, TimeStep]:
        cell, time = state
        move = cell * len(gridmap.MOVES) + actions
        found = jnp.asarray(self._moves).at[move].get(mode="promise_in_bounds")
        reached, reward, terminated = found[:, 0].astype(jnp.int32), found[:, 1], found[:, 2] != 0
        if self._rest_reward is not None:
            reward = jnp.where(jnp.isnan(reward), self._rest_reward, reward)
        ended = terminated | (time + 1 >= self.spec.time_limit)
        cell = jnp.where(ended, self._start, reached)
        state = cell, jnp.where(ended, 0, time + 1)
        info = {"falls": found[:, 3]}
        return state, TimeStep(cell, reached, reward, terminated, ended, reward, None, info)

    def pictures(self, episode: Sequence[tuple[Any, Any]]) -> Iterator[np.ndarray]:
        from PIL.ImageColor import getrgb

        ground = np.full((*self._grid.cells.shape, 3), 255, np.uint8)
        for symbol, colour in gridmap.CELL_COLOURS.items():
            ground[self._grid.cells == symbol] = getrgb(colour)
        places = np.argwhere(self._grid.free)
        for _, cell in episode:
            picture = ground.copy()
            picture[tuple(places[cell])] = getrgb("#0072B2")
            yield picture

    def _exact_gap(self, policies: np.ndarray) -> np.ndarray:
        # On the CPU, since a TPU has no float64.
        with jax.enable_x64(), jax.default_device(self._host):
            flat = policies.reshape(-1, *policies.shape[-2:]).astype(np.float64)
            # Float32 rounding would otherwise leak probability at every step.
            flat /= flat.sum(axis=-1, keepdims=True)
            values = np.asarray(_mean_values(self._model, flat))
            return (self._best_mean_value - values).reshape(policies.shape[:-2])

    @functools.cached_property
    def _best_mean_value(self) -> float:
        return float(np.mean(np.asarray(jax.jit(mdp.value_iteration)(self._model))))


_shared_env = functools.lru_cache(maxsize=64)(GridEnv)


@jax.jit
def _mean_values(model: mdp.MDP, policies: Array) -> Array:
    return jax.lax.map(lambda policy: jnp.mean(mdp.evaluate(model, policy)), policies)
