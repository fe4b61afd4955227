"""Finds a model directory by path or name. One of MMPose's models is converted on first use."""

import hashlib
import os
import shlex
from pathlib import Path

import filelock

from crnet_jax.errors import InputError, check_input
from crnet_jax.io.files import AnyPath, get_cache_directory
from crnet_jax.io.model_io import find_model, has_model, list_saved_models, save_model
from crnet_jax.log import logger
from crnet_jax.weights.convert import convert_checkpoint
from crnet_jax.weights.model_zoo import (
    DOWNLOAD_URL,
    MODEL_NAMES,
    PRETRAINED_MODELS,
    PretrainedModel,
)
from crnet_jax.weights.torch_checkpoint import read_torch_checkpoint


def find_pretrained_model(model: AnyPath) -> PretrainedModel | None:
    """Return the model zoo's entry named `model`, or None. A saved model at that path hides it."""
    return None if list_saved_models(model) else PRETRAINED_MODELS.get(str(model))


def locate_model(model: AnyPath) -> AnyPath:
    """Return the directory of `model`, downloading a pretrained model if it is not cached.

    Args:
        model: a model directory, a training workdir, or a name in `PRETRAINED_MODELS`.

    Raises:
        InputError: if there is no such model, or if its download or conversion fails.
    """
    pretrained = find_pretrained_model(model)
    if pretrained is None:
        check_input(
            model.exists(),
            f"{model}: no such model directory, workdir or published model "
            f"({', '.join(MODEL_NAMES)})",
        )
        return find_model(model)
    directory = get_cache_directory() / "models" / f"{model}-{pretrained.sha256}"
    if not has_model(directory):
        directory.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(directory.with_suffix(".lock")):
            if not has_model(directory):  # the lock's previous holder may have installed it
                _install_model(pretrained, directory)
    return directory


def _install_model(pretrained: PretrainedModel, directory: Path) -> None:
    """Download and convert the checkpoint of `pretrained`, and save the model in `directory`."""
    base_url = os.environ.get("CRNET_MODELS_URL", DOWNLOAD_URL).rstrip("/")
    file_name = pretrained.file.rpartition("/")[2]
    input_size = pretrained.config.preprocessing.input_size
    flags = "--input-size", str(input_size), "--out", str(directory)
    command = shlex.join(["crnet", "import", pretrained.recipe, file_name, *flags])
    hint = (
        f"\nTo use a mirror of {DOWNLOAD_URL}, set CRNET_MODELS_URL to its URL. To install a local "
        f"copy of the file, run:\n  {command}"
    )
    checkpoint_path = directory.with_suffix(".partial")
    try:
        url = f"{base_url}/{pretrained.file}"
        _download_file(url, checkpoint_path, pretrained.sha256, hint)
        checkpoint = read_torch_checkpoint(checkpoint_path)
        save_model(directory, *convert_checkpoint(checkpoint, pretrained.config))
    finally:
        checkpoint_path.unlink(missing_ok=True)
    logger.info(f"saved the converted model in {directory}")


def _download_file(url: str, path: Path, sha256_prefix: str, hint: str) -> None:
    import pooch

    logger.info(f"downloading {url}")
    try:
        pooch.HTTPDownloader(progressbar=True, chunk_size=2**20)(url, path, None)
    except OSError as error:
        raise InputError(f"{url}: the download failed: {error}{hint}") from error
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    check_input(
        digest.startswith(sha256_prefix),
        f"{url}: its SHA-256 should start with {sha256_prefix}, got {digest}{hint}",
    )
