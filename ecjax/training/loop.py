"""The one training loop, written over a block of runs.

A cycle is a rollout followed by the updates that it has earned. Its stages are pure functions.
They compile into one program when the environment and the replay are on the device, and are
called one by one from the host when either is not.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from ecjax import normalizer, platforms, replay
from ecjax.agents import Transition
from ecjax.envs import JaxEnv, TimeStep
from ecjax.exploration import Action
from ecjax.training import counters, interface, seeding
from ecjax.training.cadence import Bout
from ecjax.training.hparams import HParams, criterion_of
from ecjax.training.seeding import Stream
from ecjax.training.static_config import StaticConfig
from ecjax.training.world import World, start_envs, step_envs

# Schedules end before this step, so the count may stop here and never overflow.
LAST_COUNTED_STEP = 2**31 - 2**16
# Marks the operations that updates consist of, so that they can be counted apart.
UPDATING = "updating"


class Actor(NamedTuple):
    key: Array
    step: Array


class Learner(NamedTuple):
    key: Any
    agent: Any
    moments: Any
    credit: Any
    """Steps not yet spent on updates, in units that make the ratio exact. Shared by the runs."""
    step: Any = None
    """If the learning rates have a schedule: the step at which the latest rollout began. Shared."""


class Memory(NamedTuple):
    key: Array
    replay: replay.ReplayState


class State(NamedTuple):
    """All that a block needs to go on. Arrays lead with an axis of runs, shared counts aside."""

    actor: Actor
    world: World | None
    """None if the simulators are on the host."""
    learner: Learner
    counts: counters.Counts
    memory: Memory | None


class Decision(NamedTuple):
    action: Action
    off_policy: Array | None
    """Set if n-step returns may be cut."""
    bad_noise: Array | None
    """Set if the noise is a user's function: where its value is not allowed."""


class Rollout(NamedTuple):
    """Shaped `[runs, time, envs]`."""

    transitions: Transition
    amounts: Array
    """What each step adds to its episode's sums."""
    valid: Array | None
    bad_noise: Array | None


def record(obs: Any, decision: Decision, outcome: TimeStep, amounts: Any) -> Rollout:
    result = outcome.reward, outcome.terminated, outcome.final_obs, outcome.ended
    transition = Transition(obs, decision.action, *result, decision.off_policy)
    return Rollout(transition, amounts, outcome.valid, decision.bad_noise)


def as_one_batch(rollout: Rollout) -> Transition:
    """What an agent without replay learns from."""
    return jax.tree.map(lambda x: x[:, None], rollout.transitions)


class Errors(NamedTuple):
    """A cycle's TD errors for prioritised replay. Those of updates not made are negative."""

    slots: Array
    sizes: Array


class Stages(Protocol):
    def collect(
        self, actor: Actor, world: Any, learner: Learner, hparams: HParams
    ) -> tuple[Actor, Callable[[], tuple[Any, Rollout]]]:
        """Take every action of a rollout. The function returned waits for the last outcome."""

    def absorb(
        self, learner: Learner, counts: counters.Counts, rollout: Rollout
    ) -> tuple[Learner, counters.Counts]: ...

    def store(self, memory: Memory, rollout: Rollout, hparams: HParams) -> Memory: ...

    def sample(self, memory: Memory, hparams: HParams) -> tuple[Array, Transition]: ...

    def learn(
        self,
        learner: Learner,
        counts: counters.Counts,
        batches: Transition,
        hparams: HParams,
        bout: Bout | None,
    ) -> tuple[Learner, counters.Counts, Errors | None]: ...

    def reprioritize(self, memory: Memory, errors: Errors, hparams: HParams) -> Memory: ...


def cycle(
    stages: Stages, state: State, hparams: HParams, overlap: bool, bout: Bout | None
) -> State:
    """With `overlap`, learning runs one rollout behind, while the host emulates and samples.

    `bout` is the updates that are due, if the caller knows them.
    """
    actor, world, learner, counts, memory = state

    def sample(memory: Memory) -> tuple[Memory, Transition]:
        key, batches = stages.sample(memory, hparams)
        return memory._replace(key=key), batches

    def reprioritize(memory: Memory, errors: Errors | None) -> Memory:
        return memory if errors is None else stages.reprioritize(memory, errors, hparams)

    if memory is not None and overlap:
        memory, batches = sample(memory)
    actor, finish = stages.collect(actor, world, learner, hparams)
    if memory is not None and overlap:
        learner, counts, errors = stages.learn(learner, counts, batches, hparams, bout)
    world, rollout = finish()
    learner, counts = stages.absorb(learner, counts, rollout)

    if memory is None:
        learner, counts, _ = stages.learn(learner, counts, as_one_batch(rollout), hparams, bout)
    elif overlap:
        # Priorities first, since storing may overwrite the slots that they are for.
        memory = stages.store(reprioritize(memory, errors), rollout, hparams)
    else:
        memory, batches = sample(stages.store(memory, rollout, hparams))
        learner, counts, errors = stages.learn(learner, counts, batches, hparams, bout)
        memory = reprioritize(memory, errors)
    return State(actor, world, learner, counts, memory)


