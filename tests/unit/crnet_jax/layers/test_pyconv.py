import jax
import jax.numpy as jnp
import numpy as np
import pytest

from crnet_jax.layers.pyconv import STAGE_LEVELS, convolve_pyramid, convolve_pyramid_tiled
from crnet_jax.models.network import build_network
from crnet_jax.models.variables import initialize_variables
from tests.helpers.support import compute_relative_error, create_tiny_top_down_config


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("stage", range(4))
def test_tiled_form_matches_grouped_form_in_value_and_gradient(stage, stride):
    rng = np.random.default_rng(stage)
    channels = 8 * 2**stage
    x = rng.normal(size=(2, 12, 8, channels)).astype(np.float32)
    kernels = []
    for size, channel_fraction, group_count in STAGE_LEVELS[stage]:
        shape = size, size, 16 * channels // group_count, int(channel_fraction * channels)
        kernels.append(rng.normal(size=shape).astype(np.float32))
    cotangent = rng.normal(size=(2, 12 // stride, 8 // stride, channels)).astype(np.float32)

    @jax.jit(static_argnums=0)
    def compute_value_and_gradients(function, x, kernels):
        y, compute_vjp = jax.vjp(lambda *inputs: function(*inputs, stride), x, kernels)
        return jax.tree.leaves((y, compute_vjp(cotangent)))

    tiled = compute_value_and_gradients(convolve_pyramid_tiled, x, kernels)
    grouped = compute_value_and_gradients(convolve_pyramid, x, kernels)
    for actual, expected in zip(tiled, grouped, strict=True):
        assert compute_relative_error(actual, expected) < 1e-5


def test_only_accelerators_use_grouped_convolutions():
    network = build_network(create_tiny_top_down_config(), jnp.bfloat16)
    variables = initialize_variables(network, 0, (32, 32))
    traced = jax.jit(network.apply).trace(variables, np.zeros((1, 32, 32, 3)))
    for platform, is_grouped in {"cuda": True, "tpu": True, "cpu": False}.items():
        program_text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert ("feature_group_count = 2" in program_text) == is_grouped
