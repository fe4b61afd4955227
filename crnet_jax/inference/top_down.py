"""Inference on a crop around each box, followed by rescoring and OKS-NMS."""

from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from crnet_jax import geometry
from crnet_jax.config import TopDownConfig
from crnet_jax.detection.detector import Detector
from crnet_jax.errors import InputError
from crnet_jax.geometry import Shape
from crnet_jax.inference.batching import InferenceRequest, NetworkInput
from crnet_jax.inference.crop_transform import CropTransform
from crnet_jax.inference.limits import limit_poses
from crnet_jax.inference.pipeline import InferencePipeline, predict_batch
from crnet_jax.inference.suppression import apply_oks_nms
from crnet_jax.io.images import warp_region
from crnet_jax.models.interface import PoseArrays, Variables
from crnet_jax.structures.boxes import (
    check_pixel_units,
    compute_crop_center_and_zoom,
    compute_crop_matrix,
    intersects_image,
)
from crnet_jax.structures.poses import Poses

_DEFAULT_DETECTOR_THRESHOLD = 0.5


@dataclass(frozen=True)
class TopDownPipeline(InferencePipeline[TopDownConfig]):
    """The pipeline of the methods that require boxes. `detector` provides any that are missing."""

    detector: Detector

    def get_device_batch_size(self, has_accelerator: bool, streaming: bool) -> int:
        if has_accelerator:
            return 64 if streaming else 8
        return 8 if streaming else 1

    def prepare_boxes(self, has_boxes: bool) -> None:
        if not has_boxes:
            self.detector.load()

    def create_request(
        self, image: np.ndarray, boxes: np.ndarray | None
    ) -> InferenceRequest[Poses]:
        if boxes is None:
            return self.create_request_from_detections(image, self.detector(image))
        check_pixel_units(boxes, (image.shape[0], image.shape[1]))
        return self._create_crop_request(image, boxes, default_threshold=0)

    def create_request_from_detections(
        self, image: np.ndarray, boxes: np.ndarray
    ) -> InferenceRequest[Poses]:
        """As `create_request`, for the `boxes` (N, 5) that `detector` returned for `image`."""
        return self._create_crop_request(image, boxes, _DEFAULT_DETECTOR_THRESHOLD)

    def _create_crop_request(
        self, image: np.ndarray, boxes: np.ndarray, default_threshold: float
    ) -> InferenceRequest[Poses]:
        config = self.method.config
        image_shape = image.shape[0], image.shape[1]
        threshold = config.decoder.box_threshold
        if threshold is None:
            threshold = default_threshold
        crops = Crops.from_boxes(boxes, image_shape, config, threshold)
        crop_shape = config.preprocessing.input_shape
        antialias = not config.uses_udp
        content_size = np.array(crop_shape, np.float32)
        inputs = [
            NetworkInput(warp_region(image, matrix, crop_shape, antialias), content_size)
            for matrix in crops.matrices
        ]
        return InferenceRequest(inputs, crops.to_poses)

    def apply(self, variables: Variables, image: jax.Array, boxes: jax.Array | None) -> PoseArrays:
        if boxes is None or boxes.shape[1:] != (4,) or not len(boxes):
            raise InputError(
                "apply needs boxes of the shape (N, 4) for a top-down model, "
                f"got {None if boxes is None else boxes.shape}"
            )
        preprocessing = self.method.config.preprocessing
        image_shape = image.shape[0], image.shape[1]

        def create_transform(box: jax.Array) -> CropTransform:
            center, zoom = compute_crop_center_and_zoom(box, preprocessing)
            return CropTransform(center, zoom, preprocessing.input_shape, not preprocessing.udp)

        def to_image(box: jax.Array, points: jax.Array) -> jax.Array:
            return create_transform(box).to_image(points, image_shape)

        crops = jax.vmap(lambda box: create_transform(box).crop_and_resize(image))(boxes)
        content_sizes = jnp.broadcast_to(jnp.array(crops.shape[1:3], jnp.float32), (len(boxes), 2))
        results = predict_batch(self.network, variables, NetworkInput(crops, content_sizes))
        keypoints, keypoint_scores, scores = (array[:, 0] for array in results)
        return PoseArrays(jax.vmap(to_image)(boxes, keypoints), keypoint_scores, scores)


@dataclass(frozen=True, eq=False)
class Crops:
    """The crops around N of an image's boxes."""

    boxes: np.ndarray  # (N, 5)
    box_indices: np.ndarray  # (N,): among all of the image's boxes
    matrices: list[np.ndarray]  # each (3, 3), from the image's pixels to the crop's
    image_shape: Shape
    config: TopDownConfig

    @classmethod
    def from_boxes(
        cls, boxes: np.ndarray, image_shape: Shape, config: TopDownConfig, min_score: float = 0
    ) -> Self:
        """Return the crops of the `boxes` (M, 5) that intersect the image and reach `min_score`."""
        indices = np.flatnonzero((boxes[:, 4] >= min_score) & intersects_image(boxes, image_shape))
        matrices = [compute_crop_matrix(box, config.preprocessing) for box in boxes[indices]]
        return cls(boxes[indices], indices, matrices, image_shape, config)

    def to_poses(self, results: list[PoseArrays]) -> Poses:
        """Return the image's poses after NMS, from the one-slot result of each crop."""
        decoder, skeleton = self.config.decoder, self.config.skeleton
        inverses = np.linalg.inv(np.reshape(self.matrices, (-1, 3, 3)))
        points = [
            geometry.transform_points(inverse, np.asarray(result.keypoints))
            for inverse, result in zip(inverses, results, strict=True)
        ]
        keypoints = np.reshape(points, (-1, len(skeleton), 2))
        keypoint_scores = np.reshape(
            [result.keypoint_scores for result in results], (-1, len(skeleton))
        )
        scores = self.boxes[:, 4] * np.ravel([result.scores for result in results])
        areas = np.linalg.det(inverses) * np.prod(self.config.preprocessing.input_shape)
        selected = apply_oks_nms(
            keypoints, scores, areas, skeleton.sigmas, decoder.nms_threshold, decoder.max_people
        )
        poses = Poses(
            geometry.clip_to_image(keypoints, self.image_shape).astype(np.float32),
            keypoint_scores.astype(np.float32),
            scores.astype(np.float32),
            self.boxes[:, :4].astype(np.float32),
            self.box_indices,
        )
        return limit_poses(poses.select(selected), self.config)
