"""Compares the NumPy evaluation of initializers with Flax's `init`."""

import flax.linen as nn
import jax
import numpy as np
import pytest

from crnet_jax.models.variables import flatten_variables, initialize_variables


def assert_initialization_matches_flax(network):
    """Assert equal shapes, dtypes and constant values, and similar standard deviations."""
    variables = flatten_variables(initialize_variables(network, 0, (32, 32)))
    flax_variables = jax.jit(network.init)(jax.random.key(0), np.zeros((1, 32, 32, 3)))
    for path, expected in flatten_variables(jax.device_get(nn.unbox(flax_variables))).items():
        assert (variables[path].shape, variables[path].dtype) == (expected.shape, expected.dtype)
        if not path.endswith("kernel") or not expected.any():
            np.testing.assert_array_equal(variables[path], expected)
        elif expected.size >= 200:
            assert variables[path].std() == pytest.approx(expected.std(), rel=0.25), path
