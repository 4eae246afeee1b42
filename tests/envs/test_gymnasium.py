"""A Gymnasium task of the user's: how it is given, its parameters, and what is tracked of it."""

import contextlib
import functools
import random
import subprocess
import sys
import threading

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils import EzPickle
from gymnasium.wrappers import RecordEpisodeStatistics, TimeLimit, TransformReward

from ecjax import InputError, fingerprint
from ecjax.envs import gymnasium_env
from ecjax.envs.gymnasium_env import from_object, make

pytestmark = pytest.mark.filterwarnings("ignore:.*WARN")


class Walk(gymnasium.Env):
    """Pays its wind. It reuses its arrays and its info, as fast simulators do."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 1}  # noqa: RUF012
    observation_space, action_space = spaces.Box(0, 999, (1,)), spaces.Discrete(2)

    def __init__(self, wind=1.0, edge=999):
        self.wind, self.edge, self.place, self.info = wind, edge, np.zeros(1, np.float32), {}

    def reset(self, seed=None, options=None):
        self.place[:] = 0
        self.info.clear()
        self.info.update(start=1, push=100)
        return self.place, self.info

    def step(self, action):
        self.place += 1
        self.info.clear()
        self.info.update(push=np.array([action]), word="text")
        if falls := self.place[0] >= self.edge:
            self.info["fall"] = falls
        return self.place, self.pay(), falls, False, self.info

    def pay(self):
        return self.wind

    def render(self):
        return np.zeros((4, 4, 3), np.uint8) if self.render_mode == "rgb_array" else None


gymnasium.register("Walk-v0", Walk, max_episode_steps=5, kwargs={"edge": 3})


def play(env, steps=4, seeds=(0, 1)):
    with contextlib.closing(env.open(list(seeds), 1)) as pool:
        pool.reset()
        played = []
        for _ in range(steps):
            pool.send(np.arange(len(seeds)) % 2)
            played.append(pool.receive())
    return played


def pay(source, **params):
    return play(from_object("task", source, 5, params=params), 1)[0].reward[0]


def test_tracked_numbers_come_from_the_step_and_never_from_the_reset():
    env = make("Walk-v0", track=("push", "fall"))
    env.try_out()
    steps = play(env)
    assert [step.info["push"].tolist() for step in steps] == [[0, 1]] * 4
    assert [step.info["fall"][0] for step in steps] == [0, 0, 1, 0]
    assert {each.dtype.name for each in steps[0].info.values()} == {"float32"}
    assert play(make("Walk-v0"))[0].info is None


def test_a_tracked_key_is_sought_through_whole_episodes(monkeypatch):
    monkeypatch.setattr(gymnasium_env, "SEARCH_STEPS", 10)
    make("Walk-v0", 300, track=("fall",), params={"edge": 250}).try_out()
    with pytest.raises(InputError, match="'start' to track; it has fall, push"):
        make("Walk-v0", track=("start",)).try_out()
    with pytest.raises(InputError, match="not one number or flag"):
        make("Walk-v0", track=("word",)).try_out()


class Passing(Walk):
    def __init__(self, gust=0.0, **kwargs):
        super().__init__(**kwargs)


class Reading(Walk):
    def __init__(self, **options):
        super().__init__(options.get("breeze", 1.0))


class Setting(Walk):
    def __init__(self, **kwargs):
        super().__init__()
        vars(self).update(kwargs)


class Configured(Walk):
    def __init__(self, config=None):
        super().__init__()
        self.config = {"wind": 1.0, "road": {"lanes": 2, "width": 3}} | (config or {})

    def pay(self):
        road = self.config["road"]
        return self.config["wind"] * road["lanes"] * road["width"] + self.config.get("tip", 0)


def wrapped(**kwargs):
    return TransformReward(Walk(**kwargs), lambda reward: -reward)


def test_parameters_reach_the_constructor():
    assert pay(Walk, wind=2) == pay(Passing, wind=2) == pay(Setting, wind=2) == 2
    assert pay(Reading, breeze=2) == pay(functools.partial(Passing, edge=9), wind=2) == 2
    assert pay(wrapped, wind=2) == -2
    assert pay(Configured, **{"config.road.lanes": 5, "config.tip": 1}) == 16
    assert pay(functools.partial(Configured, config={"wind": 2}), **{"config.tip": 1}) == 13
    steps = play(make("Walk-v0", params={"wind": 7}))
    assert (steps[0].reward[0], steps[2].terminated[0]) == (7, True)


@pytest.mark.parametrize(
    ("source", "params", "message"),
    [
        (Walk, {"wnd": 1}, "'wnd'; it has edge, wind; did you mean wind"),
        (Passing, {"wnd": 1}, "it has edge, gust, wind;"),
        (wrapped, {"wnd": 1}, "it has edge, wind;"),
        (Reading, {"breze": 1}, "did you mean breeze"),
        (Reading, {"wind": 1}, "no parameter 'wind'"),
        (Setting, {"wnd": 1}, "did you mean wind"),
        (Configured, {"config.wnd": 1}, "did you mean config.wind"),
        (Configured, {"config.road.lane": 1}, "did you mean config.road.lanes"),
        (Configured, {"config.lanes": 1}, "no parameter 'config.lanes'"),
        (Configured, {"config": 1, "config.wind": 1}, "keep one"),
        (Walk, {"wind.speed": 1}, "wind is not a table"),
        (Walk(), {"wind": 1}, "pass its class"),
    ],
)
def test_a_parameter_that_would_be_ignored_is_refused(source, params, message):
    with pytest.raises(InputError, match=message):
        pay(source, **params)


def code(env):
    env.try_out()
    return fingerprint.of(env.users_code) | {"": env.first_steps}


def test_other_parameters_are_no_change_of_code():
    for build in (functools.partial(make, "Walk-v0"), functools.partial(from_object, "t", Walk, 5)):
        assert code(build()) == code(build(params={"wind": 3}))
    assert not make("CartPole-v1", params={"sutton_barto_reward": True}).users_code


def test_an_instances_attributes_count_but_not_where_play_has_left_it():
    task = RecordEpisodeStatistics(gymnasium.make("CartPole-v1"))
    first = code(from_object("task", task))
    task.reset()
    task.step(0)
    assert task.spec and not fingerprint.changed(first, code(from_object("task", task)))
    task.unwrapped.x_threshold = 9
    assert "x_threshold" in fingerprint.changed(first, code(from_object("task", task)))[0]


SCRIPT = """
import gymnasium
from ecjax import fingerprint
from ecjax.simulators.sources import Factory, Instance
make = lambda: gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), lambda r: {} * r)
env = make()
env.reset()
for source in (Factory("task", make), Instance("task", env)):
    print(fingerprint.in_short(fingerprint.of(source.users_code())))
