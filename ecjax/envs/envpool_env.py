"""envpool's Atari, Gymnasium MuJoCo and classic-control tasks."""

import subprocess
import sys
import tempfile
import warnings
from typing import Any

import envpool
import numpy as np
from envpool.registration import registry

from ecjax.envs.base import HostEnv, Pool, TimeStep, make_spec, rendering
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
    "episodic_life": True,
    "reward_clip": True,
    "full_action_space": False,
}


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
        self.spec = make_spec(name, *self.spaces, task.config.max_episode_steps, family)
        self.details = {"library": "envpool", "version": envpool.__version__, **self._options}

    def open(self, seeds: list[int], threads: int, render: bool = False) -> Pool:
        if render and self.spec.family == "body":
            _check_opengl(self._name)
        options = self._options | ({"render_mode": "rgb_array"} if render else {})
        pool = envpool.make_gymnasium(
            self._name, num_envs=len(seeds), seed=seeds, num_threads=threads, **options
        )
        with warnings.catch_warnings(action="ignore"):
            pool.observation_space  # noqa: B018 (the first use warns, as above)
        return EnvpoolPool(pool, self.spec.obs_dtype, self.spec.family == "atari")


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
    def __init__(self, pool: Any, obs_dtype: str, is_atari: bool) -> None:
        self._pool, self._obs_dtype, self._is_atari = pool, obs_dtype, is_atari

    def reset(self) -> np.ndarray:
        return self._pool.reset()[0].astype(self._obs_dtype)

    def send(self, actions: np.ndarray, only: np.ndarray | None = None) -> None:
        self._sent = actions
        self._pool.send(actions, only)

    def receive(self) -> TimeStep:
        final_obs, reward, terminated, truncated, info = self._pool.recv()
        obs = final_obs = final_obs.astype(self._obs_dtype, copy=False)
        done = ended = terminated | truncated
        score = reward
        if self._is_atari:
            # Here `terminated` may be just a lost life, and a time-out is not a game over.
            ended, score = truncated | (info["terminated"] != 0), info["reward"]
        if done.any():
            # envpool would spend the next call on the reset and drop its action. `reset(ids)`
            # is no way out: after a lost life it restarts the whole game.
            obs = final_obs.copy()
            obs[done], *_, after = self._pool.step(self._sent[done], info["env_id"][done])
            if self._is_atari:
                # The game can also end during the no-ops that follow a lost life.
                restarted = np.all(obs[done] == obs[done][:, :1], axis=(1, 2, 3))
                ended[done] |= restarted & (after["lives"] > info["lives"][done])
        return TimeStep(obs, final_obs, reward, terminated, ended, score)

    def picture(self) -> np.ndarray:
        with rendering():
            return self._pool.render()[0]

    def close(self) -> None:
        self._pool.close()
