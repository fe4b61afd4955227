"""Multiply-add counts and activation estimates of custom modules, against closed forms."""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

from crnet_jax.layers.convolution import ConvTransposeBN
from crnet_jax.models.cost import compute_network_cost, estimate_activation_bytes

INPUT_SHAPE = (16, 24)
PIXEL_COUNT = 16 * 24
DENSE_COST = PIXEL_COUNT * 3 * 3  # a point-wise layer from 3 to 3 channels


class FunctionNetwork(nn.Module):
    """Runs `function(module, images)` as its compact method."""

    function: Callable

    @nn.compact
    def __call__(self, images):
        self.param("unused", nn.initializers.zeros, ())  # every network has a `params` collection
        return self.function(self, images)


def apply_scanned_dense(x, length, layer_class=nn.Dense):
    apply_layers = nn.scan(
        lambda layer, x, _: (layer(x), None),
        variable_axes={"params": 0},
        split_rngs={"params": True},
        length=length,
    )
    return apply_layers(layer_class(3), x, None)[0]


def project_channels(x):
    return x @ jnp.ones((3, 3))


project_with_custom_jvp = jax.custom_jvp(project_channels)
project_with_custom_jvp.defjvp(lambda x, dx: (project_channels(*x), project_channels(*dx)))
project_with_custom_vjp = jax.custom_vjp(project_channels)
project_with_custom_vjp.defvjp(lambda x: (project_channels(x), None), lambda _, dy: (dy,))


def convolve_nchw(x):
    return jax.lax.conv(x.transpose(0, 3, 1, 2), jnp.ones((5, 3, 3, 3)), (2, 2), "SAME")


def project_conditionally(x):
    return jax.lax.cond(x.sum() > 0, lambda x: x, project_channels, x)


def project_in_nested_loops(x):
    def run_inner_loop(_, x):
        return jax.lax.fori_loop(0, 2, lambda _, x: project_channels(x), x)

    return jax.lax.fori_loop(0, 5, run_inner_loop, x)


MULTIPLY_ADD_CASES = {
    "dense": (lambda x: nn.Dense(3)(x), DENSE_COST),
    "conv": (lambda x: nn.Conv(5, (3, 3))(x), PIXEL_COUNT * 9 * 3 * 5),
    "valid_conv": (lambda x: nn.Conv(5, (3, 3), padding="VALID")(x), 14 * 22 * 9 * 3 * 5),
    "strided_conv": (lambda x: nn.Conv(5, (3, 3), 2)(x), 8 * 12 * 9 * 3 * 5),
    "anisotropic_stride": (lambda x: nn.Conv(5, (3, 3), (4, 1))(x), 4 * 24 * 9 * 3 * 5),
    "patch_embedding": (lambda x: nn.Conv(5, (8, 8), 8)(x), 2 * 3 * 64 * 3 * 5),
    "dilated_conv": (lambda x: nn.Conv(5, (3, 3), kernel_dilation=2)(x), PIXEL_COUNT * 9 * 3 * 5),
    "grouped_conv": (lambda x: nn.Conv(6, (3, 3), feature_group_count=3)(x), PIXEL_COUNT * 9 * 6),
    "conv_1d": (lambda x: nn.Conv(5, (3,), 2)(x[0]), 16 * 12 * 3 * 3 * 5),
    "conv_nchw": (convolve_nchw, 8 * 12 * 9 * 3 * 5),
    "transposed_conv": (lambda x: nn.ConvTranspose(5, (4, 4), (2, 2))(x), PIXEL_COUNT * 16 * 3 * 5),
    "valid_transposed_conv": (
        lambda x: nn.ConvTranspose(5, (3, 3), (3, 2), "VALID")(x),
        PIXEL_COUNT * 9 * 3 * 5,
    ),
    "built_in_transposed_conv": (lambda x: ConvTransposeBN(5)(x, False), PIXEL_COUNT * 16 * 3 * 5),
    "attention": (
        lambda x: nn.MultiHeadDotProductAttention(1)(x.reshape(1, -1, 3)),
        4 * DENSE_COST + 2 * PIXEL_COUNT**2 * 3,
    ),
    "remat": (lambda x: nn.remat(nn.Dense)(3)(x), DENSE_COST),
    "scan": (lambda x: apply_scanned_dense(x, 7), 7 * DENSE_COST),
    "scan_of_remat": (lambda x: apply_scanned_dense(x, 7, nn.remat(nn.Dense)), 7 * DENSE_COST),
    "nested_loops": (project_in_nested_loops, 10 * DENSE_COST),
    "custom_jvp": (project_with_custom_jvp, DENSE_COST),
    "custom_vjp": (project_with_custom_vjp, DENSE_COST),
    "cond": (project_conditionally, DENSE_COST),
}


@pytest.mark.parametrize("name", MULTIPLY_ADD_CASES)
def test_multiply_adds_match_closed_form(name):
    function, expected = MULTIPLY_ADD_CASES[name]
    network = FunctionNetwork(lambda _, x: function(x))
    assert compute_network_cost(network, INPUT_SHAPE).multiply_adds == expected


def test_cost_excludes_products_in_initializers():
    def add_bias(module, x):
        return x + module.param("bias", lambda _: project_channels(jnp.ones(3)))

    assert compute_network_cost(FunctionNetwork(add_bias), INPUT_SHAPE) == (1 + 3, 0)


@pytest.mark.parametrize(
    ("function", "array_count"),
    [
        (lambda x: project_channels(project_channels(x)), 3),
        (project_with_custom_jvp, 2),
        (project_in_nested_loops, 10 * 2),
        # Two block outputs, and the input and output of the product in one recomputed block.
        (lambda x: jax.checkpoint(project_channels)(jax.checkpoint(project_channels)(x)), 2 + 2),
    ],
    ids=["chain", "custom_jvp", "nested_loops", "remat"],
)
def test_activation_estimate_counts_inputs_and_outputs_of_products(function, array_count):
    images = jnp.zeros((1, *INPUT_SHAPE, 3))
    jaxpr = jax.make_jaxpr(function)(images)
    assert estimate_activation_bytes(jaxpr) == array_count * images.nbytes