class PureStages:
    """The stages as traceable functions. `env` is None if the simulators are on the host."""

    def __init__(self, static: StaticConfig, env: JaxEnv | None, example_hparams: HParams) -> None:
        self.static, self.env = static, env
        self.max_updates = math.ceil(static.steps_per_cycle / static.steps_per_update)
        self.agent = static.agent(example_hparams, None)
        """Only for what is the same in every run, such as its `actor_period`."""
        self.learner_axes = Learner(0, self.agent.state_axes, 0, None, None)
        self.replay = static.replay(example_hparams) if static.has_replay else None

    def init(self, seeds: Array, hparams: HParams) -> State:
        """The first state, less the memory, which may live elsewhere."""
        static, settings = self.static, self.static.settings

        def one_run(seed: Array, hparams: HParams) -> tuple[Actor, Learner, counters.Counts]:
            moments = normalizer.init(static.spec.numbers_shape) if settings.normalize_obs else None
            weights_key = seeding.stream_key(seed, Stream.WEIGHTS)
            agent = static.agent(hparams, moments).init(weights_key, static.example_obs())
            credit = jnp.int32(-settings.learning_starts * static.steps_per_update.denominator)
            is_scheduled = settings.rate_schedule != "constant"
            step = jnp.int32(-static.steps_per_cycle) if is_scheduled else None
            return (
                Actor(seeding.chain(seed, Stream.ACTING), jnp.int32(0)),
                Learner(seeding.chain(seed, Stream.LEARNING), agent, moments, credit, step),
                counters.init(
                    settings.num_envs,
                    settings.train_episodes,
                    static.definition.metrics,
                    static.user.has_noise,
                    settings.track,
                ),
            )

        batched = jax.vmap(one_run, out_axes=(0, self.learner_axes, 0))
        actor, learner, counts = batched(seeds, hparams)
        world = None
        if self.env is not None:
            keys = jax.vmap(lambda seed: seeding.stream_key(seed, Stream.STARTS))(seeds)
            world = start_envs(self.env, keys, settings.num_envs, hparams)
        return State(actor, world, learner, counts, None)

    def map_runs(self, function: Callable[[Any], Any], state: Any) -> Any:
        """Apply a function to those arrays of a state or a learner that lead with the runs."""
        by_field: Any = 0, 0, self.learner_axes, 0, 0
        axes = State(*by_field) if isinstance(state, State) else self.learner_axes

        def mapped(axis: int | None, tree: Any) -> Any:
            return tree if axis is None else jax.tree.map(function, tree)

        return jax.tree.map(mapped, axes, state, is_leaf=lambda axis: axis is None)

    def init_memory(self, seeds: Array) -> Memory | None:
        if (buffer := self.replay) is None:
            return None
        return jax.vmap(lambda s: Memory(seeding.chain(s, Stream.SAMPLING), buffer.init()))(seeds)

    def chunk(
        self, bouts: Sequence[Bout | None], state: State, hparams: HParams, cycles: Any
    ) -> State:
        """Whole cycles, with task and replay on the device."""

        def one_cycle(bout: Bout | None, _: Any, state: State) -> State:
            state = cycle(self, state, hparams, False, bout)
            # Within one turn of a loop, XLA may store a cycle's steps before it has read the last
            # cycle's batch, and would copy the whole replay for that.
            return jax.lax.optimization_barrier(state) if len(bouts) > 1 else state

        return _in_turn(bouts, cycles, cycles, one_cycle, state, self.static.unrolled_cycles)

    def act(
        self, actor: Actor, learner: Learner, hparams: HParams, obs: Array
    ) -> tuple[Actor, Decision, Array, Array]:
        """One step's actions, those actions as the task takes them, and keys for the task."""
        static, num_envs = self.static, self.static.settings.num_envs

        def one_run(actor: Actor, learner: Learner, hparams: HParams, obs: Array) -> Any:
            link, keys = seeding.advance(actor.key, 1 + num_envs)
            agent = static.agent(hparams, learner.moments)
            action = agent.act(learner.agent, obs, keys[0], *_explore(actor.step, hparams))
            interface.check_action(static, action, num_envs)
            off_policy = None
            if static.settings.n_step > 1 and static.spec.num_actions is not None:
                greedy = agent.policy(learner.agent, obs)
                off_policy = hparams["cut_returns"] & criterion_of(hparams).is_off_policy(
                    action, greedy
                )
            decision = Decision(action, off_policy, static.user.bad_noise(obs))
            step = jnp.minimum(actor.step + num_envs, LAST_COUNTED_STEP)
            return Actor(link, step), decision, static.spec.env_action(action.executed), keys[1:]

        with static.precision():
            return jax.vmap(one_run, (0, self.learner_axes, 0, 0))(actor, learner, hparams, obs)

    def rollout(
        self, actor: Actor, world: World, learner: Learner, hparams: HParams
    ) -> tuple[Actor, World, Rollout]:
        env, length = self.env, self.static.settings.rollout
        assert env is not None
        with jax.default_matmul_precision("highest"):
            ahead = env.draw_ahead(world.env, length) if platforms.accelerated.value else None

        def step(carry: tuple[Actor, World], _: None) -> tuple[tuple[Actor, World], Rollout]:
            actor, before = carry
            actor, decision, env_action, keys = self.act(actor, learner, hparams, before.obs)
            after, outcome = step_envs(env, before, env_action, keys, hparams, True, ahead)
            amounts = counters.amounts(outcome, self.static.settings.track)
            return (actor, after), record(before.obs, decision, outcome, amounts)

        (actor, world), steps = jax.lax.scan(step, (actor, world), length=length)
        return actor, world, jax.tree.map(lambda x: jnp.swapaxes(x, 0, 1), steps)

    def collect(
        self, actor: Actor, world: World, learner: Learner, hparams: HParams
    ) -> tuple[Actor, Callable[[], tuple[World, Rollout]]]:
        actor, world, rollout = self.rollout(actor, world, learner, hparams)
        return actor, lambda: (world, rollout)

    def absorb(
        self, learner: Learner, counts: counters.Counts, rollout: Rollout
    ) -> tuple[Learner, counters.Counts]:
        moments = learner.moments
        if moments is not None:
            seen = _rows((self.static.spec.numbers(rollout.transitions.obs), rollout.valid))
            moments = jax.vmap(normalizer.update)(moments, *seen)
        earned = self.static.steps_per_cycle * self.static.steps_per_update.denominator
        outcomes: Any = rollout.transitions.ended, rollout.valid, rollout.bad_noise
        counts = jax.vmap(counters.add_steps)(counts, rollout.amounts, *outcomes)
        if learner.step is not None:
            passed = jnp.minimum(
                self.static.steps_per_cycle, LAST_COUNTED_STEP - jnp.maximum(learner.step, 0)
            )
            learner = learner._replace(step=learner.step + passed)
        return learner._replace(moments=moments, credit=learner.credit + earned), counts

    def store(self, memory: Memory, rollout: Rollout, hparams: HParams) -> Memory:
        rows, keep = _rows((rollout.transitions, rollout.valid))
        if self.static.settings.n_step == 1:
            rows = rows._replace(ended=None)
        add = jax.vmap(lambda hparams, *inputs: self.static.replay(hparams).add(*inputs))
        return memory._replace(replay=add(hparams, memory.replay, rows, keep))

    def sample(self, memory: Memory, hparams: HParams) -> tuple[Array, Transition]:
        """The memory's next key, and batches for a whole cycle, `[runs, updates, batch]`."""
        shape = (self.max_updates, self.static.settings.batch_size)

        def one_run(memory: Memory, hparams: HParams) -> tuple[Array, Transition]:
            link, keys = seeding.advance(memory.key, 1)
            rows = self.static.replay(hparams).sample(memory.replay, keys[0], math.prod(shape))
            return link, jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), rows)

        return jax.vmap(one_run)(memory, hparams)

    def learn(
        self,
        learner: Learner,
        counts: counters.Counts,
        batches: Transition,
        hparams: HParams,
        bout: Bout | None,
    ) -> tuple[Learner, counters.Counts, Errors | None]:
        static, price = self.static, self.static.steps_per_update.numerator
        # Without replay, each cycle earns exactly one update.
        bout = bout if self.replay else Bout(1)
        due = jnp.maximum(learner.credit, 0) // price if bout is None else bout.updates
        hints: list[dict[str, bool]] = [{}]
        if bout is not None and (period := self.agent.actor_period) > 1:
            counted = range(bout.actor_phase + 1, bout.actor_phase + 1 + period)
            hints = [{"actor_is_due": count % period == 0} for count in counted]

        def one_run(
            learner: Learner, totals: counters.Totals, batches: Any, hparams: HParams
        ) -> Any:
            agent = static.agent(hparams, learner.moments, learner.step)
            link, keys = seeding.advance(learner.key, self.max_updates)

            def update(
                hint: dict[str, bool], index: Any, carry: tuple[Any, ...]
            ) -> tuple[Any, ...]:
                state, totals, sizes = carry
                batch, key = jax.tree.map(lambda x: x[index], (batches, keys))
                before, (state, metrics) = state, agent.update(state, batch, key, **hint)
                interface.check_update(static, before, state, metrics)
                if sizes is not None:
                    # Tied to the weights, or a GPU may read those from the old priorities last,
                    # and copy all priorities to allow it.
                    error = jnp.where(batch.weight > 0, metrics["error"], -1)
                    sizes = sizes.at[index].set(error.astype(sizes.dtype))
                return (
                    state,
                    counters.add_update(totals, metrics, agent.gradient_steps),
                    sizes,
                )

            sizes = None if batches.slot is None else jnp.full(batches.slot.shape, -1, jnp.float32)
            start = learner.agent, totals, sizes
            state, totals, sizes = _in_turn(hints, due, self.max_updates, update, start)
            credit = learner.credit - due * price
            errors = None if sizes is None else Errors(batches.slot.ravel(), sizes.ravel())
            return (
                learner._replace(key=link, agent=state, credit=credit),
                counters.end_cycle(totals),
                errors,
            )

        batched = jax.vmap(one_run, (self.learner_axes, 0, 0, 0), (self.learner_axes, 0, 0))
        with static.precision(), jax.named_scope(UPDATING):
            learner, totals, errors = batched(learner, counts.totals, batches, hparams)
        return learner, counts._replace(totals=totals), errors

    def reprioritize(self, memory: Memory, errors: Errors, hparams: HParams) -> Memory:
        def one_run(state: replay.ReplayState, errors: Errors, hparams: HParams) -> Any:
            update = self.static.replay(hparams).reprioritize
            assert update is not None
            return update(state, *errors)

        return memory._replace(replay=jax.vmap(one_run)(memory.replay, errors, hparams))


