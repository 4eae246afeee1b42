import flax.linen as nn
import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from ecjax import layers, networks, normalizer, platforms


@pytest.fixture(params=[None, True], ids=["this device's form", "an accelerator's form"])
def each_form(request):
    with platforms.accelerated(request.param):
        yield


def assert_same_with_gradients(ours, reference, *inputs):
    def outputs(function):
        value, pull_back = jax.vjp(function, *inputs)
        tangent = jax.jvp(function, inputs, tuple(map(jax.numpy.sin, inputs)))[1]
        return value, tangent, *pull_back(jax.numpy.cos(value))

    with jax.default_matmul_precision("highest"):
        for got, wanted in zip(
            *(jax.jit(outputs, static_argnums=0)(f) for f in (ours, reference)), strict=True
        ):
            np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=2e-4)


@pytest.mark.parametrize(
    ("size", "stride", "channels"), [(3, 1, 4), (3, 1, 16), (4, 2, 3), (8, 4, 2)]
)
@pytest.mark.usefixtures("each_form")
def test_convolution_equals_the_library_one_under_vmap(size, stride, channels):
    rng = np.random.default_rng(0)
    images = rng.normal(size=(2, 3, 15, 18, channels)).astype(np.float32)
    kernel = rng.normal(size=(2, size, size, channels, 5)).astype(np.float32) / 10

    def reference(x, w, b):
        layout = ("NHWC", "HWIO", "NHWC")
        return b + jax.lax.conv_general_dilated(
            x, w, (stride, stride), "VALID", dimension_numbers=layout
        )

    ours = jax.vmap(lambda *inputs: layers.convolve(*inputs, stride))
    assert_same_with_gradients(ours, jax.vmap(reference), images, kernel, kernel[:, 0, 0, 0])


@pytest.mark.usefixtures("each_form")
@pytest.mark.parametrize("axes", [(0, None), (None, 0), (0, 0)], ids=str)
def test_a_convolutions_gradient_equals_it_under_nested_vmap_and_to_second_order(axes):
    rng = np.random.default_rng(0)
    images, kernel = (
        jax.numpy.asarray(rng.normal(size=size if axis is None else (2, 3, *size)) / 4)
        for size, axis in zip([(2, 7, 6, 2), (3, 3, 2, 4)], axes, strict=True)
    )

    def slope(convolve):
        by_both = jax.grad(lambda x, w: (convolve(x, w) ** 2).sum(), (0, 1))
        return jax.vmap(jax.vmap(lambda x, w: ravel_pytree(by_both(x, w))[0], axes), axes)

    def reference(x, w):
        layout = ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(x, w, (2, 2), "VALID", dimension_numbers=layout)

    ours = slope(lambda x, w: layers.convolve(x, w, np.zeros(4, np.float32), 2))
    assert_same_with_gradients(ours, slope(reference), images, kernel)


@pytest.mark.parametrize("shape", [(4, 1), (4, 3), (12, 7), (3, 12), (12, 9)])
def test_matmul_equals_the_plain_product(shape):
    rng = np.random.default_rng(0)
    x, kernel = (rng.normal(size=size).astype(np.float32) for size in [(7, shape[0]), shape])
    assert_same_with_gradients(layers.matmul, jax.numpy.matmul, x, kernel)


@pytest.mark.parametrize("axes", [(0, None), (None, 0), (0, 0)], ids=str)
@pytest.mark.parametrize("shape", [(3, 12), (12, 3)])
def test_matmul_equals_it_under_vmap_and_to_second_order(shape, axes):
    rng = np.random.default_rng(0)
    sizes = [(7, shape[0]), shape]
    x, kernel = (
        rng.normal(size=size if axis is None else (2, *size)).astype(np.float32) / 3
        for size, axis in zip(sizes, axes, strict=True)
    )

    def slope(product):
        return jax.vmap(jax.grad(lambda x, kernel: (product(x, kernel) ** 2).sum()), axes)

    assert_same_with_gradients(slope(layers.matmul), slope(jax.numpy.matmul), x, kernel)


