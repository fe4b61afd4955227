"""Scales and pads an image to the network's input.

Images and tiles map to seven input shapes, so that few programs are compiled. The shape depends
only on the image, never on its batch, because CFEM's global pooling includes the padding.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from crnet_jax import geometry
from crnet_jax.config import ModelConfig, round_input_size
from crnet_jax.geometry import Shape
from crnet_jax.structures.poses import Poses

if TYPE_CHECKING:
    from crnet_jax.models.interface import PoseArrays

ASPECT_RATIOS = (1, 4 / 3, 3 / 2, 2)
UNTILED_RATIOS = (*ASPECT_RATIOS, *range(3, 17))
"""For `Estimator.apply` and the ceiling AP, which use one input for an image of any length."""
MIN_SCALE_RATIO = 0.97
"""An image may shrink by this factor to fit a shape, so that 640x426 shares that of 640x427."""


@dataclass(frozen=True, eq=False)
class Letterbox:
    """An image of `image_shape`, scaled by `scale` and centered in an input of `shape`."""

    image_shape: Shape
    shape: Shape
    scale: float

    @property
    def matrix(self) -> np.ndarray:
        """The (3, 3) transform from the image's pixels to the input's."""
        center = geometry.get_center(self.image_shape)
        return geometry.create_similarity_matrix(center, self.shape, self.scale)

    @property
    def content_size(self) -> np.ndarray:
        """(2,): the height and width of the scaled image."""
        return np.array(self.image_shape, np.float32) * np.float32(self.scale)

    def to_poses(self, pose_arrays: PoseArrays) -> Poses:
        """Return the filled slots of `pose_arrays`, in the image's coordinates."""
        keypoints, keypoint_scores, scores = map(np.asarray, pose_arrays)
        is_filled = scores > 0
        keypoints = geometry.transform_points(np.linalg.inv(self.matrix), keypoints[is_filled])
        keypoints = geometry.clip_to_image(keypoints, self.image_shape)
        return Poses(keypoints.astype(np.float32), keypoint_scores[is_filled], scores[is_filled])


def compute_letterbox(
    image_shape: Shape, config: ModelConfig, ratios: Sequence[float] = ASPECT_RATIOS
) -> Letterbox:
    """Return the input at the largest test scale, with the first of `ratios` that fits the image.

    The short side is scaled to the input size. An image longer than all `ratios` is scaled down.
    """
    size, multiple = config.preprocessing.input_size, config.size_multiple
    short_side, long_side = sorted(image_shape)
    lengths = [math.ceil(size * ratio / multiple) * multiple for ratio in ratios]
    min_length = MIN_SCALE_RATIO * size * long_side / short_side
    length = next((length for length in lengths if length >= min_length), lengths[-1])
    sides = (size, length) if image_shape[0] == short_side else (length, size)
    height, width = (round_input_size(side * config.decoder.max_scale, multiple) for side in sides)
    scale = min(height / image_shape[0], width / image_shape[1])
    return Letterbox(image_shape, (height, width), scale)
