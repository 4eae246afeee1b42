"""The contract between the loop and every environment."""

import abc
import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ecjax.errors import InputError


@dataclass(frozen=True)
class Spec:
    """What an agent has to know about a task."""

    family: str
    """Picks the defaults: vector, image, body, atari or grid."""
    time_limit: int
    obs_shape: tuple[int, ...]
    obs_dtype: str
    num_states: int | None
    """Set if observations are state numbers."""
    num_actions: int | None
    """Set if actions are discrete. Otherwise the three fields below describe them."""
    action_shape: tuple[int, ...] = ()
    action_low: tuple[float, ...] = ()
    action_high: tuple[float, ...] = ()

    @property
    def image_side(self) -> int | None:
        """The shorter side, if observations are images."""
        if self.family == "atari":
            return min(self.obs_shape[1:])
        return min(self.obs_shape[:2]) if self.family == "image" else None

    def env_action(self, action: Array) -> Array:
        """Map the agent's actions, flat and in [−1, 1] if continuous, to the task's."""
        if self.num_actions is not None:
            return action
        low, high = (
            jnp.broadcast_to(jnp.array(bound, jnp.float32), action.shape)
            for bound in (self.action_low, self.action_high)
        )
        # A diverged run must not hand NaN to a simulator that its neighbours share.
        share = (jnp.nan_to_num(action) + 1) / 2
        scaled = jnp.clip(low * (1 - share) + high * share, low, high)
        return scaled.reshape(*action.shape[:-1], *self.action_shape)


class TimeStep(NamedTuple):
    """One real transition per environment. An episode that ends is restarted in the same call."""

    obs: Any
    """What to act on next: the new start, if the episode ended."""
    final_obs: Any
    """The state really reached."""
    reward: Any
    """What the agent learns from."""
    terminated: Any
    """The bootstrap ends. A time limit never sets this."""
    ended: Any
    """The episode is over, and is scored."""
    score: Any
    """What the episode's return adds up: the reward before any clipping."""
    valid: Any = None
    """False where the simulator broke down. None if it cannot."""


class Env(abc.ABC):
    spec: Spec
    details: dict[str, Any]
    """The library, its version and the protocol, to be saved with the results."""
    is_users_code = False
    """Whether the task may be edited while keeping its name."""
    can_render = False
    alpha_map: np.ndarray | None = None
    """A noise level per state, if the task comes with one."""
    exact_gap: Callable[[np.ndarray], np.ndarray] | None = None
    """If the model is known: maps policies `[..., S, A]` to the mean over states of v* − v^π."""


class JaxEnv(Env):
    """Pure functions over a batch of environments, which compile together with the learner."""

    takes_any_key = False
    """Whether `step` is known to work with generators other than JAX's default one."""

    @abc.abstractmethod
    def reset(self, keys: Array) -> tuple[Any, Array]:
        """States and observations, one per key."""

    def essentials(self, state: Any) -> Any:
        """The part of a state that later steps need, and so all that a loop has to carry."""
        return state

    def draw_ahead(self, state: Any, steps: int) -> Any:
        """Starts for the episodes that may begin within some steps, if `step` would else branch."""
        return None

    @abc.abstractmethod
    def step(
        self, state: Any, actions: Array, keys: Array, restart: bool = True, ahead: Any = None
    ) -> tuple[Any, TimeStep]:
        """Step them all. Without `restart`, what follows the end of an episode is undefined."""

    def pictures(self, episode: Sequence[tuple[Any, Any]]) -> Iterator[np.ndarray]:
        """If `can_render`: RGB bytes for each state and observation of one environment."""
        raise NotImplementedError


class Pool(abc.ABC):
    """A batch of simulators on the host, whose state cannot be saved."""

    @abc.abstractmethod
    def reset(self) -> np.ndarray: ...

    @abc.abstractmethod
    def send(self, actions: np.ndarray, only: np.ndarray | None = None) -> None:
        """Begin a step of all environments, or of those whose numbers are in `only`."""

    @abc.abstractmethod
    def receive(self) -> TimeStep:
        """Finish the step, with one row per environment that was sent."""

    @abc.abstractmethod
    def picture(self) -> np.ndarray:
        """RGB bytes of the first environment, if the pool was opened to render."""

    @abc.abstractmethod
    def close(self) -> None: ...


class HostEnv(Env):
    @abc.abstractmethod
    def open(self, seeds: list[int], threads: int, render: bool = False) -> Pool:
        """A pool with one environment per seed. Seeds are signed 32-bit numbers."""


@contextlib.contextmanager
def rendering() -> Iterator[None]:
    """Renderers fail in ways of their own when a display or a library is missing."""
    try:
        yield
    except Exception as error:
        raise InputError(
            f"the task cannot render here: {error}; install what it needs (without a display, "
            "Brax needs EGL and MUJOCO_GL=egl), or leave --video out"
        ) from error


def make_spec(name: str, obs: Any, actions: Any, time_limit: int, family: str = "") -> Spec:
    """Describe a task by its gymnax or Gymnasium spaces."""
    shape, dtype, num_states = _observed(name, obs)
    is_image = len(shape) == 3 and min(shape[:2]) >= 3
    family = family or ("image" if is_image else "vector")
    return Spec(family, int(time_limit), shape, dtype, num_states, *_acted(name, actions))


def _observed(name: str, space: Any) -> tuple[tuple[int, ...], str, int | None]:
    if _is_discrete(space):
        return (), "int32", int(space.n)
    _require_box(name, space, "observations")
    dtype = np.dtype(space.dtype)
    return tuple(space.shape), dtype.name if dtype.itemsize == 1 else "float32", None


def _acted(name: str, space: Any) -> tuple[Any, ...]:
    if _is_discrete(space):
        return (int(space.n),)
    _require_box(name, space, "actions")
    shape = tuple(space.shape)
    low, high = (np.broadcast_to(b, shape).ravel().tolist() for b in (space.low, space.high))
    if not all(map(math.isfinite, low + high)):
        raise InputError(f"{name} has unbounded actions; wrap it to give them finite bounds")
    return None, shape, tuple(low), tuple(high)


def _require_box(name: str, space: Any, role: str) -> None:
    if not hasattr(space, "low"):
        kind = type(space).__name__
        raise InputError(f"{name} has {kind} {role}; wrap it to give a Box or a Discrete")


def _is_discrete(space: Any) -> bool:
    return hasattr(space, "n") and not getattr(space, "shape", ())
