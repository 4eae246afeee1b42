"""Observations with several parts, and actions with several choices."""

import json
from types import SimpleNamespace

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pydantic
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, OneOf, Text, Tuple
from gymnasium.vector.utils import batch_space
from gymnax.environments import spaces as gymnax_spaces

from ecjax import InputError, normalizer
from ecjax.envs import Spec, parts
from ecjax.envs.spaces import make_spec

pytestmark = pytest.mark.usefixtures("no_rank_promotion")
VECTORS = Dict(
    position=Box(-9, 9, (2, 2), np.float64),
    gear=Discrete(3, start=-1),
    inner=Tuple((MultiBinary(3), Dict(dials=MultiDiscrete([[2, 3]], start=[[5, -2]])))),
    level=Box(-100, 100, (), np.int8),
    count=Box(-999, 999, (1,), np.int64),
)
MIXED = Dict(camera=Box(0, 255, (3, 6, 5), np.uint8), map=Box(0, 1, (5, 5, 2), bool), rest=VECTORS)
SPACES = {
    "vectors": VECTORS,
    "mixed": MIXED,
    "float picture": Tuple((Box(0, 1, (5, 5, 1)), Discrete(2))),
    "MultiDiscrete": MultiDiscrete([2, 4], start=[1, 0]),
    "MultiBinary": MultiBinary([2, 3]),
}


def spec_of(space, actions=None):
    return make_spec("task", space, Discrete(2) if actions is None else actions, 5)


def batch_of(space, count=7):
    batched = batch_space(space, count)
    batched.seed(0)
    return batched.sample()


@pytest.mark.parametrize("space", SPACES.values(), ids=SPACES)
def test_numpy_and_jax_pack_alike_and_unpack_to_what_the_task_gave(space):
    spec, obs = spec_of(space), batch_of(space)
    spec.check_obs("task", obs)
    packed = spec.agent_obs(obs)
    assert isinstance(packed, np.ndarray)
    assert (packed.shape, packed.dtype) == ((7, *spec.obs_shape), spec.obs_dtype)
    np.testing.assert_array_equal(jax.jit(spec.agent_obs)(obs), packed)
    narrow = jax.tree.map(jnp.asarray, obs)
    for back in (spec.task_obs(packed), jax.jit(spec.task_obs)(packed)):
        jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), back, narrow)
    np.testing.assert_array_equal(spec.agent_obs(jax.tree.map(lambda x: x[3], obs)), packed[3])
    saved = json.loads(json.dumps(vars(spec)))
    assert pydantic.TypeAdapter(Spec).validate_python(saved) == spec


def flattened(obs):
    """Gymnasium's own flat form, which is one-hot where ours should be."""
    space = Dict(sorted(VECTORS.items()))
    rows = (jax.tree.map(lambda x, i=i: x[i], obs) for i in range(7))
    return np.stack([gymnasium.spaces.flatten(space, row) for row in rows])


def test_networks_see_each_picture_and_then_what_gymnasium_flattens():
    spec, obs = spec_of(MIXED), batch_of(MIXED)
    seen = jax.jit(lambda x: parts.encode(spec.obs_parts, x, None))(spec.agent_obs(obs))
    wanted = np.moveaxis(obs["camera"], 1, -1) / 255, obs["map"], flattened(obs["rest"])
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-6), seen, wanted)
    assert spec.encoded_shape == tuple(x.shape[1:] for x in wanted)
    assert (spec.family, spec.image_side) == ("image", 5)
    # One byte for each pixel and for each of the 4 small numbers, and four for the other 8.
    assert (spec.obs_shape, spec.obs_dtype) == ((90 + 50 + 4 + 4 * 8,), "uint8")


