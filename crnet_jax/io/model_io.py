"""Reads and writes a model directory, which has `config.json` and `model.safetensors`."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import numpy as np
import safetensors
import safetensors.numpy

from crnet_jax.config import ModelConfig
from crnet_jax.errors import InputError, check_input
from crnet_jax.io.config_json import decode_config, encode_config
from crnet_jax.io.files import (
    AnyPath,
    open_local_copy,
    read_versioned_json,
    write_atomically,
    write_json,
)
from crnet_jax.models.interface import Variables
from crnet_jax.models.network import build_network
from crnet_jax.models.variables import (
    check_shapes,
    flatten_variables,
    get_variable_shapes,
    unflatten_variables,
)

FORMAT_VERSION = 2
CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"

# The model directories inside a training workdir.
BEST_DIRECTORY = "best"
LAST_DIRECTORY = "last"

_MAX_HEADER_BYTES = 10**8  # the limit of the safetensors format


class Model(NamedTuple):
    """A network's config and its weights."""

    config: ModelConfig
    variables: Variables


@dataclass(frozen=True)
class Provenance:
    """A saved model's training step and validation score.

    It is stored in the header of the weights file, so that both are replaced atomically.
    """

    step: int | None = None
    validation_ap: float | None = None
    validation_pixel_error: float | None = None
    """The penalized error, if that ranks the run's models instead of `validation_ap`."""

    @property
    def rank(self) -> float:
        """A score that is higher for a better model of the same run; -inf without validation."""
        if self.validation_pixel_error is not None:
            return -self.validation_pixel_error
        return -math.inf if self.validation_ap is None else self.validation_ap


def save_model(
    directory: AnyPath,
    config: ModelConfig,
    variables: Variables,
    provenance: Provenance | None = None,
) -> None:
    """Write `config`, then `variables` with their `provenance`, replacing each file atomically."""
    content = {"format_version": FORMAT_VERSION, **encode_config(config)}
    write_json(directory / CONFIG_FILE, content, indent=2)
    tensors = {
        path: np.asarray(value, order="C") for path, value in flatten_variables(variables).items()
    }
    if provenance is None:
        provenance = Provenance()
    metadata = {"provenance": msgspec.json.encode(provenance).decode()}
    write_atomically(directory / WEIGHTS_FILE, safetensors.numpy.save(tensors, metadata))


def has_model(directory: AnyPath) -> bool:
    """Return whether `directory` has a weights file."""
    return (directory / WEIGHTS_FILE).is_file()


def has_flax_weights(directory: AnyPath) -> bool:
    """Return whether the weights file in `directory` has Flax paths rather than PyTorch keys."""
    return any(name.startswith("params/") for name in _read_header(directory / WEIGHTS_FILE))


def can_save_model(path: AnyPath) -> bool:
    """Return whether `path` is a directory in which a model would not replace or hide another."""
    reserved_names = CONFIG_FILE, WEIGHTS_FILE, BEST_DIRECTORY, LAST_DIRECTORY, "run.json"
    return path.is_dir() and not any((path / name).exists() for name in reserved_names)


def list_saved_models(path: AnyPath) -> list[AnyPath]:
    """Return those of `path`, `path/best` and `path/last` that have a model, in that order."""
    candidates = path, path / BEST_DIRECTORY, path / LAST_DIRECTORY
    return [directory for directory in candidates if has_model(directory)]


def find_model(path: AnyPath) -> AnyPath:
    """Return `path` if it is a model directory, or else that workdir's best or last model.

    Raises:
        InputError: if `path` is a file, does not exist or has no model.
    """
    check_input(
        not path.is_file(),
        f"{path}: expected a model directory, got a file; convert a PyTorch checkpoint with "
        "`crnet import`",
    )
    check_input(path.is_dir(), f"{path}: no such model directory or training workdir")
    directories = list_saved_models(path)
    check_input(
        directories,
        f"{path}: has no {WEIGHTS_FILE}, either directly or in {BEST_DIRECTORY}/ or "
        f"{LAST_DIRECTORY}/",
    )
    return directories[0]


def read_config(directory: AnyPath) -> ModelConfig:
    """Return the config of the model in `directory`.

    Raises:
        InputError: if config.json is invalid, or has a newer format version.
    """
    path = directory / CONFIG_FILE
    return decode_config(read_versioned_json(path, dict, FORMAT_VERSION), path)


def read_provenance(directory: AnyPath) -> Provenance:
    """Return the provenance of the model in `directory`, which is empty if there is no model."""
    if not has_model(directory):
        return Provenance()
    metadata = _read_header(directory / WEIGHTS_FILE).get("__metadata__")
    if not metadata:
        return Provenance()
    try:
        return msgspec.json.decode(metadata.get("provenance", "{}"), type=Provenance)
    except msgspec.DecodeError as error:
        raise InputError(f"{directory / WEIGHTS_FILE}: invalid provenance: {error}") from error


def read_model(directory: AnyPath) -> Model:
    """Return the model in `directory`, with NumPy arrays as its variables.

    Raises:
        InputError: if a file is invalid, or a tensor is missing, unexpected or of the wrong shape.
    """
    config = read_config(directory)
    weights_path = directory / WEIGHTS_FILE
    tensors = read_safetensors(weights_path)
    expected_shapes = get_variable_shapes(build_network(config), config.preprocessing.input_shape)
    check_shapes(tensors, expected_shapes, f"{weights_path} does not fit {CONFIG_FILE}")
    return Model(config, unflatten_variables(tensors))


def read_safetensors(path: AnyPath) -> dict[str, np.ndarray]:
    """Return the tensors of a local or remote .safetensors file, by key.

    Raises:
        InputError: if the file is damaged.
    """
    try:
        with (
            open_local_copy(path) as local_path,
            safetensors.safe_open(local_path, "numpy") as file,
        ):
            return {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise InputError(f"{path}: damaged: {error}") from error


def _read_header(path: AnyPath) -> dict[str, Any]:
    """Return the length-prefixed JSON header. `safe_open` would need a copy of a remote file."""
    with path.open("rb") as file:
        header_size = min(int.from_bytes(file.read(8), "little"), _MAX_HEADER_BYTES)
        try:
            return msgspec.json.decode(file.read(header_size), type=dict)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise InputError(f"{path}: damaged: {error}") from error
