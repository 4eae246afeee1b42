"""One network with dropout and batch norm, in each library."""

from functools import partial

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import ecjax
from ecjax import agents, network_adapters
from tests.helpers import SMALL, assert_same_sweep, train


class Linen(nn.Module):
    outputs: int

    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.5)(x)
        return nn.Dense(self.outputs)(nn.Dropout(0.5, deterministic=not train)(x))


class NNX(nnx.Module):
    def __init__(self, inputs, outputs, *, rngs):
        self.norm = nnx.BatchNorm(inputs, momentum=0.5, rngs=rngs)
        self.drop, self.last = nnx.Dropout(0.5, rngs=rngs), nnx.Linear(inputs, outputs, rngs=rngs)

    def __call__(self, x):
        return self.last(self.drop(self.norm(x)))


class Equinox(eqx.Module):
    norm: eqx.nn.BatchNorm
    drop: eqx.nn.Dropout
    last: eqx.nn.Linear

    def __init__(self, inputs, outputs, *, key):
        self.norm = eqx.nn.BatchNorm(inputs, "batch", momentum=0.5, mode="batch")
        self.drop, self.last = eqx.nn.Dropout(0.5), eqx.nn.Linear(inputs, outputs, key=key)

    def __call__(self, x, state, key):
        x, state = self.norm(x, state)
        return self.last(self.drop(x, key=key)), state


ADAPTED = {
    "linen": lambda: network_adapters.adapt(Linen(2)),
    "nnx": lambda: agents.from_nnx(partial(NNX, 4, 2)),
    "equinox": lambda: agents.from_equinox(partial(Equinox, 4, 2)),
}
KEY, OTHER_KEY = jax.random.split(jax.random.key(0))
X = 3 + 2 * np.random.default_rng(0).normal(size=(256, 4)).astype(np.float32)


@pytest.fixture(params=ADAPTED)
def network(request):
    return ADAPTED[request.param]()


def test_each_key_gives_weights_of_its_own(network):
    outputs = jax.vmap(lambda key: network.apply(network.init(key, X), X))(
        jnp.stack([KEY, OTHER_KEY, KEY])
    )
    assert not np.allclose(outputs[0], outputs[1])
    np.testing.assert_array_equal(outputs[0], outputs[2])


def test_dropout_follows_the_key_in_training_and_differs_between_examples(network):
    variables, pairs = network.init(KEY, X), np.tile(X[:2], (64, 1))
    first, again, other = (network.train(variables, k, pairs)[0] for k in (KEY, KEY, OTHER_KEY))
    np.testing.assert_array_equal(first, again)
    assert not np.allclose(first, other)
    assert len(np.unique(first[::2], axis=0)) > 8


def test_statistics_follow_the_batches_and_no_optimiser_touches_them(network):
    trainer = agents.Trainer(network, optax.adamw(1e-3, weight_decay=100.0))
    variables, opt_state = trainer.init(KEY, X)
    step = jax.jit(lambda *state: trainer.step(*state, KEY, lambda net: (net(X).sum() * 0, {}))[:2])
    for _ in range(20):
        variables, opt_state = step(variables, opt_state)
    kept = jax.tree.leaves({name: v for name, v in variables.items() if name != "params"})
    vectors = [leaf for leaf in kept if leaf.shape == (4,)]
    for moment in (X.mean(axis=0), X.var(axis=0)):
        assert any(np.allclose(vector, moment, rtol=0.01) for vector in vectors)

    # Acting uses them: an example's output does not depend on its batch.
    whole = trainer.apply(variables, X)
    np.testing.assert_allclose(trainer.apply(variables, X[:1]), whole[:1], atol=1e-6)


def test_a_target_takes_a_share_of_the_weights_and_all_of_the_statistics(network):
    target = network.init(KEY, X)
    online = network.train(network.init(OTHER_KEY, X), KEY, X)[1]
    followed = agents.soft_update(online, target, 0.25)
    mixed = jax.tree.map(lambda new, old: new / 4 + 3 * old / 4, online["params"], target["params"])
    for got, wanted in zip(
        *map(jax.tree.leaves, (followed, online | {"params": mixed})), strict=True
    ):
        np.testing.assert_allclose(got, wanted, atol=1e-7)


@pytest.mark.parametrize(
    "name", ["NNX", *(pytest.param(n, marks=pytest.mark.slow) for n in ("Linen", "Equinox"))]
)
def test_sweeps_resume_test_and_export_them(name):
    settings = SMALL | {"network": f"{__name__}:{name}", "seeds": 2, "steps": 800}
    whole = train("whole", **settings)
    train("halves", **settings | {"steps": 400})
    ecjax.resume("halves", steps=800, progress=False)
    assert_same_sweep("whole", "halves")
    policy = whole.policy(1)
    assert len(np.unique(policy.q(np.ones((8, 4))), axis=0)) == 1
    exported = jax.export.deserialize(bytearray(policy.serialize()))
    np.testing.assert_array_equal(exported.call(X - 3), policy(X - 3))


def nnx_actor(inputs, outputs, *, rngs):
    return nnx.Sequential(NNX(inputs, outputs, rngs=rngs), jnp.tanh)


class EquinoxCritic(Equinox):
    def __init__(self, inputs, outputs, *, key):
        super().__init__(inputs + outputs, "scalar", key=key)

    def __call__(self, obs, action, state, key):
        return super().__call__(jnp.concatenate([obs, action]), state, key)


@pytest.mark.slow
def test_an_actor_and_twin_critics_may_come_from_different_libraries():
    settings = SMALL | {"env": "gymnax/Pendulum-v1", "agent": "td3", "criterion": "surrogate"}
    results = train("out", **settings, actor_network=nnx_actor, critic_network=EquinoxCritic)
    assert np.isfinite(results.metrics["loss"]).all()
    first, second = (critic["state"] for critic in results.policy(0).state.critic)
    # The twins see the same batches, and both have gathered statistics from them.
    np.testing.assert_equal(jax.device_get(first), jax.device_get(second))
    assert max(np.max(leaf) for leaf in first.values()) > 1000


@pytest.mark.parametrize(
    "built", [NNX(4, 2, rngs=nnx.Rngs(0)), eqx.nn.Linear(4, 2, key=KEY)], ids=["nnx", "equinox"]
)
def test_a_module_with_its_weights_already_drawn_is_refused(built):
    with pytest.raises(ecjax.InputError, match="give the class, so that each seed gets"):
        train("out", **SMALL, network=built)
