"""Gaussian heatmap targets, computed as small patches on the host and rendered on the device.

Dense targets would take 19 MB per sample at input size 512. A Gaussian is separable, so each patch
is transferred as two 1D profiles and the position of its corner.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from crnet_jax.geometry import Shape


class GaussianPatches(NamedTuple):
    """The Gaussians of P instances with K keypoints, each in a patch of S x S cells."""

    corners: np.ndarray  # (P, K, 2) int32: x and y of the top-left cell
    profiles: np.ndarray  # (P, K, 2, S) float32: along x and along y; 0 for an absent keypoint


def get_patch_radius(sigma: float) -> int:
    """Return the radius, in cells, at which a Gaussian of `sigma` cells is truncated."""
    return math.ceil(3 * sigma)


def round_to_cell(points: np.ndarray) -> np.ndarray:
    """Round `points` (..., 2) in cell coordinates to int32 indices. Halves round up."""
    return np.floor(points + 0.5).astype(np.int32)


def create_gaussian_patches(
    centers: np.ndarray, is_present: np.ndarray, sigma: float
) -> GaussianPatches:
    """Return Gaussians with a peak value of 1.

    Args:
        centers: (P, K, 2): x and y in cells. They are not rounded.
        is_present: (P, K) bool. The patch of an absent keypoint is 0.
        sigma: the standard deviation, in cells.
    """
    radius = get_patch_radius(sigma)
    corners = round_to_cell(centers) - radius
    distances = corners[..., None] + np.arange(2 * radius + 1) - centers[..., None]
    profiles = np.exp(-0.5 * (distances / sigma) ** 2) * is_present[..., None, None]
    return GaussianPatches(corners, profiles.astype(np.float32))


def render_heatmaps(patches: GaussianPatches, shape: Shape) -> jax.Array:
    """Render one image's `patches` as heatmaps (*shape, K), with the maximum where they overlap."""
    _, keypoint_count, _, patch_size = patches.profiles.shape
    cells = patches.corners[..., None] + jnp.arange(patch_size)
    values = patches.profiles[:, :, 1, :, None] * patches.profiles[:, :, 0, None, :]
    rows, columns = cells[:, :, 1, :, None], cells[:, :, 0, None, :]
    channels = jnp.arange(keypoint_count)[:, None, None]
    heatmaps = jnp.zeros((*shape, keypoint_count), jnp.float32)
    return heatmaps.at[rows, columns, channels].max(
        values, mode="drop", wrap_negative_indices=False
    )
