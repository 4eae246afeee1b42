"""The compiled functions of one group, for one size of block."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ecjax.envs import JaxEnv, Pool, TimeStep
from ecjax.platforms import host_device
from ecjax.sweep import evaluation, loop, tally
from ecjax.sweep.cadence import Bout, Chunk
from ecjax.sweep.compiling import QUICK, UNOPTIMIZED, Compiled, learning_options
from ecjax.sweep.loop import Actor, Errors, Learner, Memory, PureStages, Rollout, State
from ecjax.sweep.numbers import Traced
from ecjax.sweep.recipe import Recipe

Signature = tuple[tuple[str, tuple[int, ...], str], ...]
"""The names, shapes and types of one run's traced numbers."""


def signature(numbers: Traced) -> Signature:
    return tuple((name, value.shape, value.dtype.name) for name, value in sorted(numbers.items()))


class Call(NamedTuple):
    """A compiled function with the shapes of its arguments, for sizing and inspecting it."""

    name: str
    function: Compiled
    device: Any
    inputs: tuple[Any, ...]

    def compile(self) -> jax.stages.Compiled:
        return self.function.prepare(self.device, *self.inputs)


class Readings(NamedTuple):
    """What a row of metrics is made from. They outlive the state, which the next chunk takes."""

    tally: tally.Tally
    is_finite: Array
    policies: tuple[Array, Array] | None


