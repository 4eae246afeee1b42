"""The compiled functions of one group, for one size of block."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ecjax.envs import JaxEnv, Pool, TimeStep
from ecjax.sweep import evaluation, loop, tally
from ecjax.sweep.compiling import QUICK, UNOPTIMIZED, Compiled, learning_options
from ecjax.sweep.loop import Actor, Errors, Learner, Memory, PureStages, Rollout, State
from ecjax.sweep.numbers import Traced
from ecjax.sweep.recipe import Recipe

Signature = tuple[tuple[str, tuple[int, ...], str], ...]
"""The names, shapes and types of one run's traced numbers."""


def signature(numbers: Traced) -> Signature:
    return tuple((name, value.shape, value.dtype.name) for name, value in sorted(numbers.items()))


class Program:
    def __init__(self, recipe: Recipe, env: JaxEnv | None, numbers: Signature, runs: int) -> None:
        example = {name: np.ones(shape, dtype) for name, shape, dtype in numbers}
        if "base_policy" in example:
            example["base_policy"] /= example["base_policy"].size
        self.stages = stages = PureStages(recipe, env, example)
        self._inputs = (
            jax.ShapeDtypeStruct((runs,), np.int32),
            {name: jax.ShapeDtypeStruct((runs, *shape), dtype) for name, shape, dtype in numbers},
        )

        def chunk(state: State, numbers: Traced, cycles: Array) -> State:
            return jax.lax.fori_loop(
                0, cycles, lambda _, state: loop.cycle(stages, state, numbers, False), state
            )

        def act(actor: Actor, learner: Learner, numbers: Traced, obs: Array) -> Any:
            return stages.act(actor, learner, numbers, obs)[:3]

        def test_act(links: Array, learner: Learner, numbers: Traced, obs: Array) -> Any:
            return evaluation.test_actions(stages, links, learner, numbers, obs)[:2]

        def is_finite(learner: Learner) -> Array:
            def one_run(learner: Learner) -> Array:
                leaves = jax.tree.leaves((learner.agent, learner.moments))
                return jnp.stack([jnp.isfinite(leaf).all() for leaf in leaves]).all()

            return jax.vmap(one_run, (stages.learner_axes,))(learner)

        learning = learning_options(recipe)
        testing = QUICK if recipe.spec.family == "body" else learning
        self.init = Compiled(stages.init, on_cpu=UNOPTIMIZED)
        self.init_memory = Compiled(stages.init_memory)
        self.chunk = Compiled(chunk, donate=(0,), on_cpu=learning)
        self.act = Compiled(act, on_cpu=learning)
        self.rollout = Compiled(stages.rollout, donate=(1,))
        self.absorb = Compiled(stages.absorb, donate=(0,))
        self.store = Compiled(stages.store, donate=(0,))
        self.sample = Compiled(stages.sample)
        self.learn = Compiled(stages.learn, donate=(0,), on_cpu=learning)
        self.reprioritize = Compiled(stages.reprioritize, donate=(0,))
        self.is_finite = Compiled(is_finite)
        self.test_keys = Compiled(evaluation.first_keys)
        self.test_act = Compiled(test_act)
        self.test = Compiled(functools.partial(evaluation.play_on_device, stages), on_cpu=testing)
        self.policy_tables = Compiled(functools.partial(evaluation.policy_tables, stages))

    @functools.cached_property
    def abstract_state(self) -> State:
        """The state's shapes, found without compiling or allocating."""
        state = self.init.jitted.eval_shape(*self._inputs)
        return state._replace(memory=self.init_memory.jitted.eval_shape(self._inputs[0]))


_in_use: weakref.WeakValueDictionary[Any, Program] = weakref.WeakValueDictionary()


# Few idle programs are kept: one for MJX holds some 4,000 memory mappings, and a process aborts at
# Linux's usual limit of 65,530.
@functools.lru_cache(maxsize=12)
def program_for(recipe: Recipe, env: JaxEnv | None, numbers: Signature, runs: int) -> Program:
    """Sweeps in one process share programs whenever only their numbers differ."""
    key = recipe, env, numbers, runs
    return _in_use.get(key) or _in_use.setdefault(key, Program(*key))


class HostStages:
    """The stages as separate calls, for simulators or replay that are not on the device."""

    def __init__(
        self, program: Program, device: Any, memory_device: Any, pool: Pool | None, numbers: Traced
    ) -> None:
        self._program, self._device, self._memory_device = program, device, memory_device
        self._pool = pool
        self._memory_numbers = jax.device_put(numbers, memory_device)
        self._num_envs = program.stages.recipe.shapes.num_envs
        if pool is not None:
            self._obs = self._by_run(pool.reset())

    def collect(
        self, actor: Actor, world: Any, learner: Learner, numbers: Traced
    ) -> tuple[Actor, Callable[[], tuple[Any, Rollout]]]:
        if (pool := self._pool) is None:
            actor, *result = self._program.rollout(self._device, actor, world, learner, numbers)
            return actor, lambda: (result[0], result[1])

        act = self._program.act.prepare(self._device, actor, learner, numbers, self._obs)
        seen = [self._obs]
        decisions: list[loop.Decision] = []
        outcomes: list[TimeStep] = []

        def receive() -> None:
            outcomes.append(pool.receive())
            self._obs = self._by_run(outcomes[-1].obs)

        def finish() -> tuple[None, Rollout]:
            receive()
            # Arranged once per rollout, since Python's share of a step is large.
            by_env = jax.tree.map(_by_time, *(each._replace(obs=None) for each in outcomes))
            decided = jax.tree.map(_by_time, *decisions)
            outcome = jax.tree.map(lambda x: self._by_run(x).swapaxes(1, 2), by_env)
            return None, loop.record(_by_time(*seen), decided, outcome)

        for index in range(self._program.stages.recipe.shapes.rollout):
            if index:
                receive()
                seen.append(self._obs)
            actor, decision, env_action = act(actor, learner, numbers, self._obs)
            env_action = np.asarray(env_action)
            pool.send(env_action.reshape(-1, *env_action.shape[2:]))
            decisions.append(decision)
        return actor, finish

    def absorb(
        self, learner: Learner, counts: tally.Tally, rollout: Rollout
    ) -> tuple[Learner, tally.Tally]:
        return self._program.absorb(self._device, learner, counts, rollout)

    def store(self, memory: Memory, rollout: Rollout, numbers: Traced) -> Memory:
        if self._pool is None:
            rollout = jax.device_put(rollout, self._memory_device)
        return self._program.store(self._memory_device, memory, rollout, self._memory_numbers)

    def sample(self, memory: Memory, numbers: Traced) -> tuple[Array, Any]:
        key, batches = self._program.sample(self._memory_device, memory, self._memory_numbers)
        if self._memory_device != self._device:
            batches = jax.device_put(batches, self._device)
        return key, batches

    def learn(
        self, learner: Learner, counts: tally.Tally, batches: Any, numbers: Traced
    ) -> tuple[Learner, tally.Tally, Errors | None]:
        return self._program.learn(self._device, learner, counts, batches, numbers)

    def reprioritize(self, memory: Memory, errors: Errors, numbers: Traced) -> Memory:
        errors = jax.device_put(errors, self._memory_device)
        return self._program.reprioritize(self._memory_device, memory, errors, self._memory_numbers)

    def _by_run(self, flat: np.ndarray) -> np.ndarray:
        return flat.reshape(-1, self._num_envs, *flat.shape[1:])


def _by_time(*steps: Any) -> np.ndarray:
    return np.stack(steps, axis=1)
