"""Synthetic crowds of stick figures, difficult enough for ablations to separate models.

The figures span a fivefold range of sizes, occlude one another, and are truncated by the image
border. Distractor shapes have the same colors and shapes as their parts.
"""

from typing import NamedTuple

import cv2
import numpy as np

from input_pipeline.synthetic.stick_figures import (
    IMAGE_SIZE,
    CocoAnnotation,
    create_annotation,
    draw_figure,
    generate_background,
    render_figure_mask,
    sample_colors,
    sample_pose,
)

MAX_FIGURES = 5

_HEIGHT_RANGE = 0.25, 1.25  # as fractions of the image size
_MAX_PLACEMENT_ATTEMPTS = 10
_MAX_OCCLUDED_FRACTION = 0.35  # of a figure's mask, by the figures in front of it
_LABEL_NOISE_STD = 0.008  # of a figure's height: about half of an eye's tolerance in OKS


class _Figure(NamedTuple):
    keypoints: np.ndarray  # (17, 2)
    height: float
    mask: np.ndarray  # (H, W) bool
    occluder_mask: np.ndarray  # (H, W) bool: the union of the figures in front of this one


def generate_crowd_sample(
    rng: np.random.Generator, noisy_labels: bool
) -> tuple[np.ndarray, list[CocoAnnotation]]:
    """Generate an image of 1 to `MAX_FIGURES` overlapping figures among distractors.

    Args:
        rng: the source of all randomness.
        noisy_labels: whether to add Gaussian noise to the labels. It does not change the image.

    Returns:
        The (H, W, 3) RGB uint8 image, and the COCO annotation of each figure, without ids.
        Occluded keypoints are labelled, with visibility 1.
    """
    image = generate_background(rng)
    _draw_distractors(image, rng, rng.integers(4, 14))
    figures = _sample_figures(rng)
    for figure in reversed(figures):
        draw_figure(image, figure.keypoints, figure.height, sample_colors(rng))
    unoccluded_image = image.copy()
    _draw_distractors(image, rng, rng.integers(0, 3))
    distractor_mask = (image != unoccluded_image).any(axis=2)

    annotations = []
    for figure in figures:
        columns, rows = figure.keypoints.round().astype(int).clip(0, IMAGE_SIZE - 1).T
        is_occluded = (figure.occluder_mask | distractor_mask)[rows, columns]
        # Sampled unconditionally, so that `noisy_labels` does not affect the later draws.
        label_noise = rng.normal(0, _LABEL_NOISE_STD * figure.height, figure.keypoints.shape)
        keypoints = figure.keypoints + label_noise if noisy_labels else figure.keypoints
        annotations.append(create_annotation(keypoints, figure.mask, is_occluded))

    pixel_noise = rng.normal(0, rng.uniform(0, 10), image.shape)
    brightness = rng.uniform(0.6, 1.1)
    return (brightness * image + pixel_noise).clip(0, 255).astype(np.uint8), annotations


def _sample_figures(rng: np.random.Generator) -> list[_Figure]:
    """Sample figures with log-uniform heights, ordered from front (tallest) to back."""
    min_log_height, max_log_height = np.log(_HEIGHT_RANGE)
    figure_count = rng.integers(1, MAX_FIGURES + 1)
    heights = IMAGE_SIZE * np.exp(rng.uniform(min_log_height, max_log_height, figure_count))

    figures = []
    occluder_mask = np.zeros((IMAGE_SIZE, IMAGE_SIZE), bool)
    for height in np.sort(heights)[::-1]:
        for _ in range(_MAX_PLACEMENT_ATTEMPTS):
            keypoints = sample_pose(rng) * height + IMAGE_SIZE * rng.uniform(0.12, 0.88, 2)
            mask = render_figure_mask(keypoints, height)
            if (mask & occluder_mask).sum() < _MAX_OCCLUDED_FRACTION * mask.sum():
                figures.append(_Figure(keypoints, height, mask, occluder_mask))
                occluder_mask = occluder_mask | mask  # not in place: the figure holds the old mask
                break
    return figures


def _draw_distractors(
    image: np.ndarray, rng: np.random.Generator, distractor_count: int | np.integer
) -> None:
    """Draw bars that resemble limbs, and discs that resemble heads and hands, in place."""
    for _ in range(distractor_count):
        colors = sample_colors(rng)
        color = (colors.shirt, colors.trousers, colors.skin)[rng.integers(3)]
        width = rng.uniform(3, 14)
        start = rng.uniform(0, IMAGE_SIZE, 2)
        offset = rng.normal(0, 3 * width, 2)
        is_bar = rng.random() < 0.7
        end = start + offset if is_bar else start
        start_pixel, end_pixel = np.round([start, end]).astype(int).tolist()
        cv2.line(image, start_pixel, end_pixel, color, round(width), cv2.LINE_AA)
