import jax
import numpy as np
import pytest
from scipy import stats

from ecjax.agents import Transition
from ecjax.exploration import Action
from ecjax.replay import frame_replay


def transition(obs, number, terminated, next_obs):
    action = Action(np.int32(number), np.int32(-number), np.bool_(number % 2))
    return Transition(obs, action, np.float32(number), np.bool_(terminated), next_obs)


def stack_of(*frames):
    return np.stack(frames)


def play(rng, first_number):
    """Transitions as envpool gives them, each with the slots that it takes."""

    def frame():
        return rng.integers(256, size=(2, 3), dtype=np.uint8)

    obs, slots = stack_of(*[frame()] * 4), 2
    for number in range(first_number, first_number + 10_000):
        next_obs = stack_of(*obs[1:], frame())
        event = rng.choice(["none", "life", "over", "timeout"], p=[0.7, 0.1, 0.1, 0.1])
        yield transition(obs, number, event in ("life", "over"), next_obs), slots
        slots = 1 if event == "none" else 2
        obs = {"none": next_obs, "life": stack_of(*next_obs[1:], frame())}.get(event)
        obs = stack_of(*[frame()] * 4) if obs is None else obs


def stacked(transitions):
    return jax.tree.map(lambda *each: np.stack(each), *transitions)


@pytest.mark.parametrize(("seed", "num_envs", "rollout"), [(0, 1, 1), (1, 3, 2), (2, 2, 5)])
def test_samples_equal_those_of_a_naive_buffer(seed, num_envs, rollout):
    rng, length = np.random.default_rng(seed), 23
    streams = [play(rng, 10_000 * env) for env in range(num_envs)]
    example = next(play(rng, 0))[0]
    buffer = frame_replay(example, length * num_envs, num_envs)
    add, sample = jax.jit(buffer.add), jax.jit(buffer.sample, static_argnums=2)
    state, naive, played = buffer.init(), {}, [[] for _ in streams]

    for round_ in range(60 // rollout):
        new = [(env, *next(s)) for _ in range(rollout) for env, s in enumerate(streams)]
        state = add(state, stacked([row for _, row, _ in new]))
        for env, row, slots in new:
            naive[int(row.reward)] = row
            played[env].append((int(row.reward), slots))

        drawn = sample(state, jax.random.key(round_), 3000)
        numbers, first, counts = np.unique(drawn.reward, return_index=True, return_counts=True)
        wanted = stacked([naive[int(number)] for number in numbers])
        jax.tree.map(
            lambda got, w, first=first: np.testing.assert_array_equal(got[first], w), drawn, wanted
        )
        # Only a transition whose frames reach back past the write head may be missing.
        for history in played:
            back = np.cumsum([0, *(slots for _, slots in reversed(history))])
            safe = [n for (n, _), b in zip(reversed(history), back, strict=False) if b + 4 < length]
            assert set(safe) <= set(numbers.tolist())
    assert stats.chisquare(counts).pvalue > 1e-3


def test_an_atari_slot_takes_at_most_7150_bytes():
    obs = np.zeros((4, 84, 84), np.uint8)

    def measured(capacity):
        state = frame_replay(transition(obs, 0, False, obs), capacity, 4).init()
        return sum(leaf.on_device_size_in_bytes() for leaf in jax.tree.leaves(state))

    small, large = measured(2000), measured(10_000)
    assert (large - small) / 8000 == 84 * 84 + 24
    assert max(small / 2000, large / 10_000) <= 7150
