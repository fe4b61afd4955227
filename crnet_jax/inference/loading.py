"""Creates an `Estimator` from a stored or pretrained model."""

import os
from typing import Any

from crnet_jax import runtime
from crnet_jax.config import Precision
from crnet_jax.inference.estimator import Estimator, check_runtime_options
from crnet_jax.io.files import parse_path
from crnet_jax.log import logger
from crnet_jax.weights.sources import load_model


def load(
    model: str | os.PathLike[str],
    *,
    batch_size: int | None = None,
    precision: Precision = "auto",
    input_size: int | None = None,
    detector: str | None = None,
    detector_label: str | None = None,
    **decoder_settings: Any,
) -> Estimator:
    """Load a trained model for inference.

    Args:
        model: a model directory, a training workdir (for its best model), the name of a pretrained
            model, or the Hugging Face name or directory of a ViTPose checkpoint. A directory may be
            on gs://.
        batch_size: the number of images, tiles or crops per batch. It is rounded up to a multiple
            of the device count. The default depends on the model and the device.
        precision: "float32", "bfloat16", or "auto" for bfloat16 on an accelerator, else float32.
        input_size: replaces the model's input size: the short side of an image, or a crop's height.
        detector: the Hugging Face name or directory of the detector that a top-down model runs if
            it gets no boxes.
        detector_label: the class for `detector` to detect.
        **decoder_settings: replace fields of `config.decoder`, as in `flip=False` or
            `scales=(0.5, 1, 2)`.

    Returns:
        The estimator.

    Raises:
        InputError: if the model is missing or corrupt, or an argument is invalid.
    """
    check_runtime_options(batch_size, precision)  # before a pretrained model is downloaded
    runtime.enable_compilation_cache()
    (config, variables), model_directory = load_model(parse_path(model))
    config = config.with_decoder(**decoder_settings)
    if decoder_settings.get("flip") and config.skeleton.mirror is None:
        logger.warning("flip has no effect, because the model's keypoints have no left-right pairs")
    if input_size is not None:
        config = config.with_input_size(input_size)
    estimator = Estimator(config, variables, batch_size, precision, detector, detector_label)
    estimator.model_directory = model_directory
    return estimator