"""


def test_the_fingerprint_is_the_same_in_another_process_until_the_code_is_edited():
    first, again, edited = (
        subprocess.check_output([sys.executable, "-c", SCRIPT.format(scale)]).split()
        for scale in (2, 2, 3)
    )
    assert first == again
    assert not set(first) & set(edited)


class Rebuilt(Walk, EzPickle):
    def __init__(self):
        Walk.__init__(self)
        EzPickle.__init__(self)


def test_copies_keep_later_changes_and_leave_the_original_alone():
    task = Rebuilt()
    task.wind = 4
    assert pay(task) == 4
    steps = play(from_object("task", TransformReward(task, lambda r: task.place[0]), 5))
    assert [step.reward.tolist() for step in steps] == [[n, n] for n in (1, 2, 3, 4)]
    assert task.place[0] == 0


class Noisy(Walk):
    def pay(self):
        return self.generator.random()


@pytest.mark.parametrize("kind", [np.random.default_rng, np.random.RandomState, random.Random])
def test_each_copy_draws_by_its_own_seed(kind):
    task = Noisy()
    task.generator = kind()
    first, second, again = play(from_object("task", task, 5), 1, (0, 1, 0))[0].reward
    assert first == again != second


def test_the_time_limit_comes_from_the_setting_a_wrapper_or_the_spec():
    def length(*inputs):
        env = from_object("task", *inputs)
        assert [step.ended[0] for step in play(env, 9)].index(True) + 1 == env.spec.time_limit
        return env.spec.time_limit

    with_spec = Walk()
    with_spec.spec = gymnasium.spec("Walk-v0")
    limited = TimeLimit(Walk(), 4)
    assert (length(Walk, 3), length(limited), length(with_spec)) == (3, 4, 5)
    assert (length(limited, 2), length(limited, 7), length(lambda: TimeLimit(Walk(), 4), 7)) == (
        2,
        7,
        7,
    )


def test_what_cannot_be_used_is_refused():
    shared, locked = Walk(), Rebuilt()
    locked.lock = threading.Lock()
    old = type("Old", (type("Env", (), {"__module__": "gym.core"}),), {})
    for source, message in [
        (gymnasium.make_vec("Walk-v0", 2), "vector environment"),
        (lambda: gymnasium.make_vec("Walk-v0", 2), "vector environment"),
        (old, "old gym"),
        (lambda: None, "gives a NoneType"),
        (lambda: TimeLimit(shared, 5), "the same environment each time"),
        (locked, "cannot be copied .* pass a function"),
    ]:
        with pytest.raises(InputError, match=message):
            from_object("task", source, 5).try_out()
    with pytest.raises(InputError, match="no time limit"):
        from_object("task", Walk)


@pytest.mark.parametrize("source", [Walk, Walk(), wrapped])
def test_an_object_renders(source):
    env = from_object("task", source, 5)
    assert env.can_render
    assert env.open([0], 1, render=True).picture().shape == (4, 4, 3)


class Parts(Walk):
    observation_space = spaces.Dict(
        place=Walk.observation_space,
        rest=spaces.Tuple([spaces.Discrete(3), spaces.MultiBinary(2)]),
    )
    action_space = spaces.MultiDiscrete([2, 3])

    def seen(self):
        return {"place": self.place, "rest": (2, np.array([0, 1], np.int8))}

    def reset(self, seed=None, options=None):
        super().reset()
        return self.seen(), {}

    def step(self, action):
        assert action in self.action_space
        return self.seen(), *super().step(0)[1:]


def test_observations_with_parts_are_copied_before_the_reset():
    env = from_object("task", Parts, 1)
    env.try_out()
    pool = env.open([0, 1], 1)
    pool.reset()
    pool.send(np.array([[1, 2]]), only=np.array([1]))
    step = pool.receive()
    for obs, place in ((step.final_obs, 1), (step.obs, 0)):
        parts = {"place": np.full((1, 1), place), "rest": (np.array([2]), np.array([[0, 1]]))}
        np.testing.assert_array_equal(obs, env.spec.agent_obs(parts))
