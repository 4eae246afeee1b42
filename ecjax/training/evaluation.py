"""Testing a block's policies, on environments and random streams of their own."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ecjax import exploration, platforms
from ecjax.agents.base import BOUNDS, at
from ecjax.envs import Pool
from ecjax.training import counters, interface, seeding
from ecjax.training.cadence import STEPS_PER_DECISION
from ecjax.training.hparams import AS_TRAINED, TEST_NOISE, HParams
from ecjax.training.loop import Learner, PureStages
from ecjax.training.world import start_envs, step_envs


def first_keys(seeds: Array, step: Array, repeat: Array) -> Array:
    """Key chains for a test, which depend on when it happens but not on earlier tests.

    Each `repeat` of it has others.
    """

    def one_run(seed: Array) -> Array:
        first = jax.random.fold_in(seeding.stream_key(seed, seeding.Stream.TESTING), step)
        later = jax.random.fold_in(first, repeat)
        return jnp.where(repeat == 0, jax.random.key_data(first), jax.random.key_data(later))

    return jax.vmap(one_run)(seeds)


def test_actions(
    stages: PureStages, links: Array, learner: Learner, hparams: HParams, obs: Array
) -> tuple[Array, Array, Array]:
    """The next links, the learned actions under the test noise, and keys for the task."""
    static, spec = stages.static, stages.static.spec

    def one_run(link: Array, learner: Learner, hparams: HParams, obs: Array) -> Any:
        link, keys = seeding.advance(link, 2 + len(obs))
        # With no key to break ties, just as the saved policy acts.
        chosen = static.agent(hparams, learner.moments).policy(learner.agent, obs)
        interface.check_choice(static, chosen, len(obs))
        level = hparams[TEST_NOISE]
        noise = jnp.where(level == AS_TRAINED, at(static.noise(hparams), obs), level)
        if spec.num_actions is None:
            action = exploration.perturb_gaussian(keys[1], chosen, noise, **BOUNDS)
        else:
            prior = at(static.base_policy(hparams), obs)
            action = exploration.perturb_discrete(keys[1], chosen, spec.num_actions, noise, prior)
        return link, spec.env_action(action.executed), keys[2:]

    with static.precision():
        return jax.vmap(one_run, (0, stages.learner_axes, 0, 0))(links, learner, hparams, obs)


def play_on_device(stages: PureStages, links: Array, learner: Learner, hparams: HParams) -> Array:
    """Sums `[runs, episodes, summed]`. Each episode has its own environment, and is played out."""
    env, episodes = stages.env, stages.static.settings.test_episodes
    assert env is not None
    limit, track = env.spec.time_limit, stages.static.settings.track
    links, keys = jax.vmap(lambda link: seeding.advance(link, 1))(links)
    world = start_envs(env, keys[:, 0], episodes, hparams)

    def step(_: Any, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        playing, time, sums, links, world = carry
        links, actions, keys = test_actions(stages, links, learner, hparams, world.obs)
        world, outcome = step_envs(env, world, actions, keys, hparams, restart=False)
        sums += jnp.where(playing[..., None], counters.amounts(outcome, track), 0)
        return playing & ~outcome.ended & (time + 1 < limit), time + 1, sums, links, world

    shape = (len(links), episodes)
    sums = jnp.zeros((*shape, len(counters.summed(track))), jnp.float32)
    start = jnp.ones(shape, bool), jnp.int32(0), sums, links, world
    # Asking whether any episode is still open makes the host wait for an accelerator.
    stride = STEPS_PER_DECISION if platforms.accelerated.value else 1
    if limit <= stride:
        return platforms.repeat(limit, limit, step, start)[2]
    some_steps = functools.partial(platforms.repeat, stride, stride, step)
    return jax.lax.while_loop(lambda carry: jnp.any(carry[0]), some_steps, start)[2]


def play_on_host(
    pool: Pool,
    act: Callable[[np.ndarray], np.ndarray],
    track: Sequence[str],
    halted: Callable[[], bool],
) -> np.ndarray:
    """The sums of one episode per simulator. Those that have ended are no longer stepped."""
    obs = pool.reset()
    sums = np.zeros((len(obs), len(counters.summed(track))))
    playing = np.arange(len(obs))
    while playing.size and not halted():
        pool.send(act(obs)[playing], playing)
        outcome = pool.receive()
        obs[playing] = outcome.obs
        sums[playing] += counters.amounts(outcome, track, np)
        playing = playing[~outcome.ended]
    return sums


def policy_tables(stages: PureStages, learner: Learner, hparams: HParams) -> tuple[Array, Array]:
    """Each run's greedy policy and its mixture with the training noise, `[runs, S, A]`."""
    static, spec = stages.static, stages.static.spec
    assert spec.num_states and spec.num_actions
    states, num_actions = jnp.arange(spec.num_states), spec.num_actions

    def one_run(learner: Learner, hparams: HParams) -> tuple[Array, Array]:
        agent, state = static.agent(hparams, learner.moments), learner.agent
        if agent.probabilities:
            greedy = agent.probabilities(state, states)
        else:
            best = jax.lax.map(lambda s: agent.policy(state, s[None])[0], states, batch_size=256)
            greedy = jax.nn.one_hot(best, num_actions)
        noise = at(static.noise(hparams), states), at(static.base_policy(hparams), states)
        return greedy, exploration.mixture_policy(greedy, *noise)

    return jax.vmap(one_run, (stages.learner_axes, 0))(learner, hparams)
