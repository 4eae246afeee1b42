"""The contract between the loop and every environment."""

import abc
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ecjax.envs.spaces import Spec
from ecjax.errors import InputError

TRIAL_STEPS = 100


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
    info: Mapping[str, Any] | None = None
    """Float32 numbers for each of the task's `tracked` keys."""


class Env(abc.ABC):
    spec: Spec
    details: dict[str, Any]
    """The library, its version and the protocol, to be saved with the results."""
    users_code: Sequence[Any] = ()
    """The objects that define the task, if it may be edited while keeping its name."""
    first_steps: str | None = None
    """A summary of the trial, if it shows parameters that `users_code` does not hold."""
    tracked: tuple[str, ...] = ()
    """The keys of its `info` that are counted."""
    can_render = False
    alpha_map: np.ndarray | None = None
    """A noise level per state, if the task comes with one."""
    exact_gap: Callable[[np.ndarray], np.ndarray] | None = None
    """If the model is known: maps policies `[..., S, A]` to the mean over states of v* − v^π."""
    hparams: Mapping[str, np.ndarray] = {}
    """What `generic` needs, as traced numbers, to be this task."""

    @property
    def generic(self) -> "Env":
        """What programs are compiled for. Tasks that differ only in `hparams` share it."""
        return self

    def try_out(self) -> None:  # noqa: B027 (a library's own tasks need no trial)
        """Play a little, and refuse a task that would fail or be misread."""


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

    def with_hparams(self, hparams: Mapping[str, Array], count: int) -> "JaxEnv":
        """A generic task, completed by each run's `hparams` for its `count` environments."""
        return self

    def play_randomly(self, steps: int) -> tuple[Array, TimeStep]:
        """The first observation and some steps of one environment, for a trial."""
        key, spec = jax.random.key(0), self.spec

        def step(state: Any, key: Array) -> tuple[Any, TimeStep]:
            if spec.num_actions is None:
                action = jax.random.uniform(key, (1, spec.action_size), jnp.float32, -1)
            else:
                action = jax.random.randint(key, (1,), 0, spec.num_actions, jnp.int32)
            state, outcome = self.step(state, spec.env_action(action), jax.random.split(key, 1))
            return self.essentials(state), outcome

        state, obs = self.reset(key[None])
        return obs, jax.lax.scan(step, self.essentials(state), jax.random.split(key, steps))[1]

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
