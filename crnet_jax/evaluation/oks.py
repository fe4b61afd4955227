"""Object keypoint similarity (OKS), as used in scoring, pose suppression and tile merging."""

from collections.abc import Sequence

import numpy as np

AREA_PER_BOX = 0.53
"""The typical ratio of a person's segmentation area to their box area."""


def compute_keypoint_similarity(
    distances: np.ndarray, areas: np.ndarray, sigmas: Sequence[float] | np.ndarray
) -> np.ndarray:
    """Return the terms of OKS, (..., K), of pixel `distances` (..., K) and `areas` (...)."""
    variances = np.square(2 * np.asarray(sigmas)) * (areas[..., None] + np.spacing(1))
    return np.exp(-np.square(distances) / (2 * variances))


def compute_oks(
    first: np.ndarray,
    second: np.ndarray,
    areas: np.ndarray,
    sigmas: Sequence[float],
    mask: np.ndarray | bool = True,
) -> np.ndarray:
    """Compute the OKS between two sets of poses, whose leading dimensions broadcast.

    Args:
        first: (..., K, 2) keypoints in pixels.
        second: (..., K, 2) keypoints in pixels.
        areas: (...), the instance areas in square pixels.
        sigmas: (K,), the per-keypoint OKS constants.
        mask: (..., K) bool, the keypoints to average over.

    Returns:
        (...): the mean keypoint similarity, which is 0 where `mask` selects no keypoint.
    """
    distances = np.linalg.norm(first - second, axis=-1)
    similarity = compute_keypoint_similarity(distances, areas, sigmas)
    mask = np.broadcast_to(mask, similarity.shape)
    return (similarity * mask).sum(axis=-1) / mask.sum(axis=-1).clip(min=1)


def estimate_areas(box_sizes: np.ndarray) -> np.ndarray:
    """Return the areas (...) of instances whose boxes have the widths and heights (..., 2).

    A side under one pixel is replaced by the other side. A point has area 0.
    """
    short_sides, long_sides = box_sizes.min(axis=-1), box_sizes.max(axis=-1)
    areas = AREA_PER_BOX * box_sizes[..., 0] * box_sizes[..., 1]
    areas = np.where(short_sides < 1, AREA_PER_BOX * long_sides**2, areas)
    return np.where(long_sides <= 1, 0, areas)
