"""Any Gymnasium id, through Gymnasium's vector API."""

from typing import Any

import gymnasium
import numpy as np

from ecjax.envs.base import HostEnv, Pool, Spec, TimeStep, make_spec, rendering
from ecjax.errors import InputError


def make(name: str, time_limit: int | None = None, **_: Any) -> HostEnv:
    return GymnasiumEnv(name, time_limit)


class GymnasiumEnv(HostEnv):
    def __init__(self, name: str, time_limit: int | None) -> None:
        self._name = name
        try:
            env = gymnasium.make(name, max_episode_steps=time_limit)
        except (gymnasium.error.Error, ImportError) as error:
            raise InputError(f"Gymnasium cannot make {name}: {error}") from None
        env.close()
        assert env.spec is not None
        # Spaces are checked first, since no time limit would mend them.
        limit = env.spec.max_episode_steps or 0
        self.spec = make_spec(f"gymnasium/{name}", env.observation_space, env.action_space, limit)
        if not limit:
            raise InputError(f"gymnasium/{name} has no time limit; add --set time_limit=1000")
        layer: Any = env
        while isinstance(layer, gymnasium.Wrapper):
            if isinstance(layer, gymnasium.wrappers.Autoreset):
                raise InputError(
                    f"gymnasium/{name} resets by itself, which hides where episodes end; "
                    "remove its Autoreset wrapper"
                )
            layer = layer.env
        self.details = {"library": "gymnasium", "version": gymnasium.__version__}
        self.can_render = "rgb_array" in env.metadata.get("render_modes", ())
        self.is_users_code = not type(layer).__module__.startswith("gymnasium.")

    def open(self, seeds: list[int], threads: int, render: bool = False) -> Pool:
        options: dict[str, Any] = {"render_mode": "rgb_array"} if render else {}
        vector = gymnasium.vector.SyncVectorEnv(
            [lambda: gymnasium.make(self._name, self.spec.time_limit, **options)] * len(seeds),
            autoreset_mode=gymnasium.vector.AutoresetMode.DISABLED,
        )
        return GymnasiumPool(vector, [seed % 2**32 for seed in seeds], self.spec)


class GymnasiumPool(Pool):
    def __init__(self, vector: Any, seeds: list[int], spec: Spec) -> None:
        self._vector, self._seeds, self._spec = vector, seeds, spec
        actions = vector.single_action_space
        self._actions = np.zeros((len(seeds), *actions.shape), actions.dtype)
        # Discrete spaces need not count from zero.
        self._first_action = getattr(actions, "start", 0)
        self._first_state = getattr(vector.single_observation_space, "start", 0)

    def reset(self) -> np.ndarray:
        return self._observed(self._vector.reset(seed=self._seeds)[0])

    def send(self, actions: np.ndarray, only: np.ndarray | None = None) -> None:
        # The vector API steps every environment; the others repeat their last action.
        self._rows = slice(None) if only is None else only
        self._actions[self._rows] = actions + self._first_action

    def receive(self) -> TimeStep:
        final_obs, reward, terminated, truncated, _ = self._vector.step(self._actions.copy())
        obs = final_obs = self._observed(final_obs)
        ended = terminated | truncated
        if ended.any():
            obs = self._observed(self._vector.reset(options={"reset_mask": ended})[0])
        reward = reward.astype(np.float32)
        return TimeStep(
            *(x[self._rows] for x in (obs, final_obs, reward, terminated, ended, reward))
        )

    def picture(self) -> np.ndarray:
        with rendering():
            return self._vector.render()[0]

    def close(self) -> None:
        self._vector.close()

    def _observed(self, obs: np.ndarray) -> np.ndarray:
        return (obs - self._first_state).astype(self._spec.obs_dtype)
