import jax
import numpy as np
import pytest

from crnet_jax.detection.winograd import convolve_winograd, transform_kernel
from crnet_jax.layers.operations import convolve


@pytest.mark.parametrize("shape", [(8, 4), (7, 13)], ids=["whole_tiles", "partial_tiles"])
def test_winograd_equals_direct_convolution(shape):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2, *shape, 5), np.float32)
    kernel = rng.standard_normal((3, 3, 5, 3), np.float32)
    actual = jax.jit(convolve_winograd)(x, transform_kernel(kernel))
    np.testing.assert_allclose(actual, convolve(x, kernel), atol=1e-4)
