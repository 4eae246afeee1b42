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
from ecjax.config.settings import REPLAYING
from ecjax.envs import JaxEnv, TimeStep
from ecjax.exploration import Action
from ecjax.sweep import seeding, tally
from ecjax.sweep.cadence import Bout
from ecjax.sweep.numbers import Traced, criterion_of
from ecjax.sweep.recipe import Recipe
from ecjax.sweep.seeding import Stream

# Schedules end before this step, so the count may stop here and never overflow.
LAST_COUNTED_STEP = 2**31 - 2**16
# Marks the operations that updates consist of, so that they can be counted apart.
UPDATING = "updating"


class Actor(NamedTuple):
    key: Array
    step: Array


class World(NamedTuple):
    env: Any
    obs: Array


class Learner(NamedTuple):
    key: Any
    agent: Any
    moments: Any
    credit: Any
    """Steps not yet spent on updates, in units that make the ratio exact. Shared by the runs."""


class Memory(NamedTuple):
    key: Array
    replay: replay.ReplayState


class State(NamedTuple):
    """All that a block needs to go on. Arrays lead with an axis of runs, shared counts aside."""

    actor: Actor
    world: World | None
    """None if the simulators are on the host."""
    learner: Learner
    tally: tally.Tally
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
    score: Array
    valid: Array | None
    bad_noise: Array | None


def record(obs: Any, decision: Decision, outcome: TimeStep) -> Rollout:
    result = outcome.reward, outcome.terminated, outcome.final_obs, outcome.ended
    transition = Transition(obs, decision.action, *result, decision.off_policy)
    return Rollout(transition, outcome.score, outcome.valid, decision.bad_noise)


def as_one_batch(rollout: Rollout) -> Transition:
    """What an agent without replay learns from."""
    return jax.tree.map(lambda x: x[:, None], rollout.transitions)


class Errors(NamedTuple):
    """A cycle's TD errors for prioritised replay. Those of updates not made are negative."""

    slots: Array
    sizes: Array


class Stages(Protocol):
    def collect(
        self, actor: Actor, world: Any, learner: Learner, numbers: Traced
    ) -> tuple[Actor, Callable[[], tuple[Any, Rollout]]]:
        """Take every action of a rollout. The function returned waits for the last outcome."""

    def absorb(
        self, learner: Learner, counts: tally.Tally, rollout: Rollout
    ) -> tuple[Learner, tally.Tally]: ...

    def store(self, memory: Memory, rollout: Rollout, numbers: Traced) -> Memory: ...

    def sample(self, memory: Memory, numbers: Traced) -> tuple[Array, Transition]: ...

    def learn(
        self,
        learner: Learner,
        counts: tally.Tally,
        batches: Transition,
        numbers: Traced,
        bout: Bout | None,
    ) -> tuple[Learner, tally.Tally, Errors | None]: ...

    def reprioritize(self, memory: Memory, errors: Errors, numbers: Traced) -> Memory: ...


def cycle(stages: Stages, state: State, numbers: Traced, overlap: bool, bout: Bout | None) -> State:
    """With `overlap`, learning runs one rollout behind, while the host emulates and samples.

    `bout` is the updates that are due, if the caller knows them.
    """
    actor, world, learner, counts, memory = state

    def sample(memory: Memory) -> tuple[Memory, Transition]:
        key, batches = stages.sample(memory, numbers)
        return memory._replace(key=key), batches

    def reprioritize(memory: Memory, errors: Errors | None) -> Memory:
        return memory if errors is None else stages.reprioritize(memory, errors, numbers)

    if memory is not None and overlap:
        memory, batches = sample(memory)
    actor, finish = stages.collect(actor, world, learner, numbers)
    if memory is not None and overlap:
        learner, counts, errors = stages.learn(learner, counts, batches, numbers, bout)
    world, rollout = finish()
    learner, counts = stages.absorb(learner, counts, rollout)

    if memory is None:
        learner, counts, _ = stages.learn(learner, counts, as_one_batch(rollout), numbers, bout)
    elif overlap:
        # Priorities first, since storing may overwrite the slots that they are for.
        memory = stages.store(reprioritize(memory, errors), rollout, numbers)
    else:
        memory, batches = sample(stages.store(memory, rollout, numbers))
        learner, counts, errors = stages.learn(learner, counts, batches, numbers, bout)
        memory = reprioritize(memory, errors)
    return State(actor, world, learner, counts, memory)