@pytest.mark.usefixtures("each_form")
def test_layer_norm_equals_flaxs():
    rng = np.random.default_rng(0)
    x, scale, bias = (rng.normal(1, size=n).astype(np.float32) for n in [(5, 2, 9), 9, 9])

    def applied(module):
        return lambda x, scale, bias: module.apply({"params": {"scale": scale, "bias": bias}}, x)

    assert_same_with_gradients(
        applied(networks.LayerNorm()), applied(nn.LayerNorm()), x, scale, bias
    )


@pytest.mark.parametrize(
    ("network", "shapes"),
    [
        (networks.QNetwork(3, (12,), ((4, 4, 2), (4, 2, 1)), True, True), [(2, 9, 9, 2)]),
        (networks.Actor(2, (12,)), [(2, 5)]),
        (networks.Critic((12, 12)), [(2, 5), (2, 3)]),
    ],
    ids=["q", "actor", "critic"],
)
@pytest.mark.slow
def test_forward_and_second_derivatives_of_the_networks_equal_the_plain_ones(network, shapes):
    inputs = [np.random.default_rng(0).normal(size=shape).astype(np.float32) for shape in shapes]

    def total(params):
        return (network.apply(params, *inputs) ** 2).sum()

    def derivatives():
        params = network.init(jax.random.key(0), *inputs)
        direction = jax.tree.map(jax.numpy.cos, params)
        return jax.jvp(jax.value_and_grad(total), (params,), (direction,))[1]

    found = []
    for accelerated in (None, True):
        with platforms.accelerated(accelerated), jax.default_matmul_precision("highest"):
            found.append(jax.tree.leaves(jax.jit(derivatives)()))
    for ours, plain in zip(*found, strict=True):
        np.testing.assert_allclose(ours, plain, atol=1e-4 * np.abs(plain).max() + 1e-7)


def test_what_is_written_for_a_cpu_is_lowered_for_nothing_else():
    network = networks.QNetwork(3, (12,), ((4, 4, 2),), layer_norm=True)
    obs = np.ones((2, 9, 9, 2), np.float32)
    params = jax.eval_shape(network.init, jax.random.key(0), obs)
    traced = jax.jit(jax.grad(lambda params: network.apply(params, obs).sum())).trace(params)
    has_barrier = {
        platform: "barrier" in traced.lower(lowering_platforms=(platform,)).as_text()
        for platform in ("cpu", "cuda", "tpu")
    }
    assert has_barrier == {"cpu": True, "cuda": False, "tpu": False}


def test_dueling_heads_add_centred_advantages_to_the_value():
    head = {"kernel": np.array([[1.0, 3.0, 8.0, 10.0]]), "bias": np.zeros(4)}
    q = networks.QNetwork(3, (), dueling=True).apply({"params": {"Dense_0": head}}, np.ones((1, 1)))
    np.testing.assert_allclose(q, [[7, 9, 14]])


def test_running_moments_equal_those_of_the_kept_rows():
    rng = np.random.default_rng(0)
    data = rng.normal([100, 0], [3, 0.01], size=(6, 50, 2))
    keep = rng.random((6, 50)) < 0.8
    keep[0] = False
    data[~keep] = np.nan
    moments = normalizer.init((2,))
    for batch, mask in zip(data, keep, strict=True):
        moments = normalizer.update(moments, batch, mask)
    mean, deviation = data[keep].mean(axis=0), data[keep].std(axis=0)
    got = normalizer.normalize(moments, np.array([[103, 0.1], [1e4, -9]]))
    # The second deviation is below the floor.
    np.testing.assert_allclose(got, [([103, 0.1] - mean) / [deviation[0], 0.1], [5, -5]], rtol=1e-4)
