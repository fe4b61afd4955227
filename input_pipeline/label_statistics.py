"""Statistics of a dataset's labels, from which a recipe derives its settings."""

from collections import Counter
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from crnet_jax.errors import InputError, check_input
from crnet_jax.io.images import read_image_shape
from input_pipeline.dataset import Dataset

_MAX_SAMPLE_COUNT = 2000  # images; it bounds the time and memory on a large dataset


class LabelStatistics(NamedTuple):
    """The statistics of a sample of a dataset's labelled images."""

    short_side: int
    """The median short side of the images. The extents are in pixels of an image of this size."""
    median_extent: float
    """The median diagonal of the box around an instance's keypoints. 0 if all are points."""
    large_extent: float
    """The 95th percentile of that diagonal."""
    axis_concentration: float
    """1 if the instances' body axes are parallel, and 0 if their directions are uniform."""
    instance_counts: Counter[int]
    """The number of images with each number of labelled instances."""


def compute_label_statistics(dataset: Dataset) -> LabelStatistics:
    """Return the statistics of `dataset`.

    An image is left out if it is unreadable and its annotations give no size.

    Raises:
        InputError: if no image is labelled and readable.
    """
    labelled_images = [image for image in dataset.images if image.is_labelled_instance.any()]
    check_input(labelled_images, f"{dataset.source}: has no labelled instances")
    images, short_sides = [], []
    for image in labelled_images[:: len(labelled_images) // _MAX_SAMPLE_COUNT + 1]:
        with suppress(InputError):  # training reports it, unless --allow-unreadable is set
            short_sides.append(min(image.shape or read_image_shape(image.file)))
            images.append(image)
    check_input(
        images,
        f"{dataset.source}: no labelled image is readable, such as {labelled_images[0].file}",
    )
    short_side = int(np.quantile(short_sides, 0.5, method="lower"))
    keypoints = np.concatenate(
        [
            image.labelled_keypoints * (short_side / side)
            for image, side in zip(images, short_sides, strict=True)
        ]
    )
    points = np.ma.masked_array(keypoints[..., :2], keypoints[..., [2, 2]] <= 0)
    extents = np.linalg.norm(np.ma.ptp(points, axis=1).filled(0), axis=-1)
    median_extent, large_extent = (
        np.quantile(extents[extents > 0], [0.5, 0.95]) if extents.any() else (0, 0)
    )
    return LabelStatistics(
        short_side,
        float(median_extent),
        float(large_extent),
        _compute_axis_concentration(points),
        Counter(len(image.labelled_keypoints) for image in images),
    )


def _compute_axis_concentration(points: np.ma.MaskedArray) -> float:
    """Return the mean resultant length of the orientations of the instances `points` (N, K, 2).

    An orientation is the Procrustes rotation from the instance with the most labelled keypoints.
    The angles are doubled, so an animal that faces left has the axis of one that faces right.
    """
    positions = points[..., 0] + 1j * points[..., 1]
    offsets = (positions - positions.mean(axis=1, keepdims=True)).filled(0)
    rotations = offsets @ offsets[positions.count(axis=1).argmax()].conj()
    angles = np.angle(rotations[rotations != 0])
    return float(np.abs(np.exp(2j * angles).mean())) if angles.size else 0