class PureStages:
    """The stages as traceable functions. `env` is None if the simulators are on the host."""

    def __init__(self, recipe: Recipe, env: JaxEnv | None, example_numbers: Traced) -> None:
        self.recipe, self.env = recipe, env
        self.max_updates = math.ceil(recipe.steps_per_cycle / recipe.steps_per_update)
        agent_axes = recipe.build(example_numbers, None).state_axes
        self.learner_axes = Learner(0, agent_axes, 0, None)
        self.replay = recipe.replay(example_numbers) if recipe.agent in REPLAYING else None

    def init(self, seeds: Array, numbers: Traced) -> State:
        """The first state, less the memory, which may live elsewhere."""
        recipe, shapes = self.recipe, self.recipe.shapes

        def one_run(seed: Array, numbers: Traced) -> tuple[Actor, Learner, tally.Tally]:
            moments = normalizer.init(recipe.spec.obs_shape) if shapes.normalize_obs else None
            weights_key = seeding.stream_key(seed, Stream.WEIGHTS)
            agent = recipe.build(numbers, moments).init(weights_key, recipe.example_obs())
            credit = jnp.int32(-shapes.learning_starts * recipe.steps_per_update.denominator)
            return (
                Actor(seeding.chain(seed, Stream.ACTING), jnp.int32(0)),
                Learner(seeding.chain(seed, Stream.LEARNING), agent, moments, credit),
                tally.init(shapes.num_envs, shapes.train_episodes, recipe.user.has_noise),
            )

        batched = jax.vmap(one_run, out_axes=(0, self.learner_axes, 0))
        actor, learner, counts = batched(seeds, numbers)
        world = None
        if self.env is not None:
            keys = jax.vmap(lambda seed: seeding.stream_key(seed, Stream.STARTS))(seeds)
            world = start_envs(self.env, keys, shapes.num_envs)
        return State(actor, world, learner, counts, None)

    def init_memory(self, seeds: Array) -> Memory | None:
        if (buffer := self.replay) is None:
            return None
        return jax.vmap(lambda s: Memory(seeding.chain(s, Stream.SAMPLING), buffer.init()))(seeds)

    def chunk(
        self, bouts: Sequence[Bout | None], state: State, numbers: Traced, cycles: Any
    ) -> State:
        """Whole cycles, with task and replay on the device."""

        def one_cycle(bout: Bout | None, _: Any, state: State) -> State:
            state = cycle(self, state, numbers, False, bout)
            # Within one turn of a loop, XLA may store a cycle's steps before it has read the last
            # cycle's batch, and would copy the whole replay for that.
            return jax.lax.optimization_barrier(state) if len(bouts) > 1 else state

        return _in_turn(bouts, cycles, cycles, one_cycle, state, self.recipe.unrolled_cycles)

    def act(
        self, actor: Actor, learner: Learner, numbers: Traced, obs: Array
    ) -> tuple[Actor, Decision, Array, Array]:
        """One step's actions, those actions as the task takes them, and keys for the task."""
        recipe, num_envs = self.recipe, self.recipe.shapes.num_envs

        def one_run(actor: Actor, learner: Learner, numbers: Traced, obs: Array) -> Any:
            link, keys = seeding.advance(actor.key, 1 + num_envs)
            agent = recipe.build(numbers, learner.moments)
            action = agent.act(learner.agent, obs, keys[0], _explore(actor.step, numbers))
            off_policy = None
            if recipe.shapes.n_step > 1 and recipe.spec.num_actions is not None:
                greedy = agent.policy(learner.agent, obs)
                off_policy = numbers["cut_returns"] & criterion_of(numbers).is_off_policy(
                    action, greedy
                )
            decision = Decision(action, off_policy, recipe.user.bad_noise(obs))
            step = jnp.minimum(actor.step + num_envs, LAST_COUNTED_STEP)
            return Actor(link, step), decision, recipe.spec.env_action(action.executed), keys[1:]

        with recipe.precision():
            return jax.vmap(one_run, (0, self.learner_axes, 0, 0))(actor, learner, numbers, obs)

    def rollout(
        self, actor: Actor, world: World, learner: Learner, numbers: Traced
    ) -> tuple[Actor, World, Rollout]:
        env, length = self.env, self.recipe.shapes.rollout
        assert env is not None
        with jax.default_matmul_precision("highest"):
            ahead = env.draw_ahead(world.env, length) if platforms.accelerated.value else None

        def step(carry: tuple[Actor, World], _: None) -> tuple[tuple[Actor, World], Rollout]:
            actor, before = carry
            actor, decision, env_action, keys = self.act(actor, learner, numbers, before.obs)
            after, outcome = step_envs(env, before, env_action, keys, numbers, True, ahead)
            return (actor, after), record(before.obs, decision, outcome)

        (actor, world), steps = jax.lax.scan(step, (actor, world), length=length)
        return actor, world, jax.tree.map(lambda x: jnp.swapaxes(x, 0, 1), steps)

    def collect(
        self, actor: Actor, world: World, learner: Learner, numbers: Traced
    ) -> tuple[Actor, Callable[[], tuple[World, Rollout]]]:
        actor, world, rollout = self.rollout(actor, world, learner, numbers)
        return actor, lambda: (world, rollout)

    def absorb(
        self, learner: Learner, counts: tally.Tally, rollout: Rollout
    ) -> tuple[Learner, tally.Tally]:
        moments = learner.moments
        if moments is not None:
            seen = _rows((rollout.transitions.obs, rollout.valid))
            moments = jax.vmap(normalizer.update)(moments, *seen)
        earned = self.recipe.steps_per_cycle * self.recipe.steps_per_update.denominator
        outcomes: Any = rollout.score, rollout.transitions.ended, rollout.valid, rollout.bad_noise
        counts = jax.vmap(tally.add_steps)(counts, *outcomes)
        return learner._replace(moments=moments, credit=learner.credit + earned), counts

    def store(self, memory: Memory, rollout: Rollout, numbers: Traced) -> Memory:
        rows, keep = _rows((rollout.transitions, rollout.valid))
        if self.recipe.shapes.n_step == 1:
            rows = rows._replace(ended=None)
        add = jax.vmap(lambda numbers, *inputs: self.recipe.replay(numbers).add(*inputs))
        return memory._replace(replay=add(numbers, memory.replay, rows, keep))

    def sample(self, memory: Memory, numbers: Traced) -> tuple[Array, Transition]:
        """The memory's next key, and batches for a whole cycle, `[runs, updates, batch]`."""
        shape = (self.max_updates, self.recipe.shapes.batch_size)

        def one_run(memory: Memory, numbers: Traced) -> tuple[Array, Transition]:
            link, keys = seeding.advance(memory.key, 1)
            rows = self.recipe.replay(numbers).sample(memory.replay, keys[0], math.prod(shape))
            return link, jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), rows)

        return jax.vmap(one_run)(memory, numbers)

    def learn(
        self,
        learner: Learner,
        counts: tally.Tally,
        batches: Transition,
        numbers: Traced,
        bout: Bout | None,
    ) -> tuple[Learner, tally.Tally, Errors | None]:
        recipe, price = self.recipe, self.recipe.steps_per_update.numerator
        # Without replay, each cycle earns exactly one update.
        bout = bout if self.replay else Bout(1)
        due = jnp.maximum(learner.credit, 0) // price if bout is None else bout.updates
        hints: list[dict[str, bool]] = [{}]
        if bout is not None and (period := recipe.shapes.actor_period) > 1:
            counted = range(bout.actor_phase + 1, bout.actor_phase + 1 + period)
            hints = [{"actor_is_due": count % period == 0} for count in counted]

        def one_run(learner: Learner, totals: tally.Totals, batches: Any, numbers: Traced) -> Any:
            agent = recipe.build(numbers, learner.moments)
            link, keys = seeding.advance(learner.key, self.max_updates)

            def update(
                hint: dict[str, bool], index: Any, carry: tuple[Any, ...]
            ) -> tuple[Any, ...]:
                state, totals, sizes = carry
                batch, key = jax.tree.map(lambda x: x[index], (batches, keys))
                state, metrics = agent.update(state, batch, key, **hint)
                if sizes is not None:
                    # Tied to the weights, or a GPU may read those from the old priorities last,
                    # and copy all priorities to allow it.
                    error = jnp.where(batch.weight > 0, metrics["error"], -1)
                    sizes = sizes.at[index].set(error.astype(sizes.dtype))
                return state, tally.add_update(totals, metrics, recipe.descents_per_update), sizes

            sizes = None if batches.slot is None else jnp.full(batches.slot.shape, -1, jnp.float32)
            start = learner.agent, totals, sizes
            state, totals, sizes = _in_turn(hints, due, self.max_updates, update, start)
            credit = learner.credit - due * price
            errors = None if sizes is None else Errors(batches.slot.ravel(), sizes.ravel())
            return Learner(link, state, learner.moments, credit), tally.end_cycle(totals), errors

        batched = jax.vmap(one_run, (self.learner_axes, 0, 0, 0), (self.learner_axes, 0, 0))
        with recipe.precision(), jax.named_scope(UPDATING):
            learner, totals, errors = batched(learner, counts.totals, batches, numbers)
        return learner, counts._replace(totals=totals), errors

    def reprioritize(self, memory: Memory, errors: Errors, numbers: Traced) -> Memory:
        def one_run(state: replay.ReplayState, errors: Errors, numbers: Traced) -> Any:
            update = self.recipe.replay(numbers).reprioritize
            assert update is not None
            return update(state, *errors)

        return memory._replace(replay=jax.vmap(one_run)(memory.replay, errors, numbers))


