"""The coordinate convention that augmentation, targets, the flip test and decoding share.

Points are (..., 2) arrays of x and y, and shapes are (height, width). Pixel centers have integer
coordinates, so an image of width W spans -0.5 to W - 0.5, and a horizontal flip maps x to
W - 1 - x at every stride. Transforms are (3, 3) homogeneous matrices, composed with `@`.
"""

from typing import Any

import numpy as np

Shape = tuple[int, int]
"""Height and width."""


def to_cells[Points: Any](pixels: Points, stride: float) -> Points:
    """Convert NumPy or JAX image coordinates to those of a feature map with `stride`."""
    return (pixels + 0.5) / stride - 0.5


def to_pixels[Points: Any](cells: Points, stride: float) -> Points:
    """Convert NumPy or JAX coordinates of a feature map with `stride` to image coordinates."""
    return (cells + 0.5) * stride - 0.5


def get_center(shape: Shape) -> np.ndarray:
    """Return the (2,) x and y of the center of an image of `shape`."""
    return (np.array(shape[::-1]) - 1) / 2


def is_inside(points: np.ndarray, shape: Shape) -> np.ndarray:
    """Return a (...) bool mask of the (..., 2) `points` that are inside an image of `shape`."""
    return ((points >= -0.5) & (points < np.array(shape[::-1]) - 0.5)).all(axis=-1)


def clip_to_image[Points: Any](points: Points, shape: Shape) -> Points:
    """Clip NumPy or JAX (..., 2) `points` to the outer edges of an image of `shape`."""
    return points.clip(-0.5, np.array(shape[::-1]) - 0.5)


def create_resize_matrix(x_scale: float, y_scale: float) -> np.ndarray:
    """Return the (3, 3) transform of a resize, whose fixed point is the corner (-0.5, -0.5)."""
    return np.array([[x_scale, 0, (x_scale - 1) / 2], [0, y_scale, (y_scale - 1) / 2], [0, 0, 1]])


def create_translation_matrix(x: float, y: float) -> np.ndarray:
    """Return the (3, 3) transform that adds `x` and `y` to a point."""
    return np.array([[1, 0, x], [0, 1, y], [0, 0, 1]], float)


def create_similarity_matrix(
    origin: np.ndarray,
    output_shape: Shape,
    scale: float | np.ndarray,
    degrees: float = 0,
    is_flipped: bool = False,
) -> np.ndarray:
    """Create the transform that rotates, scales and flips about a point, and centers that point.

    Args:
        origin: the (2,) input point that maps to the center of the output.
        output_shape: the height and width of the output image.
        scale: output pixels per input pixel, or (2,) for the output's x and y axes.
        degrees: the clockwise rotation, with y pointing down.
        is_flipped: whether to flip horizontally after the rotation.

    Returns:
        The (3, 3) transform from input to output coordinates.
    """
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    axis_scales = np.array([-1 if is_flipped else 1, 1]) * scale
    linear = np.diag(axis_scales) @ np.array([[cos, -sin], [sin, cos]])
    matrix = np.eye(3)
    matrix[:2, :2] = linear
    matrix[:2, 2] = get_center(output_shape) - linear @ origin
    return matrix


def transform_points(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Apply a (3, 3) affine `matrix` to (..., 2) `points`, and return (..., 2) points."""
    return points @ matrix[:2, :2].T + matrix[:2, 2]
