"""A saved run's policy as a pure function, and as a file that runs without ecjax."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pydantic
from jax import Array
from jax.typing import ArrayLike

from ecjax.agents import Agent
from ecjax.config import parse
from ecjax.envs import Spec
from ecjax.errors import InputError
from ecjax.store.folder import Folder
from ecjax.sweep.numbers import traced_numbers
from ecjax.sweep.program import program_for, signature
from ecjax.sweep.recipe import Recipe, RecipeBook
from ecjax.sweep.saved import SavedPart

PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


@dataclass(frozen=True, eq=False)
class Policy:
    """Maps raw observations, with any leading batch axes, to the task's actions."""

    recipe: Recipe
    agent: Agent
    state: Any

    def __call__(self, obs: ArrayLike) -> Array:
        spec = self.recipe.spec
        obs = spec.agent_obs(jnp.asarray(obs))
        batch = obs.shape[: obs.ndim - len(spec.obs_shape)]
        if obs.shape != (*batch, *spec.obs_shape):
            raise ValueError(f"observations must end in shape {spec.obs_shape}, got {obs.shape}")
        with self.recipe.precision():
            actions = self.agent.policy(self.state, obs.reshape(-1, *spec.obs_shape))
        return spec.env_action(actions).reshape((*batch, *spec.action_shape))

    @property
    def input_dtype(self) -> str:
        """The type that the task gives. Replay holds MinAtar's zeros and ones more compactly."""
        dtype = self.recipe.spec.obs_dtype
        return "float32" if dtype == "bool" else dtype

    def serialize(self) -> bytes:
        """For `jax.export.deserialize`. It takes one batch axis of any size."""
        shape = (*jax.export.symbolic_shape("batch"), *self.recipe.spec.obs_shape)
        exporter = jax.export.export(jax.jit(self.__call__), platforms=PLATFORMS)
        return bytes(exporter(jax.ShapeDtypeStruct(shape, self.input_dtype)).serialize())


def load(folder: Folder, run: int, objects: Mapping[str, Any]) -> Policy:
    manifest = folder.read_manifest()
    number = next((n for n, part in enumerate(manifest.parts) if run in part["runs"]), None)
    if number is None:
        raise InputError(f"{folder.name} has no run {run}; take one from metrics.csv")
    part, variant = manifest.parts[number], run // manifest.config["seeds"]
    block, row = divmod(part["runs"].index(run), part["block_size"])
    saved = SavedPart(folder, number)
    if not saved.cycle(block):
        raise InputError(f"run {run} of {folder.name} has no checkpoint yet; let it train first")
    if run in saved.failed_runs():
        raise InputError(f"run {run} of {folder.name} diverged and has no policy; take another")

    # The policy has no noise, so the user's noise functions need not be at hand.
    given = manifest.variants[variant].items()
    settings = {n: parse.checked(n, value) for n, value in given if n not in parse.TAKES_FUNCTIONS}
    spec = pydantic.TypeAdapter(Spec).validate_python(manifest.environments[variant]["spec"])
    recipe = RecipeBook(objects).recipe(settings, spec)
    numbers = traced_numbers(settings, spec, None)
    learners = saved.learners(
        block, program_for(recipe, None, signature(numbers), part["block_size"])
    )
    state, moments = jax.tree.map(
        lambda x: jnp.asarray(x[row] if np.ndim(x) else x), (learners.agent, learners.moments)
    )
    return Policy(recipe, recipe.build(numbers, moments), state)
