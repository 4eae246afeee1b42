import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from ecjax.replay import uniform_replay

KEY = jax.random.key(0)


def rows(numbers):
    numbers = np.asarray(numbers)
    return {
        "whole": (numbers + 2**30).astype(np.int32),
        "real": np.stack([numbers / 3, -numbers * 1e-30], axis=1).astype(np.float32),
        "flag": numbers % 2 == 0,
        "image": np.tile(numbers[:, None, None] % 256, (1, 2, 3)).astype(np.uint8),
    }


@pytest.mark.parametrize("seed", range(3))
def test_it_holds_exactly_the_newest_kept_rows(seed):
    rng = np.random.default_rng(seed)
    buffer = uniform_replay(jax.tree.map(lambda x: x[0], rows([0])), 17)
    add, sample = jax.jit(buffer.add), jax.jit(buffer.sample, static_argnums=2)
    state, kept = buffer.init(), []
    for start in range(0, 70, 7):
        numbers, keep = np.arange(start, start + 7), rng.random(7) < 0.8
        state = add(state, rows(numbers), keep if seed else None)
        kept += numbers[keep if seed else ...].tolist()
        drawn = sample(state, KEY, 4000)
        numbers = np.asarray(drawn["whole"]) - 2**30
        assert set(numbers.tolist()) == set(kept[-17:])
        jax.tree.map(np.testing.assert_array_equal, drawn, rows(numbers))
    assert stats.chisquare(np.unique(numbers, return_counts=True)[1]).pvalue > 1e-3


def test_the_last_row_past_two_billion_elements_reads_back():
    capacity, frame = 304_500, np.arange(7056).astype(np.uint8)
    assert capacity * frame.size > 2**31
    buffer = uniform_replay({"frame": frame, "mark": np.int32(0)}, capacity)

    @jax.jit
    def write_last_and_sample():
        state = buffer.init()._replace(position=jnp.int32(capacity - 1), size=jnp.int32(capacity))
        state = buffer.add(state, {"frame": frame[None], "mark": np.ones(1, np.int32)})
        many = jax.lax.map(
            lambda key: buffer.sample(state, key, 1000)["mark"].any(), jax.random.split(KEY, 3000)
        )
        return buffer.sample(state, jax.random.split(KEY, 3000)[jnp.argmax(many)], 1000)

    drawn = jax.device_get(write_last_and_sample())
    np.testing.assert_array_equal(drawn["frame"][drawn["mark"] == 1][0], frame)
    assert not drawn["frame"][drawn["mark"] == 0].any()
