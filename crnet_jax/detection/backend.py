"""The interface that the JAX and the transformers implementations of a detector share."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from crnet_jax.inference.batching import InferenceRequest


class Detections(NamedTuple):
    """The N objects in an image, of all classes. In a batch, each array has a leading axis."""

    boxes: Any  # (N, 4): left, top, right and bottom
    scores: Any  # (N,)
    class_indices: Any  # (N,)


class DetectorBackend(Protocol):
    """A loaded detector. Its methods are thread-safe."""

    @property
    def class_names(self) -> Mapping[int, str]:
        """The name of each class index."""

    def create_request(self, image: np.ndarray) -> InferenceRequest[Detections]:
        """Return the request for the objects in an RGB uint8 `image` (H, W, 3), in its pixels."""

    def run_requests[Result](
        self, requests: Iterable[tuple[int, InferenceRequest[Result]]], max_batch_size: int
    ) -> Iterator[tuple[int, Result]]:
        """Yield each request's index with its result, in order and in bounded memory."""
