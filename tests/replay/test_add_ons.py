"""n-step and prioritised replay, over both kinds of storage, against naive buffers."""

import itertools

import jax
import numpy as np
import pytest
from scipy import stats

from ecjax import replay
from tests.replay.test_frames import play, stacked, transition

GAMMA = 0.5


def numbered(count):
    return stacked([transition(np.float32(n), n, False, np.float32(n)) for n in range(count)])


def naive_return(history, at, n):
    """The reward, discount and last row of the return that starts at `history[at]`."""
    taken = [history[at][0]]
    for row, kept in history[at + 1 : at + n]:
        if taken[-1].ended or taken[-1].terminated or row.off_policy or not kept:
            break
        taken.append(row)
    reward = sum(GAMMA**k * row.reward for k, row in enumerate(taken))
    return reward, GAMMA ** len(taken) * (not taken[-1].terminated), taken[-1]


@pytest.mark.parametrize(
    ("frames", "prioritized", "num_envs", "rollout"),
    [(False, False, 1, 1), (False, True, 3, 4), (True, False, 2, 1), (True, True, 3, 4)],
)
def test_returns_equal_those_of_a_naive_buffer(frames, prioritized, num_envs, rollout):
    rng, n = np.random.default_rng(0), 3
    example = next(play(rng, 0))[0]
    capacity = 21 * num_envs
    inner = (
        replay.frame_replay(example, capacity, num_envs)
        if frames
        else replay.uniform_replay(example, capacity)
    )
    buffer = replay.n_step_replay(inner, n, GAMMA, num_envs)
    buffer = replay.prioritized_replay(buffer) if prioritized else buffer
    add, sample = jax.jit(buffer.add), jax.jit(buffer.sample, static_argnums=2)

    histories = []
    for env in range(num_envs):
        stream = play(rng, 1000 * env)
        rows = [next(stream) for _ in range(61)]
        history = []
        for (row, _), (_, slots_of_next) in itertools.pairwise(rows):
            kept = frames or rng.random() > 0.1
            ended = np.bool_(not kept or (slots_of_next == 2 and not row.terminated))
            history.append(
                (row._replace(ended=ended, off_policy=np.bool_(rng.random() < 0.15)), kept)
            )
        histories.append(history)

    state, spans = buffer.init(), set()
    for now in range(rollout, 61, rollout):
        new = [history[t] for t in range(now - rollout, now) for history in histories]
        keep = None if frames else np.array([kept for _, kept in new])
        state = add(state, stacked([row for row, _ in new]), keep)
        drawn = jax.device_get(sample(state, jax.random.key(now), 1500))
        numbers, places = np.unique(drawn.action.chosen, return_index=True)
        assert {int(row.reward) for row, kept in new if kept} <= set(numbers)
        for number, place in zip(numbers, places, strict=True):
            history, at = histories[number // 1000][:now], number % 1000
            reward, discount, last = naive_return(history, at, n)
            assert history[at][1]
            assert (drawn.reward[place], drawn.discount(GAMMA)[place]) == (reward, discount)
            np.testing.assert_array_equal(drawn.obs[place], history[at][0].obs)
            np.testing.assert_array_equal(drawn.next_obs[place], last.next_obs)
            spans.add(discount)
    assert spans == {0, GAMMA, GAMMA**2, GAMMA**3}


def prioritized(capacity, **options):
    example = transition(np.float32(0), 0, False, np.float32(0))
    return replay.prioritized_replay(replay.uniform_replay(example, capacity), **options)


def test_draws_follow_the_priorities_and_weights_undo_them():
    buffer, errors = prioritized(300, exponent=0.5), np.random.default_rng(0).exponential(size=270)
    state = jax.jit(buffer.add)(buffer.init(), numbered(270))
    # The last two are not known, so they keep the priority of a new row.
    errors[-2:] = -1, np.nan
    state = jax.jit(buffer.reprioritize)(state, np.arange(270), errors)
    wanted = np.append((errors[:-2] + 0.01) ** 0.5, [1, 1])
    drawn = jax.jit(buffer.sample, static_argnums=2)(state, jax.random.key(0), 100_000)
    np.testing.assert_array_equal(drawn.slot, drawn.reward)
    assert stats.chisquare(np.bincount(drawn.slot), 100_000 * wanted / wanted.sum()).pvalue > 1e-3
    np.testing.assert_allclose(drawn.weight, wanted.mean() / wanted[drawn.slot], rtol=1e-5)

    state = jax.jit(buffer.add)(state, numbered(1))
    assert state.priorities.levels[0].ravel()[270] == pytest.approx(wanted.max())


def test_sums_do_not_drift():
    buffer = prioritized(5000, exponent=1.0)

    @jax.jit
    def churn(state):
        def change(state, key):
            slots = jax.random.randint(key, (64,), 0, 5000)
            return buffer.reprioritize(state, slots, 1e9 * jax.random.uniform(key, (64,))), None

        state, _ = jax.lax.scan(change, state, jax.random.split(jax.random.key(0), 2000))
        return buffer.reprioritize(state, np.arange(5000), np.zeros(5000))

    levels = churn(buffer.add(buffer.init(), numbered(5000))).priorities.levels
    assert len(levels) == 4
    assert float(levels[-1].sum()) == pytest.approx(5000 * 0.01, rel=1e-6)
