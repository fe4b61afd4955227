import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from crnet_jax import geometry
from crnet_jax.inference.letterbox import compute_letterbox
from tests.helpers.support import create_tiny_config


@given(st.integers(1, 20_000), st.integers(1, 20_000))
def test_any_image_fits_one_of_seven_input_shapes(height, width):
    letterbox = compute_letterbox((height, width), create_tiny_config(input_size=512))
    assert min(letterbox.shape) == 512
    assert max(letterbox.shape) in (512, 704, 768, 1024)
    image_corners = np.array([[0, 0], [width, height]]) - 0.5
    corners = geometry.transform_points(letterbox.matrix, image_corners)
    assert corners.min() > -0.501
    assert (corners[1] < np.array(letterbox.shape[::-1]) - 0.499).all()
    if max(height, width) <= 2 * min(height, width):
        assert letterbox.content_size.min() >= 0.969 * 512
