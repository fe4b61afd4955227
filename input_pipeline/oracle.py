"""The poses of a perfect network: a method's own targets, decoded by its real decoder.

Their score is the ceiling AP, an upper bound on what a recipe can reach on a dataset.
"""

import functools
from typing import Any

import jax
import numpy as np

from crnet_jax.geometry import Shape
from crnet_jax.inference.letterbox import UNTILED_RATIOS, compute_letterbox
from crnet_jax.inference.top_down import Crops
from crnet_jax.io.images import read_image_shape
from crnet_jax.methods.base import PoseMethod, create_method
from crnet_jax.models.interface import PoseArrays
from crnet_jax.progress import track_progress
from crnet_jax.structures.boxes import parse_boxes
from crnet_jax.structures.poses import Poses
from input_pipeline.evaluators.eval_samples import EvalSample
from input_pipeline.transforms.augmentation import AugmentationTransform


def decode_oracle_poses(
    samples: list[EvalSample], method: PoseMethod, target_config: Any
) -> list[Poses]:
    """Return the poses of each of `samples`, in its image's pixels.

    They are decoded at scale 1, and from the ground-truth boxes if `method` requires boxes.
    `target_config` is the recipe's `targets`.
    """
    method = create_method(method.config.with_single_scale())
    decode_sample = _decode_crops if method.requires_boxes else _decode_image
    return [
        decode_sample(sample, method, target_config)
        for sample in track_progress(samples, "decoding", len(samples))
    ]


@functools.partial(jax.jit, static_argnames=("method", "shape"))
def decode_targets(
    method: PoseMethod, targets: Any, shape: Shape, content_size: jax.Array
) -> PoseArrays:
    """Return the poses in a perfect network's outputs for one input, with no batch axis.

    Args:
        method: renders and decodes the outputs.
        targets: from `method.encode_targets`.
        shape: the input's height and width.
        content_size: (2,): the height and width of the centered image, without padding.
    """
    outputs = jax.tree.map(lambda x: x[None], method.render_targets(targets, shape))
    return jax.tree.map(lambda x: x[0], method.decode(outputs, content_size[None]))


def _decode_image(sample: EvalSample, method: PoseMethod, target_config: Any) -> Poses:
    image = sample.image
    config = method.config
    matrix, shape = sample.get_crop(config) or (np.eye(3), _get_image_shape(sample))
    letterbox = compute_letterbox(shape, config, UNTILED_RATIOS)
    transform = AugmentationTransform(letterbox.matrix @ matrix)
    keypoints = transform.transform_keypoints(image.labelled_keypoints)
    targets = method.encode_targets(keypoints, letterbox.shape, None, target_config)
    result = decode_targets(method, targets, letterbox.shape, letterbox.content_size)
    return sample.to_image_coordinates(letterbox.to_poses(result), config)


def _decode_crops(sample: EvalSample, method: PoseMethod, target_config: Any) -> Poses:
    shape = method.config.preprocessing.input_shape
    boxes = parse_boxes(sample.ground_truth_boxes)
    crops = Crops.from_boxes(boxes, _get_image_shape(sample), method.config)
    results = []
    for row, matrix in zip(sample.instance_indices[crops.box_indices], crops.matrices, strict=True):
        transform = AugmentationTransform(matrix)
        keypoints = transform.transform_keypoints(sample.image.keypoints[row, None])
        targets = method.encode_targets(keypoints, shape, None, target_config)
        result = decode_targets(method, targets, shape, np.array(shape, np.float32))
        results.append(jax.device_get(result))
    return crops.to_poses(results)


def _get_image_shape(sample: EvalSample) -> Shape:
    return sample.image.shape or read_image_shape(sample.image.file)
