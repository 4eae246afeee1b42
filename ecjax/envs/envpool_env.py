"""envpool's Atari, Gymnasium MuJoCo and classic-control tasks."""

import subprocess
import sys
import tempfile
import warnings
from typing import Any

import envpool
import numpy as np
from envpool.registration import registry

from ecjax.envs.base import HostEnv, Pool, TimeStep, rendering
from ecjax.envs.spaces import Spec, make_spec
from ecjax.errors import InputError

FAMILIES = {
    "envpool.atari": "atari",
    "envpool.mujoco.gym": "body",
    "envpool.classic_control": "vector",
}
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


def names() -> list[str]:
    listed = (name for name, entry in registry.specs.items() if entry[0] in FAMILIES)
    return sorted(name for name in listed if "/" not in name)


def make(
    name: str, time_limit: int | None = None, sticky_actions: float = 0.0, **_: Any
) -> HostEnv:
    return EnvpoolEnv(name, time_limit, sticky_actions)


class EnvpoolEnv(HostEnv):
    can_render = True

    def __init__(self, name: str, time_limit: int | None, sticky_actions: float) -> None:
        family = FAMILIES[registry.specs[name][0]]
        self._name = name
        self._options: dict[str, Any] = {"max_episode_steps": time_limit} if time_limit else {}
        if family == "atari":
            self._options |= ATARI_PROTOCOL | {"repeat_action_probability": sticky_actions}
        task = envpool.make_spec(name, **self._options)
        # Gymnasium warns that the bounds lose precision.
        with warnings.catch_warnings(action="ignore"):
            self.spaces = task.gymnasium_observation_space, task.gymnasium_action_space
        self.spec = make_spec(name, *self.spaces, task.config.max_episode_steps, family, "first")
        self.details = {"library": "envpool", "version": envpool.__version__, **self._options}
        if family == "atari":
            self._fires = task.config.task not in WITHOUT_FIRE
            self.details |= {"episodic_life": True, "scoring": "every point after a lost life"}

    def open(self, seeds: list[int], threads: int, render: bool = False) -> Pool:
        if render and self.spec.family == "body":
            _check_opengl(self._name)
        options = self._options | ({"render_mode": "rgb_array"} if render else {})
        is_atari = self.spec.family == "atari"
        # The emulator takes −1 for no seed at all. No other simulator has the lowest number.
        seeds = [-(2**31) if is_atari and seed == -1 else seed for seed in seeds]
        pool = envpool.make_gymnasium(
            self._name, num_envs=len(seeds), seed=seeds, num_threads=threads, **options
        )
        with warnings.catch_warnings(action="ignore"):
            pool.observation_space  # noqa: B018 (the first use warns, as above)
        return AtariPool(pool, self.spec, self._fires) if is_atari else EnvpoolPool(pool, self.spec)


def _check_opengl(name: str) -> None:
    """Without OpenGL, envpool's MuJoCo ends the process, so another one tries first."""
    trial = (
        "import envpool, sys; pool = envpool.make_gymnasium(sys.argv[1], render_mode='rgb_array'); "
        "pool.reset(); pool.render()"
    )
    with tempfile.TemporaryDirectory() as scratch:
        done = subprocess.run([sys.executable, "-c", trial, name], cwd=scratch, capture_output=True)
    if done.returncode:
        raise InputError(
            f"envpool/{name} cannot render here, for lack of OpenGL; install EGL and set "
            "LD_PRELOAD='libEGL.so.1 libGL.so.1', or leave --video out"
        )


class EnvpoolPool(Pool):
    def __init__(self, pool: Any, spec: Spec) -> None:
        self._pool, self._spec = pool, spec

    def reset(self) -> np.ndarray:
        return self._spec.agent_obs(self._pool.reset()[0])

    def send(self, actions: np.ndarray, only: np.ndarray | None = None) -> None:
        self._sent = actions
        self._pool.send(actions, only)

    def receive(self) -> TimeStep:
        seen, reward, terminated, truncated, info = self._pool.recv()
        obs = final_obs = self._spec.agent_obs(seen)
        ended = terminated | truncated
        if ended.any():
            # envpool would spend the next call on the reset, and drop its action.
            obs = final_obs.copy()
            obs[ended] = self._spec.agent_obs(
                self._pool.step(self._sent[ended], info["env_id"][ended])[0]
            )
        return TimeStep(obs, final_obs, reward, terminated, ended, reward)

    def picture(self) -> np.ndarray:
        with rendering():
            return self._pool.render()[0]

    def close(self) -> None:
        self._pool.close()


class AtariPool(EnvpoolPool):
    """A lost life ends the bootstrap but not the game, which goes on with one step of FIRE."""

    def __init__(self, pool: Any, spec: Spec, fires: bool) -> None:
        super().__init__(pool, spec)
        self._fires = fires

    def reset(self) -> np.ndarray:
        obs, info = self._pool.reset()
        self._lives = info["lives"].copy()
        return obs

    def receive(self) -> TimeStep:
        final_obs, reward, terminated, truncated, info = self._pool.recv()
        ids, lives, score = info["env_id"], info["lives"].copy(), info["reward"].copy()
        obs, ended = final_obs, terminated | truncated
        lost = (lives < self._lives[ids]) & (lives > 0)

        def step(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            obs[rows], _, over, truncated, after = self._pool.step(
                np.full(rows.sum(), FIRE), ids[rows]
            )
            lives[rows] = after["lives"]
            return after["reward"], over | truncated

        if lost.any() or ended.any():
            obs, going_on = final_obs.copy(), lost & ~ended
            if self._fires and going_on.any():
                points, ended[going_on] = step(going_on)
                score[going_on] += points
            if ended.any():
                # This call starts a new game, and its action is dropped.
                step(ended)
        self._lives[ids] = lives
        return TimeStep(obs, final_obs, reward, terminated | lost, ended, score)
