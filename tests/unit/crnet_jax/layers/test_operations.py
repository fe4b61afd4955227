import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from crnet_jax.layers.operations import (
    apply_max_pool,
    compute_channel_max,
    convolve_transposed,
    resize_bilinear,
)


def test_convolve_transposed_matches_flax_in_value_and_gradient():
    rng = np.random.default_rng(0)
    shapes = (2, 5, 7, 3), (4, 4, 3, 6), (2, 10, 14, 6)
    x, kernel, cotangent = (rng.normal(size=shape).astype(np.float32) for shape in shapes)
    layer = nn.ConvTranspose(6, (4, 4), (2, 2), 2, use_bias=False, transpose_kernel=True)

    def apply_flax_layer(x, kernel):
        return layer.apply({"params": {"kernel": kernel.swapaxes(2, 3)}}, x)

    def compute_value_and_gradients(function):
        y, compute_vjp = jax.vjp(function, x, kernel)
        return y, *compute_vjp(cotangent)

    results = map(compute_value_and_gradients, (convolve_transposed, apply_flax_layer))
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("shape", [(2, 5, 7, 3), (1, 1, 4, 2, 2)])
def test_upsampling_by_2_matches_jax_resize(shape):
    x = jnp.asarray(np.random.default_rng(0).normal(size=shape), jnp.float32)
    output_shape = 2 * shape[1], 2 * shape[2]
    expected = jax.image.resize(x, (shape[0], *output_shape, *shape[3:]), "linear")
    np.testing.assert_allclose(resize_bilinear(x, output_shape), expected, atol=1e-6)


def test_channel_max_gradient_matches_jax_max():
    x = jnp.asarray(np.random.default_rng(0).normal(size=(2, 3, 7)), jnp.float32)
    actual = jax.grad(lambda x: jnp.sin(compute_channel_max(x)).sum())(x)
    expected = jax.grad(lambda x: jnp.sin(x.max(axis=-1)).sum())(x)
    np.testing.assert_array_equal(actual, expected)


def test_max_pool_matches_pytorch_in_value_and_gradient():
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    # The values have ties, and negative maxima that zero padding would replace.
    x = rng.integers(-3, 1, (2, 8, 6, 3)).astype(np.float32)
    cotangent = rng.normal(size=(2, 4, 3, 3)).astype(np.float32)
    torch_x = torch.tensor(x, requires_grad=True)
    expected = torch.nn.functional.max_pool2d(torch_x.permute(0, 3, 1, 2), 3, 2, 1)
    expected = expected.permute(0, 2, 3, 1)
    expected.backward(torch.tensor(cotangent))

    actual, compute_vjp = jax.vjp(apply_max_pool, x)
    np.testing.assert_array_equal(actual, expected.detach())
    np.testing.assert_allclose(compute_vjp(cotangent)[0], torch_x.grad, atol=1e-6)
