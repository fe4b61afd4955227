"""Runs DETR in JAX, in batches on all local devices."""

import functools
from collections.abc import Iterable, Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from crnet_jax import runtime
from crnet_jax.config import Preprocessing
from crnet_jax.detection.backend import Detections
from crnet_jax.detection.detr_config import DetrConfig
from crnet_jax.detection.detr_module import DetrTransformer
from crnet_jax.detection.detr_preprocessing import DetrPreprocessing
from crnet_jax.detection.detr_weights import DetrWeights, read_detr_weights
from crnet_jax.detection.folded_resnet import apply_folded_resnet
from crnet_jax.inference.batching import (
    InferenceRequest,
    NetworkInput,
    compile_batch_function,
    run_requests,
)
from crnet_jax.models.interface import normalize_images

_IMAGES_PER_ACCELERATOR = 8
_IMAGES_PER_CPU = 1  # larger batches are no faster
# How long an image may wait for others of its shape. It stays in memory at full resolution.
_MAX_PENDING_BATCHES = 4
_MAX_PENDING_IMAGES = 128


class DetrBackend:
    """A `DetectorBackend` that compiles one program for each padded shape and batch size.

    Args:
        config: the architecture.
        preprocessing: the settings of the checkpoint's image processor.
        weights_path: the checkpoint's .safetensors file.
        dtype: the dtype to compute in.

    Raises:
        InputError: if the weights are invalid.
    """

    def __init__(
        self,
        config: DetrConfig,
        preprocessing: DetrPreprocessing,
        weights_path: Path,
        dtype: DTypeLike,
    ) -> None:
        self.class_names = dict(enumerate(config.class_names))
        self._preprocessing = preprocessing
        self._mesh = runtime.create_local_mesh()
        weights = read_detr_weights(weights_path, config, dtype)
        self._weights = jax.device_put(weights, runtime.get_replicated_sharding(self._mesh))
        self._detect = _compile_detect_function(
            DetrTransformer(config, dtype), preprocessing.normalization, self._mesh
        )

    def create_request(self, image: np.ndarray) -> InferenceRequest[Detections]:
        height, width, _ = image.shape

        def scale_boxes(results: list[Detections]) -> Detections:
            (detections,) = results
            return detections._replace(boxes=detections.boxes * [width, height, width, height])

        return InferenceRequest([self._preprocessing.create_input(image)], scale_boxes)

    def run_requests[Result](
        self, requests: Iterable[tuple[int, InferenceRequest[Result]]], max_batch_size: int
    ) -> Iterator[tuple[int, Result]]:
        device_count = self._mesh.size
        device_batch_size = (
            _IMAGES_PER_ACCELERATOR if runtime.has_accelerator() else _IMAGES_PER_CPU
        )
        batch_size = min(device_count * device_batch_size, max_batch_size)
        batch_size = runtime.round_up_to_multiple(batch_size, device_count)
        max_pending = min(_MAX_PENDING_BATCHES * batch_size, _MAX_PENDING_IMAGES)
        return run_requests(requests, self._dispatch_batch, batch_size, max_pending)

    def _dispatch_batch(self, batch: NetworkInput) -> Detections:
        sharded_batch = jax.device_put(batch, runtime.get_batch_sharding(self._mesh))
        return self._detect(self._weights, sharded_batch)


def apply_detr(
    transformer: DetrTransformer, weights: DetrWeights, images: jax.Array, content_sizes: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Return the outputs of `DetrTransformer` for the inputs of `apply_folded_resnet`."""
    features, mask = apply_folded_resnet(weights.backbone, images, content_sizes)
    return transformer.apply(weights.transformer, features, mask)  # type: ignore[return-value]


@functools.cache
def _compile_detect_function(
    transformer: DetrTransformer, normalization: Preprocessing, mesh: Mesh
) -> jax.stages.Wrapped:
    def detect_objects(weights: DetrWeights, batch: NetworkInput) -> Detections:
        """Return each query's most probable class, and its box as fractions of the image."""
        images = normalize_images(batch.pixels, normalization)
        content_sizes = batch.content_size.astype(jnp.int32)
        logits, boxes = apply_detr(transformer, weights, images, content_sizes)
        probabilities = jax.nn.softmax(logits)[..., :-1]  # the last class is "no object"
        centers, sizes = jnp.split(boxes, 2, axis=-1)
        corners = jnp.concatenate([centers - sizes / 2, centers + sizes / 2], axis=-1)
        return Detections(corners, probabilities.max(axis=-1), probabilities.argmax(axis=-1))

    return compile_batch_function(detect_objects, mesh)
