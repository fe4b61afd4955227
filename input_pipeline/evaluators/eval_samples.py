"""A model's input at test time: a whole image, or a crop around a group of instances."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from crnet_jax import geometry
from crnet_jax.config import ModelConfig, round_input_size
from crnet_jax.geometry import Shape
from crnet_jax.inference.letterbox import ASPECT_RATIOS
from crnet_jax.io.images import warp_image
from crnet_jax.structures.annotations import GROUP_CROP_SCALE, AnnotatedImage, Group
from crnet_jax.structures.poses import Poses
from input_pipeline.dataset import read_pixels

# Around a group's bounds, in group heights. It contains 99% of the keypoints of 350 real groups.
_MARGIN = 0.6


class Crop(NamedTuple):
    """A region of an image, resampled to `shape`."""

    matrix: np.ndarray
    """(3, 3): from image coordinates to crop coordinates."""
    shape: Shape


class EvalSample(NamedTuple):
    """One input of an evaluation."""

    image: AnnotatedImage
    group: Group | None
    """The instances that are scored. None: all those of the image."""

    @property
    def instance_indices(self) -> np.ndarray:
        """(N,): the indices in `image` of the labelled instances that are scored."""
        indices = np.flatnonzero(self.image.is_labelled_instance)
        return indices if self.group is None else np.intersect1d(indices, self.group.members)

    @property
    def ground_truth_boxes(self) -> np.ndarray:
        """(N, 4): the left, top, right and bottom of each scored instance."""
        return self.image.corners[self.instance_indices]

    def get_crop(self, config: ModelConfig) -> Crop | None:
        """Return the crop around the group that the model of `config` receives.

        Its scale follows from the group's height, unless the group would not fit at that scale.

        Returns:
            None if the model receives the whole image: the sample has no group, or the model
            requires boxes and so crops each instance itself.
        """
        if self.group is None or config.requires_boxes:
            return None
        left, top, right, bottom = self.group.bounds
        extent = np.array([bottom - top, right - left]) + 2 * _MARGIN * self.group.height
        short_side = max(
            GROUP_CROP_SCALE * self.group.height, extent.min(), extent.max() / ASPECT_RATIOS[-1]
        )
        size = config.preprocessing.input_size * config.decoder.max_scale
        height, width = (
            round_input_size(size * max(side / short_side, 1), config.size_multiple)
            for side in extent
        )
        matrix = geometry.create_similarity_matrix(
            self.group.center, (height, width), min(height, width) / short_side
        )
        return Crop(matrix, (height, width))

    def read_pixels(self, config: ModelConfig) -> np.ndarray:
        """Return the (H, W, 3) uint8 RGB image or crop that the model of `config` receives.

        Raises:
            InputError: if the image cannot be read, or its size differs from the annotated one.
        """
        pixels = read_pixels(self.image)
        crop = self.get_crop(config)
        return pixels if crop is None else warp_image(pixels, *crop)

    def to_image_coordinates(self, poses: Poses, config: ModelConfig) -> Poses:
        """Map `poses` that were predicted on `read_pixels(config)` to image coordinates."""
        crop = self.get_crop(config)
        if crop is None:
            return poses
        keypoints = geometry.transform_points(np.linalg.inv(crop.matrix), poses.keypoints)
        return replace(poses, keypoints=keypoints)
