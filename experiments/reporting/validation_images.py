"""Draws predicted poses on a few validation images, for TensorBoard and callbacks."""

from dataclasses import replace
from typing import Any

import numpy as np

from crnet_jax import geometry
from crnet_jax.config import ModelConfig
from crnet_jax.drawing import draw_poses
from crnet_jax.errors import InputError
from crnet_jax.io.images import warp_image
from input_pipeline.dataset import read_pixels
from input_pipeline.evaluators.base import Evaluator

_IMAGE_COUNT = 4
_LONG_SIDE = 512


def draw_validation_images(
    evaluator: Evaluator, results: list[Any], config: ModelConfig
) -> list[np.ndarray]:
    """Return RGB uint8 images (H, W, 3) of the first labelled samples, with their `results`."""
    pairs = zip(evaluator.samples, evaluator.get_poses(results), strict=True)
    labelled = [(sample, poses) for sample, poses in pairs if len(sample.instance_indices)]
    images = []
    for sample, poses in labelled[:_IMAGE_COUNT]:
        try:
            pixels = read_pixels(sample.image)
        except InputError:  # validation has already reported it
            continue
        scale = _LONG_SIDE / max(pixels.shape[:2])
        height, width = (max(round(side * scale), 1) for side in pixels.shape[:2])
        matrix = geometry.create_resize_matrix(scale, scale)
        resized = warp_image(pixels, matrix, (height, width))
        poses = replace(poses, keypoints=geometry.transform_points(matrix, poses.keypoints))
        images.append(draw_poses(resized, poses, config.skeleton, config.min_drawn_score))
    return images