def start_envs(env: JaxEnv, keys: Array, count: int) -> World:
    """`count` environments for each run's key."""
    split = jax.vmap(lambda key: jax.random.split(key, count))(seeding.standard(keys))
    with jax.default_matmul_precision("highest"):
        state, obs = env.reset(split.reshape(-1))
        state = env.essentials(state)
    return World(strongly_typed(state), obs.reshape(len(keys), count, *obs.shape[1:]))


def step_envs(
    env: JaxEnv,
    world: World,
    actions: Array,
    keys: Array,
    numbers: Traced,
    restart: bool,
    ahead: Any = None,
) -> tuple[World, TimeStep]:
    """Step `[runs, envs]` environments as one flat batch."""
    flat_actions = actions.reshape(keys.size, *actions.shape[2:])
    keys = keys if env.takes_any_key else seeding.standard(keys)
    with jax.default_matmul_precision("highest"):
        state, outcome = env.step(world.env, flat_actions, keys.ravel(), restart, ahead)
    outcome = jax.tree.map(lambda x: x.reshape(*keys.shape, *x.shape[1:]), outcome)
    return World(env.essentials(state), outcome.obs), env.with_numbers(outcome, numbers)


def strongly_typed(tree: Any) -> Any:
    """Weak types that differ between calls would compile a program twice."""
    return jax.tree.map(lambda x: jax.lax.convert_element_type(x, jnp.result_type(x)), tree)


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


def _explore(step: Array, numbers: Traced) -> Array:
    """The chance of a random choice."""
    left = jnp.maximum(numbers["explore_steps"] - step, 0) / jnp.maximum(
        numbers["explore_steps"], 1
    )
    annealed = numbers["explore_final"] + (1 - numbers["explore_final"]) * left
    return jnp.where(step < numbers["warmup_steps"], 1.0, annealed)


def _rows(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.reshape(len(x), -1, *x.shape[3:]), tree)
