import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from crnet_jax import geometry
from crnet_jax.io.images import warp_image


def test_cell_coordinate_maps_to_center_of_its_pixels():
    assert geometry.to_pixels(np.array([0, 1]), 4).tolist() == [1.5, 5.5]
    assert geometry.to_cells(np.array([-0.5, 1.5]), 4).tolist() == [-0.5, 0]
    matrix = geometry.create_resize_matrix(0.25, 0.5)
    assert geometry.transform_points(matrix, np.array([5.5, 2.5])).tolist() == [1, 1]


@pytest.mark.parametrize("width", [32, 33])
def test_horizontal_flip_reverses_columns(width):
    shape = 20, width
    image = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    matrix = geometry.create_similarity_matrix(
        geometry.get_center(shape), shape, 1, is_flipped=True
    )
    np.testing.assert_array_equal(warp_image(image, matrix, shape), image[:, ::-1])


@given(st.floats(0.15, 1.5), st.floats(-180, 180), st.booleans(), st.floats(-8, 8))
def test_warp_image_agrees_with_transform_points(scale, degrees, is_flipped, shift):
    point = np.array([100.3, 57.8])
    shape = 128, 160
    rows, columns = np.mgrid[:151, :203]
    gaussian = np.exp(-((columns - point[0]) ** 2 + (rows - point[1]) ** 2) / (2 * 9**2))
    matrix = geometry.create_similarity_matrix(point + shift, shape, scale, degrees, is_flipped)

    warped = warp_image(gaussian.astype(np.float32), matrix, shape)

    centroid = np.mgrid[:128, :160][::-1].reshape(2, -1) @ warped.ravel() / warped.sum()
    np.testing.assert_allclose(centroid, geometry.transform_points(matrix, point), atol=0.05)


def test_warp_image_antialiases_when_downscaling():
    stripes = np.tile(np.uint8([255, 0, 0, 0]), (400, 100))
    downscaled = warp_image(stripes, geometry.create_resize_matrix(1 / 8, 1 / 8), (50, 50))
    assert np.abs(downscaled - 64.0).max() <= 1
