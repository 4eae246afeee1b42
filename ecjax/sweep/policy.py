"""A saved run's policy as a pure function."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pydantic
from jax import Array
from jax.typing import ArrayLike

from ecjax.config import parse
from ecjax.envs import Spec
from ecjax.errors import InputError
from ecjax.store.checkpoints import PartCheckpoints
from ecjax.store.folder import Folder
from ecjax.sweep import snapshot
from ecjax.sweep.program import program_for, signature
from ecjax.sweep.recipe import RecipeBook, traced_numbers

Policy = Callable[[ArrayLike], Array]


def load(folder: Folder, run: int, objects: Mapping[str, Any]) -> Policy:
    manifest = folder.read_manifest()
    number = next((n for n, part in enumerate(manifest.parts) if run in part["runs"]), None)
    if number is None:
        raise InputError(f"{folder.name} has no run {run}; take one from metrics.csv")
    part, variant = manifest.parts[number], run // manifest.config["seeds"]
    block, row = divmod(part["runs"].index(run), part["block_size"])

    # The newest one that was completed: an older policy must not stand in for a damaged one.
    checkpoint = PartCheckpoints(folder, number).newest_complete()
    if checkpoint is not None and not checkpoint.is_sound(only=["state/"]):
        raise InputError(f"{checkpoint.path} is damaged; `ecjax resume` trains that stretch again")
    saved = checkpoint.read("state") if checkpoint else None
    if saved is None or not saved["cycles"][block]:
        raise InputError(f"run {run} of {folder.name} has no checkpoint yet; let it train first")

    settings = {n: parse.checked(n, value) for n, value in manifest.variants[variant].items()}
    fields = manifest.environments[variant]["spec"]
    spec = pydantic.TypeAdapter(Spec).validate_python(fields)
    recipe = RecipeBook(objects).recipe(settings, spec)
    numbers = traced_numbers(settings, spec, np.zeros(spec.num_states or 0))
    program = program_for(recipe, None, signature(numbers), part["block_size"])
    place = int(np.count_nonzero(saved["cycles"][:block]))
    learners = snapshot.fill(program.abstract_state.learner, saved, place, prefix="learner.")
    state, moments = jax.tree.map(
        lambda x: jnp.asarray(x[row] if x.ndim else x), (learners.agent, learners.moments)
    )
    agent = recipe.build(numbers, moments)

    def policy(obs: ArrayLike) -> Array:
        obs = jnp.asarray(obs).astype(spec.obs_dtype)
        batch = obs.shape[: obs.ndim - len(spec.obs_shape)]
        if obs.shape != (*batch, *spec.obs_shape):
            raise ValueError(f"observations must end in shape {spec.obs_shape}, got {obs.shape}")
        with jax.default_matmul_precision(recipe.shapes.precision):
            actions = spec.env_action(agent.policy(state, obs.reshape(-1, *spec.obs_shape)))
        return actions.reshape((*batch, *spec.action_shape))

    return policy
