import flax.linen as nn
import jax
import numpy as np
import pytest

from crnet_jax import InputError
from crnet_jax.layers.convolution import ConvBN, apply_output_layer
from crnet_jax.layers.normalization import BatchNorm
from crnet_jax.models.variables import check_shapes, flatten_variables, initialize_variables
from tests.helpers.initializers import assert_initialization_matches_flax


class CustomNetwork(nn.Module):
    @nn.compact
    def __call__(self, images):
        embedding = self.param("position_embedding", nn.initializers.normal(1), images.shape[1:])
        head = nn.Conv(2, (1, 1), bias_init=nn.initializers.constant(-4.6), name="head")
        return head(BatchNorm()(images + embedding, False))


class ScannedNetwork(nn.Module):
    @nn.compact
    def __call__(self, images):
        apply_layers = nn.scan(
            lambda layer, x, _: (layer(x, False), None),
            variable_axes={"params": 0, "batch_stats": 0},
            split_rngs={"params": True},
            length=9,
        )
        x = ConvBN(8, name="stem")(images, False)
        return apply_layers(ConvBN(8, name="layers"), x, None)[0]


def test_flax_initializers_run_at_input_size():
    variables = flatten_variables(initialize_variables(CustomNetwork(), 3, (64, 96)))
    expected = flatten_variables(
        nn.unbox(CustomNetwork().init(jax.random.key(3), np.zeros((1, 64, 96, 3))))
    )
    assert variables.keys() == expected.keys()
    for path, value in expected.items():
        np.testing.assert_allclose(variables[path], value, atol=1e-6)
    assert variables["params/head/bias"] == pytest.approx(-4.6)


def test_numpy_initialization_has_distribution_of_flax_init():
    layers = [
        lambda images: (images, False),
        ConvBN(128),
        lambda features: apply_output_layer(features, heatmap_count=2, tag_count=2),
    ]
    assert_initialization_matches_flax(nn.Sequential(tuple(layers)))


def test_scan_axis_does_not_count_as_fan_in():
    variables = flatten_variables(initialize_variables(ScannedNetwork(), 0, (8, 8)))
    kernels = variables["params/layers/conv/kernel"]
    assert kernels.shape == (9, 3, 3, 8, 8)
    assert kernels.std() == pytest.approx((3 * 3 * 3 * 8) ** -0.5, rel=0.05)


def test_check_shapes_lists_three_errors_of_each_type():
    tensors = {"a": np.ones(2), "z": np.ones(1)}
    with pytest.raises(InputError) as error:
        check_shapes(tensors, dict.fromkeys("abcdef", (1,)), "weights")
    assert str(error.value) == (
        "weights: a has the shape (2,), not (1,); b is missing; c is missing; d is missing; "
        "z is not part of the network; and 2 more"
    )
