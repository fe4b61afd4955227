"""Finds a detector's files, and selects the implementation that runs it."""

from pathlib import Path

from jax.typing import DTypeLike

from crnet_jax.detection.backend import DetectorBackend
from crnet_jax.detection.detr import DetrBackend
from crnet_jax.detection.detr_config import UnsupportedCheckpointError, parse_detr_config
from crnet_jax.detection.detr_preprocessing import parse_detr_preprocessing
from crnet_jax.detection.transformers_backend import TransformersBackend
from crnet_jax.errors import InputError
from crnet_jax.io.model_io import CONFIG_FILE, WEIGHTS_FILE
from crnet_jax.weights.hub import download_files, is_hub_name, read_hub_json

DEFAULT_DETECTOR = "facebook/detr-resnet-50"

_REVISIONS = {DEFAULT_DETECTOR: "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b"}
_PROCESSOR_FILE = "preprocessor_config.json"


def load_backend(name: str, dtype: DTypeLike) -> DetectorBackend:
    """Load a detector in JAX if that can run it exactly, and otherwise in transformers.

    Args:
        name: a Hugging Face model name or directory.
        dtype: the dtype that JAX computes in.

    Raises:
        InputError: if its files cannot be downloaded or are invalid, or if it needs the `detector`
            extra and that is not installed.
    """
    try:
        config = parse_detr_config(read_hub_json(_get_file(name, CONFIG_FILE)))
        preprocessing = parse_detr_preprocessing(read_hub_json(_get_file(name, _PROCESSOR_FILE)))
        return DetrBackend(config, preprocessing, _get_file(name, WEIGHTS_FILE), dtype)
    except UnsupportedCheckpointError as error:
        reason = str(error)
    try:
        return TransformersBackend(name)
    except ImportError as error:
        raise InputError(
            f"{name}: cannot be loaded as a detector in JAX, because {reason}. To load it with "
            f'transformers, run `pip install ".[detector]"` in your clone ({error})'
        ) from error


def _get_file(name: str, file_name: str) -> Path:
    """Return the local path of a file of the checkpoint `name`, after any download.

    Raises:
        InputError: if the download fails.
        UnsupportedCheckpointError: if the checkpoint has no such file. transformers also reads
            other layouts, such as sharded weights.
    """
    from huggingface_hub.errors import RemoteEntryNotFoundError

    if not is_hub_name(name):
        path = Path(name) / file_name
        if not path.is_file():
            raise UnsupportedCheckpointError(f"{path} does not exist")
        return path
    try:
        return download_files(name, [file_name], _REVISIONS.get(name)) / file_name
    except InputError as error:
        # A pinned revision has every file, so there the mirror or the network is at fault.
        if name in _REVISIONS or not isinstance(error.__cause__, RemoteEntryNotFoundError):
            raise
        raise UnsupportedCheckpointError(f"it has no {file_name}") from error
