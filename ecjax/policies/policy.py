"""A saved run's policy as a pure function, and as a file that runs without ecjax."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import pydantic
from jax import Array
from jax.typing import ArrayLike

from ecjax import envs, exploration, losses
from ecjax.agents import Agent
from ecjax.config import parse
from ecjax.envs import Spec
from ecjax.errors import InputError
from ecjax.messages import say
from ecjax.planning import loading, provenance
from ecjax.store.folder import Folder
from ecjax.store.saved import SavedPart
from ecjax.training.hparams import hparams_of, signature
from ecjax.training.program import program_for
from ecjax.training.static_config import StaticConfig

PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


@dataclass(frozen=True, eq=False)
class Policy:
    """Maps raw observations, with any leading batch axes, to the task's actions.

    Observations with parts are given as the task gives them, as dicts and tuples of arrays.
    """

    static: StaticConfig
    agent: Agent
    state: Any

    def __call__(self, obs: Any) -> Array:
        spec = self.static.spec
        flat, batch = self._flat(obs)
        with self.static.precision():
            actions = self.agent.policy(self.state, flat)
        return spec.env_action(actions).reshape((*batch, *spec.action_shape))

    def q(self, obs: Any, action: ArrayLike | None = None) -> Array:
        """Learned values, from raw observations and the task's own actions.

        Without `action`, a discrete agent gives `[..., A]`, from the task's lowest action up. The
        combinations of a MultiDiscrete action are in the order of `numpy.ndindex`. A critic needs
        one action for each observation. Of twin critics, it is what the actor ascends.
        """
        spec, q = self.static.spec, self.agent.q
        flat, batch = self._flat(obs)
        if q is None:
            raise ValueError(f"the agent {self.static.definition.name} has no function `q`")
        if action is not None:
            action = jnp.asarray(action)
            exploration.check_shape("action", action, (*batch, *spec.action_shape))
            action = spec.agent_action(action.reshape(len(flat), *spec.action_shape))
        elif spec.num_actions is None:
            raise ValueError("a critic values given actions; call policy.q(obs, action)")
        with self.static.precision():
            if spec.num_actions is None:
                return q(self.state, flat, action).reshape(batch)
            values = q(self.state, flat)
        if action is None:
            return values.reshape(*batch, spec.num_actions)
        return losses.action_value(values, action).reshape(batch)

    def __repr__(self) -> str:
        return f"Policy({self.static.definition.name}, {self.static.spec.actions} actions)"

    def _flat(self, obs: Any) -> tuple[Array, tuple[int, ...]]:
        """The agent's observations along one axis, and the batch axes that they came with."""
        spec = self.static.spec
        obs = jnp.asarray(spec.agent_obs(obs if spec.obs_parts else jnp.asarray(obs)))
        batch = obs.shape[: obs.ndim - len(spec.obs_shape)]
        if obs.shape != (*batch, *spec.obs_shape):
            raise ValueError(f"observations must end in shape {spec.obs_shape}, got {obs.shape}")
        return obs.reshape(-1, *spec.obs_shape), batch

    @property
    def takes(self) -> str:
        """The types and shapes of what the exported function takes, in words."""

        def described(x: Any) -> str:
            return f"{x.dtype}[{', '.join(map(str, ('batch', *x.shape)))}]"

        return str(jax.tree.map(described, self.static.spec.task_obs_like())).replace("'", "")

    def serialize(self) -> bytes:
        """For `jax.export.deserialize`. It takes one batch axis of any size."""
        obs = self.static.spec.task_obs_like(*jax.export.symbolic_shape("batch"))
        exporter = jax.export.export(jax.jit(self.__call__), platforms=PLATFORMS)
        return bytes(exporter(obs).serialize())


def load(folder: Folder, run: int, objects: Mapping[str, Any], accepted: bool = False) -> Policy:
    """If `accepted`, the user's code may have changed since the run was trained."""
    manifest = folder.read_manifest()
    number, block, row = manifest.place_of(run, folder.name)
    saved, variant = SavedPart(folder, manifest, number), manifest.seeds.variant_of(run)
    saved.check_has_policy(run, block)

    # The policy has no noise, so the user's noise functions need not be at hand.
    given = manifest.variants[variant].items()
    settings = {n: parse.checked(n, value) for n, value in given if n not in parse.TAKES_FUNCTIONS}
    provenance.refuse_changes(folder, manifest, provenance.code_of(settings, objects), accepted)
    spec = _spec(manifest.environments[variant]["spec"], settings)
    definition = loading.definition(settings["agent"], objects)
    static = loading.Loader(objects).static(definition, settings, spec)
    hparams = hparams_of(definition, settings, spec, None)
    program = program_for(static, None, signature(hparams), manifest.parts[number]["block_size"])
    learner = program.stages.map_runs(lambda x: x[row], saved.learners(block, program))
    state, moments = jax.tree.map(jnp.asarray, (learner.agent, learner.moments))
    return Policy(static, static.agent(hparams, moments), state)


def _spec(recorded: dict[str, Any], settings: dict[str, Any]) -> Spec:
    if "first_action" not in recorded and settings["env"].startswith("gymnasium/"):
        # Format 1 did not record where a Discrete space starts, or the type of the actions.
        try:
            return envs.make(
                settings["env"], time_limit=recorded["time_limit"], channels="last"
            ).spec
        except InputError as error:
            say(f"Discrete spaces are taken to count from 0, since {error}")
    held = recorded["obs_dtype"]
    defaults = {
        "channels_first": recorded["family"] == "atari",
        "task_obs_dtype": "float32" if held == "bool" else held,
    }
    return pydantic.TypeAdapter(Spec).validate_python(defaults | recorded)