def test_the_normaliser_scales_numbers_not_their_bytes_and_leaves_one_hot_codes():
    space = Dict(a=Box(0, 255, (4, 4, 1), np.uint8), b=Box(50, 90, (2,)), c=Discrete(3))
    spec, obs = spec_of(space), batch_of(space)

    @jax.jit
    def encoded(packed):
        numbers = spec.numbers(packed)
        moments = normalizer.update(normalizer.init(spec.numbers_shape), numbers)
        return parts.encode(spec.obs_parts, packed, normalizer.normalize(moments, numbers))

    a, b = ((obs[key] - obs[key].mean(0)) / obs[key].std(0) for key in "ab")
    picture, rest = encoded(spec.agent_obs(obs))
    np.testing.assert_allclose(picture, a, atol=1e-4)
    np.testing.assert_allclose(rest, np.hstack([b, np.eye(3)[obs["c"]]]), atol=1e-4)


def test_gymnax_spaces_and_plain_containers_give_the_same_spec():
    wanted = spec_of(Dict(a=Tuple((Box(0, 1, (2,)), Discrete(3))), b=Box(0, 1, ())))
    inner = gymnax_spaces.Tuple([gymnax_spaces.Box(0, 1, (2,)), gymnax_spaces.Discrete(3)])
    assert spec_of(gymnax_spaces.Dict({"b": gymnax_spaces.Box(0, 1, ()), "a": inner})) == wanted
    box = SimpleNamespace(low=0, high=1, shape=(), dtype=np.float32)
    assert spec_of({"b": box, "a": (Box(0, 1, (2,)), Discrete(3))}) == wanted


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"gear": np.full(7, 2)}, r"obs\['gear'\] with values outside"),
        ({"gear": np.full(7, -2)}, "outside the declared"),
        ({"gear": np.full(7, 0.5)}, "int32 cannot hold"),
        ({"level": np.full(7, 200)}, "int8 cannot hold"),
        ({"position": np.zeros((7, 4))}, r"shape \(4,\) but declares \(2, 2\)"),
        ({"inner": (np.zeros((7, 3)),)}, r"no obs\['inner'\]\[1\]\['dials'\]"),
        ({"wind": np.zeros(7)}, r"obs\['wind'\], which it does not declare"),
    ],
)
def test_parts_that_would_be_misread_are_refused(change, complaint):
    with pytest.raises(InputError, match=complaint):
        spec_of(VECTORS).check_obs("task", batch_of(VECTORS) | change)


@pytest.mark.parametrize(
    ("space", "actions", "complaint"),
    [
        (
            Dict(mission=Text(9), a=Discrete(2)),
            None,
            r"text in obs\['mission'\].*FilterObservation",
        ),
        (OneOf([Discrete(2), Discrete(3)]), None, "a OneOf in obs.*TransformObservation"),
        (Dict(), None, "no parts"),
        (Discrete(2), MultiDiscrete([17, 241]), "4,097 combinations.*at most 4,096"),
        (Discrete(2), MultiBinary(70), "at most 4,096"),
        (Discrete(2), Dict(a=Discrete(2)), "Dict actions"),
    ],
)
def test_spaces_that_do_not_fit_are_refused(space, actions, complaint):
    with pytest.raises(InputError, match=complaint):
        spec_of(space, actions)


@pytest.mark.parametrize(
    ("space", "counts", "start"),
    [
        (MultiDiscrete([[2, 3], [1, 4]], start=[[-1, 0], [7, 2]]), (2, 3, 1, 4), (-1, 0, 7, 2)),
        (MultiBinary(3), (2, 2, 2), 0),
    ],
)
def test_each_combination_of_choices_is_one_action(space, counts, start):
    spec, wanted = spec_of(Discrete(2), space), np.array(list(np.ndindex(counts))) + start
    sent = np.asarray(jax.jit(spec.env_action)(np.arange(spec.num_actions)))
    np.testing.assert_array_equal(sent, wanted.reshape(-1, *space.shape))
    assert all(map(space.contains, sent))
    back = jax.jit(spec.agent_action)
    np.testing.assert_array_equal(back(sent), np.arange(len(wanted)))
    assert np.all(back(sent - 9) == spec.num_actions)
