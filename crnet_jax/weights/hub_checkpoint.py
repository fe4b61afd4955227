"""A checkpoint in a Hugging Face repository, or in a local copy of one."""

import functools
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from crnet_jax.io.files import AnyPath, open_local_copy, parse_path
from crnet_jax.io.model_io import (
    CONFIG_FILE,
    WEIGHTS_FILE,
    has_flax_weights,
    has_model,
    list_saved_models,
)
from crnet_jax.weights.hub import download_files, is_hub_name, read_hub_json
from crnet_jax.weights.model_zoo import VITPOSE_OWNER, VITPOSE_REVISIONS
from crnet_jax.weights.torch_checkpoint import TorchCheckpoint, read_torch_checkpoint


@dataclass(frozen=True)
class HubCheckpoint:
    """A repository's files, each of which is downloaded when it is first read."""

    location: str | AnyPath
    """A repository's name, or the directory of a local copy."""
    revision: str | None = None
    expert: str | None = None
    """The suffix of `MODEL:EXPERT`, which selects one of ViTPose++'s experts."""

    def __str__(self) -> str:
        return str(self.location)

    def get_directory(self, file_name: str, optional_names: Collection[str] = ()) -> AnyPath:
        """Return the directory with `file_name`, and with those `optional_names` that exist."""
        if isinstance(self.location, str):
            return download_files(self.location, [file_name], self.revision, optional_names)
        return self.location

    def read_optional_config(self) -> dict[str, Any]:
        """Return the config.json beside the weights, or an empty dictionary if there is none."""
        path = self._weights_directory / CONFIG_FILE
        return read_hub_json(path) if path.is_file() else {}

    def read_weights(self) -> TorchCheckpoint:
        """Return the tensors of model.safetensors."""
        with open_local_copy(self._weights_directory / WEIGHTS_FILE) as path:
            return read_torch_checkpoint(path)

    @functools.cached_property
    def _weights_directory(self) -> AnyPath:
        return self.get_directory(WEIGHTS_FILE, [CONFIG_FILE])


def find_hub_checkpoint(model: AnyPath) -> HubCheckpoint | None:
    """Return the checkpoint that `model` refers to, or None for any other model. It is offline.

    Args:
        model: a name in `VITPOSE_REVISIONS`, `owner/name` or a directory, with an optional suffix
            `:EXPERT`. A saved model at that path takes precedence over a name.
    """
    expert = None
    if ":" in model.name and not model.exists():
        name, _, expert = str(model).rpartition(":")
        model = parse_path(name)
    if has_model(model) and not has_flax_weights(model):
        return HubCheckpoint(model, expert=expert)
    name = str(model)
    if name in VITPOSE_REVISIONS and not list_saved_models(model):
        name = f"{VITPOSE_OWNER}/{name}"
        if has_model(local_copy := parse_path(name)):
            return HubCheckpoint(local_copy, expert=expert)
    elif not is_hub_name(name):
        return None
    revision = VITPOSE_REVISIONS.get(name.removeprefix(f"{VITPOSE_OWNER}/"))
    return HubCheckpoint(name, revision, expert)
