"""envpool's tasks, as pools that give one real transition for each step."""

import contextlib
import copy
import dataclasses
import json
import math
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Mapping
from typing import Any

import envpool
import gymnasium
import numpy as np

from ecjax.envs import envpool_params, keys
from ecjax.envs.base import TRIAL_STEPS, HostEnv, Pool, TimeStep, rendering
from ecjax.envs.envpool_families import FAMILIES, family_of, names, timing, why_unlisted
from ecjax.envs.spaces import Spec, make_spec
from ecjax.errors import InputError
from ecjax.messages import say

__all__ = ["make", "names", "why_unlisted"]

# The paper's protocol. envpool's own defaults differ, and may change.
ATARI_PROTOCOL = {
    "noop_max": 30,
    "frame_skip": 4,
    "stack_num": 4,
    "img_height": 84,
    "img_width": 84,
    "gray_scale": True,
    "use_fire_reset": True,
    # envpool's own would play up to 30 no-ops after each lost life, and drop their points.
    "episodic_life": False,
    "reward_clip": True,
    "full_action_space": False,
}
FIRE = 1
# The games with several lives whose second action is not FIRE, by ale-py 0.12's action sets.
WITHOUT_FIRE = (
    "asterix",
    "crazy_climber",
    "frogger",
    "kung_fu_master",
    "lost_luggage",
    "ms_pacman",
    "pacman",
    "tutankham",
)
# What the step of FIRE adds to. The number of lives is a level, not an amount.
ATARI_AMOUNTS = ("reward", "terminated")
# The picture holds small codes, not brightness. The mission is the characters of its text.
MINIGRID_DIVISORS = {"image": 1, "mission": 255}
# At an ending, Procgen's level_seed is the next level's. Football counts the spare step as left.
UNTRACKED = ("env_id", "level_seed", "steps_left")
TRIAL_SECONDS = 120


def make(
    name: str,
    time_limit: int | None = None,
    sticky_actions: float = 0.0,
    params: Mapping[str, Any] | None = None,
    track: tuple[str, ...] = (),
    **_: Any,
) -> HostEnv:
    checked = envpool_params.checked(name, params or {})
    return EnvpoolEnv(name, time_limit, sticky_actions, checked, track)


class EnvpoolEnv(HostEnv):
    def __init__(
        self,
        name: str,
        time_limit: int | None,
        sticky_actions: float,
        params: dict[str, Any],
        track: tuple[str, ...],
    ) -> None:
        family, protocol = FAMILIES[family_of(name)], {}
        if family.defaults == "atari":
            protocol = ATARI_PROTOCOL | {"repeat_action_probability": sticky_actions} | params
        limit, clock = timing(name, time_limit, params)
        self._name, self._params, self._options = name, params, clock | protocol | params
        task = envpool.make_spec(name, **self._options)
        # Gymnasium warns that the bounds lose precision.
        with warnings.catch_warnings(action="ignore"):
            self.spaces = task.gymnasium_observation_space, _actions(task.gymnasium_action_space)
        self.spec = make_spec(
            f"envpool/{name}", *self.spaces, limit, family.defaults, family.channels
        )
        if family_of(name) == "minigrid":
            each = self.spec.obs_parts
            scaled = (p._replace(divisor=MINIGRID_DIVISORS.get(str(p.path[0]), 1)) for p in each)
            self.spec = dataclasses.replace(self.spec, obs_parts=tuple(scaled))
        keys.refuse_unknown_tracked(f"envpool/{name}", track, _trackable(task))
        self.tracked, self.can_render = tuple(track), family_of(name) != "toy_text"
        self.details = {"library": "envpool", "version": envpool.__version__}
        self.details |= ({"max_episode_steps": time_limit} if time_limit else {}) | protocol
        if family.defaults == "atari":
            self._fires = task.config.task not in WITHOUT_FIRE
            self.details |= {"episodic_life": True, "scoring": "every point after a lost life"}

    def try_out(self) -> None:
        # Sizes and names are what a simulator may fail to be built from.
        is_risky = not all(isinstance(value, float | bool) for value in self._params.values())
        one_step = "step(pool.action_space.sample()[None])"
        if is_risky and (failure := _try_apart(self._name, self._options, one_step)):
            raise InputError(
                f"envpool/{self._name} fails with {self._params} ({failure}); change env_params"
            )
        if FAMILIES[family_of(self._name)].may_ignore_seeds and self._ignores_seeds():
            say(
                f"envpool/{self._name} plays alike for every seed, unlike the task that it copies; "
                "do not set its scores against that task's"
            )

    def _ignores_seeds(self) -> bool:
        seeds, space = [1, 2, 3, 4], copy.deepcopy(self.spaces[1])
        space.seed(0)
        with contextlib.closing(self.open(seeds, 1)) as pool:
            seen = [pool.reset()]
            for _ in range(TRIAL_STEPS):
                pool.send(np.stack([space.sample()] * len(seeds)))
                seen.append(pool.receive().obs)
        return all(np.all(obs == obs[0]) for obs in seen)

    def open(self, seeds: list[int], threads: int, render: bool = False) -> Pool:
        options = self._options | ({"render_mode": "rgb_array"} if render else {})
        if render and self.spec.family == "body" and _try_apart(self._name, options, "render()"):
            raise InputError(
                f"envpool/{self._name} cannot render here, for lack of OpenGL; install EGL and set "
                "LD_PRELOAD='libEGL.so.1 libGL.so.1', or leave --video out"
            )
        is_atari = self.spec.family == "atari"
        # The emulator takes −1 for no seed at all. No other simulator has the lowest number.
        seeds = [-(2**31) if is_atari and seed == -1 else seed for seed in seeds]
        pool = envpool.make_gymnasium(
            self._name, num_envs=len(seeds), seed=seeds, num_threads=threads, **options
        )
        with warnings.catch_warnings(action="ignore"):
            pool.observation_space  # noqa: B018 (the first use warns, as above)
        if is_atari:
            return AtariPool(pool, self.spec, self.tracked, self._fires)
        return EnvpoolPool(pool, self.spec, self.tracked)


