"""Samples the random affine transform of a training sample."""

from typing import NamedTuple

import numpy as np

from crnet_jax import geometry
from crnet_jax.config import TopDownConfig
from crnet_jax.geometry import Shape
from crnet_jax.inference.letterbox import ASPECT_RATIOS
from crnet_jax.structures.annotations import GROUP_CROP_SCALE, Group
from crnet_jax.structures.boxes import compute_crop_matrix
from input_pipeline.transforms.config import BottomUpAugmentationConfig, TopDownAugmentationConfig

# As in HRNet's training code.
_HALF_BODY_MARGIN = 1.5
_UPPER_BODY_PROBABILITY = 0.69

_INSTANCE_CROP_PROBABILITY = 0.8  # the other crops teach the network the background


class AugmentationTransform(NamedTuple):
    """An affine transform of an image and its keypoints."""

    matrix: np.ndarray  # (3, 3), from the image's pixels to the sample's
    flip_indices: tuple[int, ...] | None = None  # swaps left and right if `matrix` flips

    def transform_keypoints(self, keypoints: np.ndarray) -> np.ndarray:
        """Map `keypoints` (N, K, 3), with their flags, from the image to the sample."""
        points = geometry.transform_points(self.matrix, keypoints[..., :2])
        transformed = np.dstack([points, keypoints[..., 2]])
        return transformed if self.flip_indices is None else transformed[:, self.flip_indices]


def sample_image_transform(
    rng: np.random.Generator,
    image_shape: Shape,
    size: int,
    config: BottomUpAugmentationConfig,
    flip_indices: tuple[int, ...] | None,
    group: Group | None = None,
    keypoints: np.ndarray | None = None,
) -> AugmentationTransform:
    """Return a random transform to a square sample, whose side is `config.crop_size` or `size`.

    Args:
        rng: the sample's random number generator.
        image_shape: the image's height and width.
        size: the length that the image's short side has in a sample, at a scale of 1.
        config: the ranges of the augmentation.
        flip_indices: the skeleton's left-right permutation. With None, no sample is flipped.
        group: an MPII group, whose center and scale replace the image's.
        keypoints: (N, K, 3): the labelled instances, which a `crop_size` centers samples on.
    """
    base_side = GROUP_CROP_SCALE * group.height if group else min(image_shape)
    sample_size = config.crop_size or size
    side = base_side * rng.uniform(*config.scale) * (sample_size / size)
    center = group.center if group else geometry.get_center(image_shape)
    if config.crop_size and keypoints is not None:
        center = _sample_crop_center(rng, image_shape, side, keypoints)
    elif group:  # every member of a group that is wider than the crop must appear in some samples
        excess = np.maximum(np.subtract(group.bounds[2:], group.bounds[:2]) - side / 2, 0)
        center += excess * rng.uniform(-0.5, 0.5, 2)
    elif (excess_length := max(image_shape) - ASPECT_RATIOS[-1] * min(image_shape)) > 0:
        # Inference tiles such an image, so crops come from its whole length.
        long_axis = int(image_shape[0] > image_shape[1])
        center[long_axis] += excess_length * rng.uniform(-0.5, 0.5)
    center = center + side * rng.uniform(-config.shift, config.shift, 2)
    degrees = rng.uniform(-config.rotation, config.rotation)
    is_flipped = config.flip and flip_indices is not None and rng.random() < 0.5
    matrix = geometry.create_similarity_matrix(
        center, (sample_size, sample_size), sample_size / side, degrees, is_flipped
    )
    return AugmentationTransform(matrix, flip_indices if is_flipped else None)


def sample_crop_transform(
    rng: np.random.Generator,
    box: np.ndarray,
    keypoints: np.ndarray,
    model: TopDownConfig,
    config: TopDownAugmentationConfig,
) -> AugmentationTransform:
    """Return a random transform to a crop around one instance.

    Args:
        rng: the sample's random number generator.
        box: (4,): the instance's left, top, right and bottom, in the image's pixels.
        keypoints: (K, 3): x, y and a flag that is positive where labelled.
        model: gives the crop's shape and margin, and the skeleton.
        config: the ranges and probabilities of the augmentation.
    """
    if rng.random() < config.half_body:
        box = _sample_half_body_box(rng, box, keypoints, model)
    shift = (box[2:] - box[:2]) * rng.uniform(-config.shift, config.shift, 2)
    scale = 1 + config.scale * np.clip(rng.normal(), -1, 1)
    if config.rotation == 180:
        degrees = rng.uniform(-180, 180)
    else:
        is_rotated = rng.random() < config.rotation_share
        angle = config.rotation * np.clip(rng.normal(), -2, 2)
        degrees = angle if is_rotated else 0
    flip_indices = model.skeleton.mirror if config.flip and rng.random() < 0.5 else None
    matrix = compute_crop_matrix(
        box + np.tile(shift, 2), model.preprocessing, scale, degrees, flip_indices is not None
    )
    return AugmentationTransform(matrix, flip_indices)


def _sample_crop_center(
    rng: np.random.Generator, image_shape: Shape, side: float, keypoints: np.ndarray
) -> np.ndarray:
    """Return (2,): the center of an instance of `keypoints`, or of any crop within the image."""
    if len(keypoints) and rng.random() < _INSTANCE_CROP_PROBABILITY:
        instance = rng.choice(keypoints)
        points = instance[instance[:, 2] > 0, :2]
        return (points.min(axis=0) + points.max(axis=0)) / 2
    excess = np.maximum(np.array(image_shape[::-1]) - side, 0)
    return geometry.get_center(image_shape) + excess * rng.uniform(-0.5, 0.5, 2)


def _sample_half_body_box(
    rng: np.random.Generator, box: np.ndarray, keypoints: np.ndarray, model: TopDownConfig
) -> np.ndarray:
    """Return a box around the upper or lower body, or `box` if too few keypoints are labelled."""
    is_labelled = keypoints[:, 2] > 0
    is_lower = np.array(model.skeleton.lower_body)
    upper = keypoints[is_labelled & ~is_lower, :2]
    lower = keypoints[is_labelled & is_lower, :2]
    use_upper = len(lower) < 3 or (len(upper) >= 3 and rng.random() < _UPPER_BODY_PROBABILITY)
    points = upper if use_upper else lower
    if is_labelled.mean() <= 0.5 or len(points) < 2 or not is_lower.any():
        return box
    half_size = np.ptp(points, axis=0) / 2 * _HALF_BODY_MARGIN / model.preprocessing.margin
    center = points.mean(axis=0)
    return np.concatenate([center - half_size, center + half_size])
