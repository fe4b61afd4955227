"""Detects the boxes of one object class, for a top-down model."""

import math
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from crnet_jax.detection.backend import DetectorBackend
from crnet_jax.detection.loading import DEFAULT_DETECTOR, load_backend
from crnet_jax.errors import InputError, check_input
from crnet_jax.inference.batching import InferenceRequest
from crnet_jax.structures.known_skeletons import is_human
from crnet_jax.structures.skeleton import Skeleton

_MAX_ASPECT_RATIO = 8
_BOXES_HINT = "Alternatively, pass boxes: --boxes on the command line, or boxes= in Python"


class Detector:
    """A thread-safe detector of one object class.

    The model loads on first use, so a caller that passes boxes does not download it.

    Args:
        name: A Hugging Face model name or directory. The default is `DEFAULT_DETECTOR`.
        label: The class to detect, case-insensitive. The default is "person" if `skeleton` is a
            known human skeleton. Other skeletons have no default.
        skeleton: The skeleton of the pose model.
        dtype: The dtype to compute in, for a model that runs in JAX.
    """

    def __init__(
        self,
        name: str | None,
        label: str | None,
        skeleton: Skeleton,
        dtype: DTypeLike = jnp.float32,
    ) -> None:
        if not label and is_human(skeleton):
            label = "person"
        self.name = name or DEFAULT_DETECTOR
        self.label = label
        self._dtype = dtype
        self._lock = threading.Lock()
        self._backend: DetectorBackend | None = None
        self._class_indices: list[int] = []

    def __str__(self) -> str:
        return f"the detector {self.name} ({self.label})"

    def load(self) -> DetectorBackend:
        """Load the model, unless it is already loaded, and return it.

        Raises:
            InputError: If there is no label, the model cannot be downloaded or loaded, it needs the
                `detector` extra and that is not installed, or it has no class named `label`.
        """
        with self._lock:
            if self._backend is not None:
                return self._backend
            if not self.label:
                raise InputError(
                    "the model's keypoints are not a known human skeleton, so the class to detect "
                    f"must be set, as in --detector-label dog or detector_label='person'. "
                    f"{_BOXES_HINT}"
                )
            try:
                backend = load_backend(self.name, self._dtype)
            except InputError as error:
                raise InputError(f"{error}\n{_BOXES_HINT}") from error
            self._class_indices = _find_class_indices(self.name, backend.class_names, self.label)
            self._backend = backend
            return backend

    def __call__(self, image: np.ndarray) -> np.ndarray:
        """Detect the objects of class `label`, without a score threshold.

        Args:
            image: RGB uint8 of shape (H, W, 3).

        Returns:
            Boxes of shape (N, 5), clipped to the image: left, top, right, bottom and score.

        Raises:
            InputError: If `load` fails.
        """
        [(_, boxes)] = self.run_requests([(0, self.create_request(image))], max_batch_size=1)
        return boxes

    def create_request(self, image: np.ndarray) -> InferenceRequest[np.ndarray]:
        """Preprocess `image` for `run_requests`. Its result and errors are those of `__call__`."""
        height, width, _ = image.shape
        # The short side of a very elongated image would be resized to 0 pixels.
        min_side = math.ceil(max(height, width) / _MAX_ASPECT_RATIO)
        if min(height, width) < min_side:
            padding = (0, max(min_side - height, 0)), (0, max(min_side - width, 0)), (0, 0)
            image = np.pad(image, padding)
        inputs, to_detections = self.load().create_request(image)

        def select_boxes(results: list[Any]) -> np.ndarray:
            boxes, scores, class_indices = to_detections(results)
            boxes = boxes.clip(0, [width, height, width, height])
            return np.column_stack([boxes, scores])[np.isin(class_indices, self._class_indices)]

        return InferenceRequest(inputs, select_boxes)

    def run_requests[Result](
        self, requests: Iterable[tuple[int, InferenceRequest[Result]]], max_batch_size: int
    ) -> Iterator[tuple[int, Result]]:
        """Run the detector on any number of images, in batches and in bounded memory.

        Args:
            requests: Each image's index, and the inputs that `create_request` returned for it.
                They are consumed lazily.
            max_batch_size: Limits the default number of images in a batch. It is rounded up to a
                multiple of the device count.

        Yields:
            Each request's index with its result, in order.

        Raises:
            InputError: If `load` fails, or a device runs out of memory.
        """
        return self.load().run_requests(requests, max_batch_size)


def _find_class_indices(
    detector_name: str, class_names: Mapping[int, str], label: str
) -> list[int]:
    indices = [index for index, name in class_names.items() if name.lower() == label.lower()]
    check_input(
        indices,
        f"detector_label must be a class of {detector_name}, got {label!r}. Its classes are "
        f"{', '.join(sorted(set(class_names.values())))}",
    )
    return indices
