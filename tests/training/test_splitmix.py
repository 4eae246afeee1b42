import jax
import numpy as np
import pytest
from scipy import stats

from ecjax.training import seeding
from ecjax.training.splitmix import SPLITMIX


def splitmix64(state, count):
    for _ in range(count):
        state = z = (state + 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        yield z ^ z >> 31


@pytest.mark.parametrize("state", [0, 1234567, 2**64 - 1, 0x89ABCDEF_FFFFFFF0])
def test_it_equals_the_generator_in_whole_numbers(state):
    key = jax.random.wrap_key_data(np.array(divmod(state, 2**32), np.uint32), impl=SPLITMIX)
    wanted = [list(divmod(value, 2**32)) for value in splitmix64(state, 100)]
    assert jax.random.key_data(jax.random.split(key, 100)).tolist() == wanted
    assert jax.random.bits(key, (100,)).tolist() == [high for high, _ in wanted]


def test_draws_of_neighbouring_seeds_steps_and_keys_are_unrelated():
    def draws(seed):
        def step(link, _):
            link, keys = seeding.advance(link, 2)
            return link, jax.vmap(lambda key: jax.random.uniform(key, (2,)))(keys).ravel()

        return jax.lax.scan(step, seeding.chain(seed, seeding.Stream.ACTING), length=50_001)[1]

    values = np.concatenate(jax.vmap(draws)(np.arange(3)), axis=1)
    with_next_step = np.concatenate([values[1:], values[:-1]], axis=1)
    assert np.abs(np.corrcoef(with_next_step.T) - np.eye(24)).max() < 4.5 / 50_000**0.5
    assert stats.kstest(values.ravel(), "uniform").pvalue > 1e-3
