"""The compiled functions of one group, for one size of block."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ecjax.compiling import EIGEN, QUICK, UNOPTIMIZED, WIDE_VECTORS, Compiled
from ecjax.envs import Env, HostEnv, JaxEnv, TimeStep
from ecjax.platforms import host_device
from ecjax.training import counters, evaluation, loop, seeding
from ecjax.training.cadence import Bout, Chunk
from ecjax.training.hparams import HParams, Signature
from ecjax.training.loop import Actor, Learner, PureStages, State
from ecjax.training.static_config import StaticConfig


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

    counts: counters.Counts
    is_finite: Array
    policies: tuple[Array, Array] | None


class Program:
    def __init__(
        self, static: StaticConfig, env: JaxEnv | None, hparams: Signature, runs: int
    ) -> None:
        example = {name: np.ones(shape, dtype) for name, shape, dtype in hparams}
        if "base_policy" in example:
            example["base_policy"] /= example["base_policy"].size
        self.stages = stages = PureStages(static, env, example)
        self._runs = runs
        self._hparams = {name: self._per_run(shape, dtype) for name, shape, dtype in hparams}

        def act(actor: Actor, learner: Learner, hparams: HParams, obs: Array) -> Any:
            return stages.act(actor, learner, hparams, obs)[:3]

        def test_act(links: Array, learner: Learner, hparams: HParams, obs: Array) -> Any:
            return evaluation.test_actions(stages, links, learner, hparams, obs)[:2]

        def is_finite(learner: Learner) -> Array:
            leaves = jax.tree.leaves((learner.agent, learner.moments))
            real = (leaf for leaf in leaves if jnp.issubdtype(leaf.dtype, jnp.inexact))
            return jnp.array([jnp.isfinite(leaf).all() for leaf in real], bool).all()

        def read(learner: Learner, counts: counters.Counts, hparams: HParams) -> Any:
            """The readings, and totals of zero to go on with."""
            finite = jax.vmap(is_finite, (stages.learner_axes,))(learner)
            is_solved = env is not None and env.exact_gap is not None
            tables = evaluation.policy_tables(stages, learner, hparams) if is_solved else None
            zeros = jax.tree.map(jnp.zeros_like, counts.totals)
            return Readings(counts, finite, tables), zeros

        is_large = any(stride > 1 for _, _, stride in static.settings.conv)
        learning = WIDE_VECTORS | (EIGEN if is_large else {})
        testing = QUICK if static.spec.family == "body" else learning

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
        _, init, device, (seeds, hparams) = self.init_call(jax.local_devices()[0])
        state = init.trace(device, seeds, hparams).out_info
        return state._replace(memory=self.init_memory.trace(device, seeds).out_info)

    def init_call(self, device: Any) -> Call:
        return Call("init", self.init, device, (self._per_run((), np.int32), self._hparams))

    def chunk_call(self, device: Any, chunk: Chunk | None) -> Call:
        inputs = self.abstract_state, self._hparams
        if chunk is None:
            return Call("chunk", self.chunk, device, (*inputs, np.int32(1)))
        return Call("chunk", self.fixed_chunk(chunk), device, inputs)

    def stage_calls(self, device: Any, bout: Bout | None, host_replay: bool) -> list[Call]:
        """The calls that `HostStages` makes."""
        actor, world, learner, counts, memory = self.abstract_state
        static, hparams = self.stages.static, self._hparams
        calls = []

        def call(name: str, function: Compiled, *inputs: Any) -> Any:
            on_host = host_replay and name in ("store", "sample", "reprioritize")
            calls.append(Call(name, function, host_device() if on_host else device, inputs))
            return function.trace(calls[-1].device, *inputs).out_info

        if world is None:
            obs = self._observations(static.settings.num_envs)
            decision = call("act", self.act, actor, learner, hparams, obs)[1]
            real, flag = (self._per_run(obs.shape[1:2], dtype) for dtype in (np.float32, bool))
            summed = counters.summed(static.settings.track)
            amounts = self._per_run((*real.shape[1:], len(summed)), np.float32)
            step = loop.record(obs, decision, TimeStep(obs, obs, real, flag, flag, real), amounts)
            length = static.settings.rollout
            rollout = jax.tree.map(lambda x: self._per_run((length, *x.shape[1:]), x.dtype), step)
        else:
            rollout = call("rollout", self.rollout, actor, world, learner, hparams)[2]
        call("absorb", self.absorb, learner, counts, rollout)
        if memory is None:
            batches = jax.eval_shape(loop.as_one_batch, rollout)
        else:
            call("store", self.store, memory, rollout, hparams)
            batches = call("sample", self.sample, memory, hparams)[1]
        if errors := call("learn", self.learn(bout, (0,)), learner, counts, batches, hparams)[2]:
            call("reprioritize", self.reprioritize, memory, errors, hparams)
        return calls

    def test_call(self, device: Any) -> Call:
        inputs = self._per_run((2,), np.uint32), self.abstract_state.learner, self._hparams
        if self.stages.env is not None:
            return Call("test", self.test, device, inputs)
        obs = self._observations(self.stages.static.settings.test_episodes)
        return Call("test", self.test_act, device, (*inputs, obs))

    def test_means(
        self,
        env: Env,
        subjects: tuple[list[int], Learner, HParams],
        step: int,
        device: Any,
        threads: int,
        halted: Callable[[], bool] = lambda: False,
        repeats: Iterable[int] = (0,),
    ) -> dict[str, np.ndarray]:
        """Each run's mean return, length and tracked sums over its test episodes.

        `subjects` begins with the runs' seeds. Each of the `repeats` is a test with other starts.
        """
        (seeds, learner, hparams), settings = subjects, self.stages.static.settings
        shape = len(seeds), settings.test_episodes

        def sums(repeat: int) -> np.ndarray:
            when = np.uint32(step % 2**32), np.uint32(repeat)
            links = self.test_keys(device, np.array(seeds, np.int32), *when)
            if not isinstance(env, HostEnv):
                return np.asarray(self.test(device, links, learner, hparams))

            def act(obs: np.ndarray) -> np.ndarray:
                nonlocal links
                by_run = obs.reshape(*shape, *obs.shape[1:])
                links, actions = self.test_act(device, links, learner, hparams, by_run)
                return np.asarray(actions).reshape(len(obs), *actions.shape[2:])

            each = [seeding.testing_seeds(seed, shape[1], repeat) for seed in seeds]
            with contextlib.closing(env.open(np.ravel(each).tolist(), threads)) as pool:
                found = evaluation.play_on_host(pool, act, settings.track, halted)
            return found.reshape(*shape, -1)

        first, *others = repeats
        tests = [sums(first), *(sums(repeat) for repeat in others if not halted())]
        means = np.concatenate(tests, axis=1).mean(axis=1, dtype=float)
        return counters.per_episode(settings.track, means)

    def of_runs(self, state: Any, rows: Any) -> Any:
        """A state or a learner, for a block of the runs in these rows."""

        def pick(x: Any) -> Any:
            # Environments have one axis of runs × envs.
            each = len(x) // self._runs
            return x[(each * np.asarray(rows)[:, None] + np.arange(each)).ravel()]

        return self.stages.map_runs(pick, state)

    def _observations(self, count: int) -> jax.ShapeDtypeStruct:
        spec = self.stages.static.spec
        return self._per_run((count, *spec.obs_shape), spec.obs_dtype)

    def _per_run(self, shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self._runs, *shape), dtype)


_in_use: weakref.WeakValueDictionary[Any, Program] = weakref.WeakValueDictionary()


# Few idle programs are kept: one for MJX holds some 4,000 memory mappings, and a process aborts at
# Linux's usual limit of 65,530.
@functools.lru_cache(maxsize=12)
def program_for(static: StaticConfig, env: JaxEnv | None, hparams: Signature, runs: int) -> Program:
    """Sweeps in one process share programs whenever only their hyperparameters differ."""
    key = static, env, hparams, runs
    return _in_use.get(key) or _in_use.setdefault(key, Program(*key))
