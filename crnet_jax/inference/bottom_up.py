"""Inference on whole images, which are letterboxed, and tiled if they are longer than 2:1."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from crnet_jax import geometry
from crnet_jax.config import BottomUpConfig
from crnet_jax.errors import check_input
from crnet_jax.inference.batching import InferenceRequest, NetworkInput
from crnet_jax.inference.crop_transform import CropTransform
from crnet_jax.inference.letterbox import UNTILED_RATIOS, compute_letterbox
from crnet_jax.inference.limits import limit_poses
from crnet_jax.inference.pipeline import InferencePipeline, predict_batch
from crnet_jax.inference.tiles import compute_tiling
from crnet_jax.io.images import warp_image
from crnet_jax.models.interface import PoseArrays, Variables
from crnet_jax.structures.boxes import enclose_keypoints
from crnet_jax.structures.poses import Poses

_IMAGES_PER_ACCELERATOR = 8  # at scale 1; batching is no faster on a CPU


def compute_keypoint_boxes(poses: Poses, min_score: float) -> np.ndarray:
    """Return the boxes (N, 4) around the keypoints with a score above `min_score`.

    In a pose that has no such keypoint, those with at least half of its highest score count.
    """
    scores = poses.keypoint_scores
    highest = scores.max(axis=1, keepdims=True)
    is_included = np.where(highest > min_score, scores > min_score, scores >= highest / 2)
    return enclose_keypoints(poses.keypoints, is_included)


class BottomUpPipeline(InferencePipeline[BottomUpConfig]):
    """The pipeline of the methods that require no boxes."""

    def get_device_batch_size(self, has_accelerator: bool, streaming: bool) -> int:
        if not (has_accelerator and streaming):
            return 1
        return max(int(_IMAGES_PER_ACCELERATOR / self.method.config.decoder.max_scale**2), 1)

    def prepare_boxes(self, has_boxes: bool) -> None:
        check_input(not has_boxes, "a bottom-up model detects instances itself, and takes no boxes")

    def create_request(
        self, image: np.ndarray, boxes: np.ndarray | None
    ) -> InferenceRequest[Poses]:
        config = self.method.config
        tiling = compute_tiling((image.shape[0], image.shape[1]))
        tiles = tiling.split_image(image)
        letterbox = compute_letterbox((tiles[0].shape[0], tiles[0].shape[1]), config)

        def to_poses(results: list[PoseArrays]) -> Poses:
            tile_poses = [limit_poses(letterbox.to_poses(result), config) for result in results]
            poses = tiling.merge_poses(tile_poses, config)
            return replace(poses, boxes=compute_keypoint_boxes(poses, config.min_keypoint_score))

        matrix, content_size = letterbox.matrix, letterbox.content_size
        inputs = [
            NetworkInput(warp_image(tile, matrix, letterbox.shape), content_size) for tile in tiles
        ]
        return InferenceRequest(inputs, to_poses)

    def apply(self, variables: Variables, image: jax.Array, boxes: jax.Array | None) -> PoseArrays:
        self.prepare_boxes(has_boxes=boxes is not None)
        shape = image.shape[0], image.shape[1]
        letterbox = compute_letterbox(shape, self.method.config, UNTILED_RATIOS)
        center = jnp.array(geometry.get_center(shape))
        transform = CropTransform(center, letterbox.scale, letterbox.shape)
        pixels = image if shape == letterbox.shape else transform.crop_and_resize(image)

        batch = NetworkInput(pixels[None], jnp.array([letterbox.content_size]))
        results = predict_batch(self.network, variables, batch)
        keypoints, keypoint_scores, scores = (array[0] for array in results)
        is_filled = scores[:, None] > 0
        keypoints = jnp.where(is_filled[..., None], transform.to_image(keypoints, shape), 0)
        return PoseArrays(keypoints, jnp.where(is_filled, keypoint_scores, 0), scores)
