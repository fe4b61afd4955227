"""Assigns an image's instances to the fixed number of slots in a bottom-up method's targets."""

from typing import NamedTuple

import numpy as np

from crnet_jax import geometry
from crnet_jax.config import HEATMAP_STRIDE
from crnet_jax.geometry import Shape
from crnet_jax.methods.gaussians import get_patch_radius, round_to_cell


class InstanceSlots(NamedTuple):
    """P slots of K keypoints, in descending order of the number of present keypoints."""

    points: np.ndarray  # (P, K, 2): x and y in pixels; 0 for an absent keypoint
    is_present: np.ndarray  # (P, K) bool: labelled, and inside the image
    loss_mask: np.ndarray  # (H/4, W/4) bool: also False around the instances without a slot


def assign_slots(
    keypoints: np.ndarray, shape: Shape, loss_mask: np.ndarray | None, sigma: float, slot_count: int
) -> InstanceSlots:
    """Return the `slot_count` instances with the most keypoints inside the image.

    `keypoints`, `shape` and `loss_mask` are as in `PoseMethod.encode_targets`. The mask around
    every other instance has the margin of a Gaussian with `sigma`.
    """
    is_present = (keypoints[..., 2] > 0) & geometry.is_inside(keypoints[..., :2], shape)
    points = np.where(is_present[..., None], keypoints[..., :2], 0)
    order = np.argsort(-is_present.sum(axis=1), kind="stable")
    included, excluded = order[:slot_count], order[slot_count:]

    mask_shape = shape[0] // HEATMAP_STRIDE, shape[1] // HEATMAP_STRIDE
    loss_mask = np.ones(mask_shape, bool) if loss_mask is None else loss_mask.copy()
    for index in excluded[is_present[excluded].any(axis=1)]:
        _mask_instance(loss_mask, points[index, is_present[index]], get_patch_radius(sigma))

    padding = (0, slot_count - len(included))
    return InstanceSlots(
        np.pad(points[included], (padding, (0, 0), (0, 0))),
        np.pad(is_present[included], (padding, (0, 0))),
        loss_mask,
    )


def _mask_instance(loss_mask: np.ndarray, points: np.ndarray, radius: int) -> None:
    cells = round_to_cell(geometry.to_cells(points, HEATMAP_STRIDE))
    left, top = np.maximum(cells.min(axis=0) - radius, 0)
    right, bottom = cells.max(axis=0) + radius + 1
    loss_mask[top:bottom, left:right] = False
