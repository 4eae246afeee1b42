"""One mapping between a task's spaces and the agent's, over generated spaces."""

import itertools

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import ecjax
from ecjax import InputError, envs
from ecjax.envs.spaces import make_spec
from ecjax.training import seeding
from tests.helpers import saved, train

pytestmark = pytest.mark.filterwarnings("ignore:.*WARN")
LIMIT = 6
TINY = {"criterion": "surrogate", "seeds": 1, "steps": 24, "log_every": 24, "hidden": [8]}
TINY |= {"replay_size": 24, "batch_size": 2, "num_envs": 2, "rollout": 2, "test_episodes": 3}
numbers = itertools.count()


def generated(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        phases=[Phase.generate],
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


@st.composite
def boxes(draw, shapes, scale):
    dtype = np.dtype(draw(st.sampled_from(["f4", "f8", "f2", "i8", "i4", "i1", "u1", "u2"])))
    if dtype.kind == "f":
        largest = min(scale, float(np.finfo(dtype).max) / 4)
        bound = st.floats(-largest, largest)
    else:
        bound = st.integers(max(np.iinfo(dtype).min, -scale), min(np.iinfo(dtype).max - 1, scale))
    shape = draw(st.sampled_from(shapes))
    count = 2 * int(np.prod(shape))
    ends = np.sort(
        np.reshape(draw(st.lists(bound, min_size=count, max_size=count)), (2, *shape)), 0
    )
    return Box(*(np.asarray(end).astype(dtype) for end in ends), shape, dtype)


discrete = st.builds(Discrete, st.integers(2, 5), start=st.integers(-7, 7))
actions = discrete | boxes([(), (1,), (3,), (2, 2)], 10**6)
pictures = st.builds(
    lambda shape, dtype: Box(0, 1 if dtype is bool else 255, shape, dtype),
    st.sampled_from([(8, 8, 3), (3, 8, 8), (1, 6, 9), (6, 9, 1), (6, 8, 8), (5, 5, 7)]),
    st.sampled_from([np.uint8, np.float32, bool]),
)
observations = discrete | boxes([(1,), (4,), (2, 3)], 50) | pictures


class Strict(gymnasium.Env):
    """Shows random observations, takes no action outside its space, and pays by the action."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self._seen(), {}

    def step(self, action):
        assert self.action_space.contains(action), (action, self.action_space)
        reward = np.sum(action, dtype=float) * self.np_random.integers(1, 9)
        return self._seen(), reward, False, False, {}

    def _seen(self):
        space = self.observation_space
        if isinstance(space, Discrete):
            return space.start + self.np_random.integers(space.n)
        low, high = space.low.astype(float), space.high.astype(float)
        drawn = low + (high - low) * self.np_random.random(space.shape)
        return (drawn if space.dtype.kind == "f" else drawn.round()).astype(space.dtype)


def registered(observation_space, action_space):
    name = f"Strict{next(numbers)}-v0"
    spaces = {"observation_space": observation_space, "action_space": action_space}
    gymnasium.register(name, Strict, max_episode_steps=LIMIT, kwargs=spaces)
    return name


@generated(60)
@given(actions)
def test_every_action_sent_lies_in_the_space_and_both_ends_are_reached(space):
    env = envs.make(f"gymnasium/{registered(Discrete(2), space)}")
    if isinstance(space, Discrete):
        chosen, ends = np.arange(space.n)[[0, -1]], [space.start, space.start + space.n - 1]
    else:
        values = [-1, 1, -7, 7, np.nan, np.inf, 0, 0.999, -0.3]
        chosen, ends = np.outer(values, np.ones(space.low.size)), [space.low, space.high]
    sent = np.asarray(env.spec.env_action(jnp.asarray(chosen)))
    pool = env.open(list(range(len(sent))), threads=1)
    pool.reset()
    pool.send(sent)
    pool.receive()
    np.testing.assert_allclose(sent[:2].astype(float), np.array(ends, float), rtol=2e-7, atol=2e-38)


def check_that_the_export_repeats_the_test(observation_space, action_space, **more):
    name, out = registered(observation_space, action_space), f"out{next(numbers)}"
    results = train(out, env=f"gymnasium/{name}", **TINY | more)
    exported = jax.export.deserialize(bytearray(results.policy(0).serialize()))
    env, returns = gymnasium.make(name), []
    for seed in seeding.testing_seeds(0, TINY["test_episodes"]):
        obs, _ = env.reset(seed=seed % 2**32)
        for _ in range(LIMIT):
            action = np.asarray(exported.call(np.asarray(obs)[None]))[0]
            if action_space.dtype == np.float64:
                action = np.clip(action, action_space.low, action_space.high)
            obs, reward, *_ = env.step(
                action if isinstance(action_space, Discrete) else np.asarray(action)
            )
            returns.append(reward)
    scale = np.abs(returns).sum()
    wanted = pytest.approx(
        results.summary()["test_return"][0],
        abs=1e-3 * scale if action_space.dtype == np.float16 else 1e-5 * scale + 1e-30,
    )
    assert np.sum(returns) / TINY["test_episodes"] == wanted
    return out


@pytest.mark.parametrize("examples", [2, pytest.param(60, marks=pytest.mark.slow)])
def test_the_exported_policy_repeats_the_tests_episodes(examples):
    generated(examples)(
        given(observations, actions)(
            lambda seen, acted: check_that_the_export_repeats_the_test(seen, acted) and None
        )
    )()


def test_channels_first_pictures_with_whole_numbered_actions():
    spaces = Box(0, 255, (4, 9, 9), np.uint8), Box(0, 3, (1,), np.int64)
    out = check_that_the_export_repeats_the_test(*spaces)
    kernels = [v for k, v in saved(out, "learner.agent.actor.").items() if "Conv_0.kernel" in k]
    assert kernels[0].shape == (1, 3, 3, 4, 16)


def test_a_table_over_shifted_states_and_actions_with_ties():
    more = dict.fromkeys(("hidden", "replay_size", "batch_size")) | {"agent": "tabular", "steps": 4}
    check_that_the_export_repeats_the_test(Discrete(9, start=-4), Discrete(3, start=-1), **more)


def test_a_noise_function_gets_the_tasks_own_states():
    name = registered(Discrete(2, start=5), Discrete(2))
    given = {"agent": "tabular", "criterion": "expected", "seeds": 1, "steps": 10}
    results = train("out", env=f"gymnasium/{name}", alpha=lambda obs: (obs - 5) / 1, **given)
    assert results.metrics["step"].max() == 10


def test_whole_numbered_actions_are_rounded():
    spec = make_spec("task", Discrete(2), Box(0, 3, (1,), np.int64), 5)
    chosen = jnp.array([[-0.9], [-0.4], [0.4], [0.84]])
    assert spec.env_action(chosen).tolist() == [[0], [1], [2], [3]]


@pytest.mark.parametrize(
    ("shape", "wanted"),
    [
        ((4, 84, 84), "first"),
        ((3, 64, 64), "first"),
        ((1, 84, 84), "first"),
        ((3, 210, 160), "first"),
        ((12, 8, 8), "first"),
        ((84, 84, 4), "last"),
        ((210, 160, 3), "last"),
        ((8, 8, 12), "last"),
        ((2, 2, 9), "no picture"),
        ((10, 10, 10), "ambiguous"),
        ((3, 3, 64), "ambiguous"),
        ((8, 10, 12), "ambiguous"),
    ],
)
def test_a_pictures_layout_is_read_from_its_shape_or_asked_for(shape, wanted):
    spaces = Box(0, 1, shape), Discrete(2)
    if wanted == "ambiguous":
        with pytest.raises(InputError, match="--set channels=first or"):
            make_spec("task", *spaces, 5)
        spec, wanted = make_spec("task", *spaces, 5, channels="first"), "first"
    else:
        spec = make_spec("task", *spaces, 5)
    assert spec.family == ("vector" if wanted == "no picture" else "image")
    seen = spec.channels_last(np.zeros((2, *shape))).shape[1:]
    assert seen == ((*shape[1:], shape[0]) if wanted == "first" else shape)


@pytest.mark.parametrize("space", [Box(-np.inf, 1, (1,)), Box(0, 2**40, (1,), np.int64)])
def test_actions_that_float32_cannot_span_are_refused(space):
    with pytest.raises(ecjax.InputError, match="finite bounds"):
        make_spec("task", Discrete(2), space, 5)
