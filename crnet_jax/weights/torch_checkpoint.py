"""Reads the tensors of a PyTorch checkpoint without executing code from the file."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from crnet_jax.errors import InputError, check_input
from crnet_jax.io.model_io import read_safetensors
from crnet_jax.weights.pth import MAX_CHECKPOINT_BYTES, ForbiddenGlobalError, Tensor, load_pth


@dataclass(frozen=True)
class TorchCheckpoint:
    """The weights and the training config in a PyTorch checkpoint file."""

    path: Path
    tensors: dict[str, np.ndarray]
    """The `state_dict`, with the file's keys and PyTorch's axis order."""
    training_config: str = ""
    """The text of the config that MMPose saves with its weights."""


def read_torch_checkpoint(path: Path) -> TorchCheckpoint:
    """Read a .safetensors file, or a file from `torch.save` in the zip or the legacy format.

    Raises:
        InputError: if the file is missing, too large or damaged, has no tensors, or references a
            global that is not allowlisted.
    """
    check_input(path.is_file(), f"{path}: no such checkpoint file")
    byte_count = path.stat().st_size
    check_input(
        byte_count <= MAX_CHECKPOINT_BYTES,
        f"{path}: a checkpoint must be at most {MAX_CHECKPOINT_BYTES // 2**30} GiB, "
        f"got {byte_count / 2**30:.2f} GiB",
    )
    if path.suffix.lower() == ".safetensors":
        return TorchCheckpoint(path, read_safetensors(path))

    with _translate_load_errors(path):
        checkpoint = _extract_checkpoint(path, load_pth(path))
    check_input(
        checkpoint.tensors, f"{path}: has no tensors, either at its top level or under state_dict"
    )
    return checkpoint


def _extract_checkpoint(path: Path, content: object) -> TorchCheckpoint:
    root = _to_mapping(content)
    state_dict = _to_mapping(root.get("state_dict", root))
    views = {str(key): value for key, value in state_dict.items() if isinstance(value, Tensor)}
    # Tensors may share a storage or repeat its elements, so the file's size does not bound theirs.
    if sum(view.size for view in views.values()) > MAX_CHECKPOINT_BYTES // 2:
        raise ValueError("the tensors have more elements than a checkpoint of 16-bit values can")
    tensors = {key: view.to_numpy() for key, view in views.items()}
    metadata = _to_mapping(root.get("meta"))
    for key in ("config", "cfg"):
        if metadata.get(key):
            return TorchCheckpoint(path, tensors, str(metadata[key]))
    return TorchCheckpoint(path, tensors)


@contextmanager
def _translate_load_errors(path: Path) -> Iterator[None]:
    """Convert any error of unpickling `path` to an `InputError`, except a `PermissionError`."""
    try:
        yield
    except PermissionError:
        raise
    except ForbiddenGlobalError as error:
        raise InputError(
            f"{path}: rejected, because it references the global {error}, which was not run. "
            "Only a state_dict and plain metadata are loaded"
        ) from None
    except Exception as error:  # a corrupt file can raise any exception type
        raise InputError(f"{path}: truncated, damaged, or not a PyTorch checkpoint") from error


def _to_mapping(value: object) -> Mapping[Any, Any]:
    return value if isinstance(value, Mapping) else {}