def _in_turn(
    kinds: Sequence[Any],
    count: Any,
    most: int,
    turn: Callable[..., Any],
    start: Any,
    unroll: int = 1,
) -> Any:
    """Apply `turn(kind, index, carry)` `count` times, going round and round `kinds`.

    With one kind, `count` may be traced, and is then at most `most`.
    """
    if len(kinds) == 1:
        return platforms.repeat(count, most, lambda *inputs: turn(kinds[0], *inputs), start, unroll)

    def same_kind(kind: Any, first: Any, length: int, carry: Any) -> Any:
        return platforms.repeat(length, length, lambda i, c: turn(kind, first + i, c), carry)

    def lap(kinds: Sequence[Any], first: Any, carry: Any) -> Any:
        for kind, same in itertools.groupby(kinds):
            length = len(list(same))
            carry, first = same_kind(kind, first, length, carry), first + length
        return carry

    laps, rest = divmod(count, len(kinds))
    carry = platforms.repeat(laps, laps, lambda i, carry: lap(kinds, i * len(kinds), carry), start)
    return lap(kinds[:rest], count - rest, carry)


def _explore(step: Array, hparams: HParams) -> tuple[Array, ...]:
    """The chance of a random choice, and the deviation of the noise on the choice if it has any."""

    def annealed(first: Any, name: str) -> Array:
        steps, final = hparams[f"{name}_steps"], hparams[f"{name}_final"]
        return final + (first - final) * (jnp.maximum(steps - step, 0) / jnp.maximum(steps, 1))

    chance = jnp.where(step < hparams["warmup_steps"], 1.0, annealed(1, "explore"))
    if "explore_sigma" not in hparams:
        return (chance,)
    return chance, annealed(hparams["explore_sigma"], "explore_sigma")


def _rows(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.reshape(len(x), -1, *x.shape[3:]), tree)