def _actions(space: Any) -> Any:
    """envpool declares several choices at once as a Box of whole numbers."""
    if isinstance(space, gymnasium.spaces.Box) and space.low.dtype.kind != "f":
        return gymnasium.spaces.MultiDiscrete(space.high - space.low + 1, start=space.low)
    return space


def _trackable(task: Any) -> list[str]:
    entries = task.state_array_spec.items()
    found = (key[5:] for key, x in entries if key[:5] == "info:" and abs(math.prod(x.shape)) == 1)
    return [key for key in found if key.isidentifier() and key not in UNTRACKED]


def _try_apart(name: str, options: dict[str, Any], call: str) -> str | None:
    """How a call fails, if it does. envpool can end the process, so another one tries it."""
    trial = (
        "import envpool, json, sys; "
        "pool = envpool.make_gymnasium(sys.argv[1], **json.loads(sys.argv[2])); "
        f"pool.reset(); pool.{call}"
    )
    command = [sys.executable, "-c", trial, name, json.dumps(options)]
    with tempfile.TemporaryDirectory() as scratch:
        try:
            done = subprocess.run(command, cwd=scratch, capture_output=True, timeout=TRIAL_SECONDS)
        except subprocess.TimeoutExpired:
            return f"no answer in {TRIAL_SECONDS} seconds"
    lines = done.stderr.decode(errors="replace").strip().splitlines() or ["it crashes"]
    return lines[-1].strip()[:200] if done.returncode else None


class EnvpoolPool(Pool):
    def __init__(self, pool: Any, spec: Spec, tracked: tuple[str, ...]) -> None:
        self._pool, self._spec, self._tracked = pool, spec, tracked

    def reset(self) -> np.ndarray:
        self._times = np.zeros(len(self._pool), int)
        return self._spec.agent_obs(self._pool.reset()[0])

    def send(self, actions: np.ndarray, only: np.ndarray | None = None) -> None:
        self._pool.send(actions, only)

    def receive(self) -> TimeStep:
        seen, reward, terminated, truncated, info = self._pool.recv()
        obs = final_obs = self._spec.agent_obs(seen)
        ids = info["env_id"]
        times = self._times[ids] + 1
        ended = terminated | truncated | (times >= self._spec.time_limit)
        if ended.any():
            # envpool would spend the next call on the reset, and drop its action.
            obs = final_obs.copy()
            obs[ended], times[ended] = self._spec.agent_obs(self._pool.reset(ids[ended])[0]), 0
        self._times[ids] = times
        return TimeStep(obs, final_obs, reward, terminated, ended, reward, info=self._numbers(info))

    def picture(self) -> np.ndarray:
        with rendering():
            return self._pool.render()[0]

    def close(self) -> None:
        self._pool.close()

    def _numbers(self, info: Mapping[str, np.ndarray]) -> dict[str, np.ndarray] | None:
        return {key: info[key].astype(np.float32).ravel() for key in self._tracked} or None


class AtariPool(EnvpoolPool):
    """A lost life ends the bootstrap but not the game, which goes on with one step of FIRE."""

    def __init__(self, pool: Any, spec: Spec, tracked: tuple[str, ...], fires: bool) -> None:
        super().__init__(pool, spec, tracked)
        self._fires = fires

    def reset(self) -> np.ndarray:
        obs, info = self._pool.reset()
        self._lives = info["lives"].copy()
        return obs

    def receive(self) -> TimeStep:
        final_obs, reward, terminated, truncated, info = self._pool.recv()
        ids, lives, score = info["env_id"], info["lives"].copy(), info["reward"].copy()
        obs, ended, numbers = final_obs, terminated | truncated, self._numbers(info) or {}
        lost = (lives < self._lives[ids]) & (lives > 0)

        def step(rows: np.ndarray) -> tuple[Mapping[str, np.ndarray], np.ndarray]:
            obs[rows], _, over, truncated, after = self._pool.step(
                np.full(rows.sum(), FIRE), ids[rows]
            )
            lives[rows] = after["lives"]
            return after, over | truncated

        if lost.any() or ended.any():
            obs, going_on = final_obs.copy(), lost & ~ended
            if self._fires and going_on.any():
                after, ended[going_on] = step(going_on)
                score[going_on] += after["reward"]
                for key in numbers.keys() & ATARI_AMOUNTS:
                    numbers[key][going_on] += after[key]
            if ended.any():
                # This call starts a new game, and its action is dropped.
                step(ended)
        self._lives[ids] = lives
        return TimeStep(
            obs, final_obs, reward, terminated | lost, ended, score, info=numbers or None
        )