class Program:
    def __init__(self, recipe: Recipe, env: JaxEnv | None, numbers: Signature, runs: int) -> None:
        example = {name: np.ones(shape, dtype) for name, shape, dtype in numbers}
        if "base_policy" in example:
            example["base_policy"] /= example["base_policy"].size
        self.stages = stages = PureStages(recipe, env, example)
        self._runs = runs
        self._numbers = {name: self._per_run(shape, dtype) for name, shape, dtype in numbers}

        def act(actor: Actor, learner: Learner, numbers: Traced, obs: Array) -> Any:
            return stages.act(actor, learner, numbers, obs)[:3]

        def test_act(links: Array, learner: Learner, numbers: Traced, obs: Array) -> Any:
            return evaluation.test_actions(stages, links, learner, numbers, obs)[:2]

        def is_finite(learner: Learner) -> Array:
            leaves = jax.tree.leaves((learner.agent, learner.moments))
            return jnp.stack([jnp.isfinite(leaf).all() for leaf in leaves]).all()

        def read(learner: Learner, counts: tally.Tally, numbers: Traced) -> Any:
            """The readings, and totals of zero to go on with."""
            finite = jax.vmap(is_finite, (stages.learner_axes,))(learner)
            is_solved = env is not None and env.exact_gap is not None
            tables = evaluation.policy_tables(stages, learner, numbers) if is_solved else None
            zeros = jax.tree.map(jnp.zeros_like, counts.totals)
            return Readings(counts, finite, tables), zeros

        learning = learning_options(recipe)
        testing = QUICK if recipe.spec.family == "body" else learning

        def fixed_chunk(chunk: Chunk) -> Compiled:
            function = functools.partial(stages.chunk, chunk.bouts, cycles=chunk.cycles)
            return Compiled(function, donate=(0,), on_cpu=learning)

        def learn(bout: Bout | None, donate: tuple[int, ...]) -> Compiled:
            return Compiled(functools.partial(stages.learn, bout=bout), donate, on_cpu=learning)

        self.init = Compiled(stages.init, on_cpu=UNOPTIMIZED)
        self.init_memory = Compiled(stages.init_memory)
        self.chunk = Compiled(functools.partial(stages.chunk, [None]), (0,), on_cpu=learning)
        """For a CPU: it takes the number of cycles as an argument."""
        self.fixed_chunk = functools.cache(fixed_chunk)
        self.act = Compiled(act, on_cpu=learning)
        self.rollout = Compiled(stages.rollout, donate=(1,))
        self.absorb = Compiled(stages.absorb, donate=(0,))
        self.store = Compiled(stages.store, donate=(0,))
        self.sample = Compiled(stages.sample)
        self.learn = functools.cache(learn)
        self.reprioritize = Compiled(stages.reprioritize, donate=(0,))
        self.read = Compiled(read)
        self.test_keys = Compiled(evaluation.first_keys)
        self.test_act = Compiled(test_act)
        self.test = Compiled(functools.partial(evaluation.play_on_device, stages), on_cpu=testing)

    @functools.cached_property
    def abstract_state(self) -> State:
        """The state's shapes, found without compiling or allocating."""
        device, seeds = jax.local_devices()[0], self._per_run((), np.int32)
        state = self.init.trace(device, seeds, self._numbers).out_info
        return state._replace(memory=self.init_memory.trace(device, seeds).out_info)

    def chunk_call(self, device: Any, chunk: Chunk | None) -> Call:
        inputs = self.abstract_state, self._numbers
        if chunk is None:
            return Call("chunk", self.chunk, device, (*inputs, np.int32(1)))
        return Call("chunk", self.fixed_chunk(chunk), device, inputs)

    def stage_calls(self, device: Any, bout: Bout | None, host_replay: bool) -> list[Call]:
        """The calls that `HostStages` makes."""
        actor, world, learner, counts, memory = self.abstract_state
        recipe, numbers = self.stages.recipe, self._numbers
        calls = []

        def call(name: str, function: Compiled, *inputs: Any) -> Any:
            on_host = host_replay and name in ("store", "sample", "reprioritize")
            calls.append(Call(name, function, host_device() if on_host else device, inputs))
            return function.trace(calls[-1].device, *inputs).out_info

        if world is None:
            obs = self._observations(recipe.shapes.num_envs)
            decision = call("act", self.act, actor, learner, numbers, obs)[1]
            real, flag = (self._per_run(obs.shape[1:2], dtype) for dtype in (np.float32, bool))
            step = loop.record(obs, decision, TimeStep(obs, obs, real, flag, flag, real))
            length = recipe.shapes.rollout
            rollout = jax.tree.map(lambda x: self._per_run((length, *x.shape[1:]), x.dtype), step)
        else:
            rollout = call("rollout", self.rollout, actor, world, learner, numbers)[2]
        call("absorb", self.absorb, learner, counts, rollout)
        if memory is None:
            batches = jax.eval_shape(loop.as_one_batch, rollout)
        else:
            call("store", self.store, memory, rollout, numbers)
            batches = call("sample", self.sample, memory, numbers)[1]
        if errors := call("learn", self.learn(bout, (0,)), learner, counts, batches, numbers)[2]:
            call("reprioritize", self.reprioritize, memory, errors, numbers)
        return calls

    def test_call(self, device: Any) -> Call:
        inputs = self._per_run((2,), np.uint32), self.abstract_state.learner, self._numbers
        if self.stages.env is not None:
            return Call("test", self.test, device, inputs)
        obs = self._observations(self.stages.recipe.shapes.test_episodes)
        return Call("test", self.test_act, device, (*inputs, obs))

    def _observations(self, count: int) -> jax.ShapeDtypeStruct:
        spec = self.stages.recipe.spec
        return self._per_run((count, *spec.obs_shape), spec.obs_dtype)

    def _per_run(self, shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self._runs, *shape), dtype)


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
        self,
        program: Program,
        device: Any,
        memory_device: Any,
        pool: Pool | None,
        numbers: Traced,
        overlap: bool,
    ) -> None:
        self._program, self._device, self._memory_device = program, device, memory_device
        self._pool = pool
        # With overlap a simulator may yet fail, and the state before the cycle is then saved.
        self._donated = () if overlap and pool is not None else (0,)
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
        self,
        learner: Learner,
        counts: tally.Tally,
        batches: Any,
        numbers: Traced,
        bout: Bout | None,
    ) -> tuple[Learner, tally.Tally, Errors | None]:
        learn = self._program.learn(bout, self._donated)
        return learn(self._device, learner, counts, batches, numbers)

    def reprioritize(self, memory: Memory, errors: Errors, numbers: Traced) -> Memory:
        errors = jax.device_put(errors, self._memory_device)
        return self._program.reprioritize(self._memory_device, memory, errors, self._memory_numbers)

    def _by_run(self, flat: np.ndarray) -> np.ndarray:
        return flat.reshape(-1, self._num_envs, *flat.shape[1:])


def _by_time(*steps: Any) -> np.ndarray:
    return np.stack(steps, axis=1)
