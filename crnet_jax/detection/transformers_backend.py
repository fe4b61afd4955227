"""Runs any object detector of transformers in PyTorch, which the `detector` extra installs."""

import threading
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from PIL import Image

from crnet_jax.detection.backend import Detections
from crnet_jax.errors import InputError, check_input
from crnet_jax.inference.batching import InferenceRequest

_MAX_CAUSE_LENGTH = 400


class TransformersBackend:
    """A `DetectorBackend` without batching: `create_request` runs the model on its image.

    Args:
        name: a Hugging Face model name or directory.

    Raises:
        ImportError: if PyTorch or transformers is not installed.
        InputError: if the model cannot be loaded from safetensors and without remote code.
    """

    def __init__(self, name: str) -> None:
        self._processor, self._model = _load_pretrained_detector(name)
        self._lock = threading.Lock()
        self.class_names: dict[int, str] = self._model.config.id2label

    def create_request(self, image: np.ndarray) -> InferenceRequest[Detections]:
        import torch

        inputs = self._processor(images=Image.fromarray(image), return_tensors="pt")
        with self._lock, torch.inference_mode():  # one PyTorch call already uses all cores
            outputs = self._model(**inputs.to(self._model.device))
        (tensors,) = self._processor.post_process_object_detection(
            outputs, threshold=0, target_sizes=[image.shape[:2]]
        )
        detections = Detections(
            *(tensors[key].cpu().numpy() for key in ("boxes", "scores", "labels"))
        )
        return InferenceRequest([], lambda _results: detections)

    def run_requests[Result](
        self, requests: Iterable[tuple[int, InferenceRequest[Result]]], max_batch_size: int
    ) -> Iterator[tuple[int, Result]]:
        return ((index, request.postprocess([])) for index, request in requests)


def _load_pretrained_detector(name: str) -> tuple[Any, Any]:
    """Return the image processor and the model, which is on the GPU if PyTorch has one."""
    import torch
    import transformers

    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # Its load report is checked below instead.
    try:
        # These options prevent the execution of repository code and of pickles.
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        model, loading_info = transformers.AutoModelForObjectDetection.from_pretrained(
            name, trust_remote_code=False, use_safetensors=True, output_loading_info=True
        )
    except Exception as error:  # The errors of huggingface_hub and transformers share no base.
        cause = " ".join(str(error).split())[:_MAX_CAUSE_LENGTH]
        raise InputError(f"{name}: cannot be loaded as a detector: {cause}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)
    missing_keys = sorted(loading_info["missing_keys"])  # transformers initializes them randomly.
    check_input(
        not missing_keys,
        f"{name}: the checkpoint is missing {len(missing_keys)} weights, including "
        f"{', '.join(missing_keys[:3])}",
    )
    return processor, model.to("cuda" if torch.cuda.is_available() else "cpu")
