"""Keypoint and center candidates: the highest local maxima of heatmaps, outside the padding."""

import itertools

import jax
import jax.numpy as jnp

from crnet_jax.config import HEATMAP_STRIDE
from crnet_jax.geometry import Shape


def create_content_mask(shape: Shape, content_size: jax.Array) -> jax.Array:
    """Return a bool mask of `shape`: the stride-4 cells that are not entirely padding.

    `content_size` is (2,): the height and width of the centered image, in input pixels.
    """
    rows, columns = (
        jnp.abs(jnp.arange(length) - (length - 1) / 2) < (content_length + 1) / 2
        for length, content_length in zip(shape, content_size / HEATMAP_STRIDE, strict=True)
    )
    return rows[:, None] & columns


def find_peaks(heatmaps: jax.Array, peak_count: int) -> tuple[jax.Array, jax.Array]:
    """Find the highest 3x3 local maxima of each heatmap.

    Args:
        heatmaps: (K, H, W).
        peak_count: the number of slots per heatmap, M. It is limited to H * W.

    Returns:
        Scores (K, M) in descending order, with -inf in unused slots, and flat cell indices (K, M).
    """
    keypoint_count, height, width = heatmaps.shape
    padded = jnp.pad(heatmaps, ((0, 0), (1, 1), (1, 1)), constant_values=-jnp.inf)
    is_peak = jnp.ones(heatmaps.shape, bool)
    for row, column in itertools.product(range(3), repeat=2):
        neighbors = padded[:, row : row + height, column : column + width]
        # A keypoint midway between two cells gives both the same value. Only the first is a peak.
        if (row, column) < (1, 1):
            is_peak &= heatmaps > neighbors
        else:
            is_peak &= heatmaps >= neighbors
    peak_scores = jnp.where(is_peak, heatmaps, -jnp.inf).reshape(keypoint_count, -1)
    return jax.lax.top_k(peak_scores, min(peak_count, height * width))
