"""Loads a model from the value of MODEL or of `--init`."""

from crnet_jax.config import ModelConfig
from crnet_jax.errors import check_input
from crnet_jax.io.files import AnyPath, open_local_copy, parse_path
from crnet_jax.io.model_io import WEIGHTS_FILE, Model, list_saved_models, read_config, read_model
from crnet_jax.methods.base import create_method
from crnet_jax.weights import vitpose
from crnet_jax.weights.convert import convert_checkpoint, get_canonical_tensors, infer_channel_order
from crnet_jax.weights.download import find_pretrained_model, locate_model
from crnet_jax.weights.hub_checkpoint import HubCheckpoint, find_hub_checkpoint
from crnet_jax.weights.torch_checkpoint import TorchCheckpoint, read_torch_checkpoint


def load_model(model: AnyPath) -> tuple[Model, AnyPath | None]:
    """Return a pose model, and its model directory unless it is a ViTPose checkpoint.

    Args:
        model: a model directory, a workdir, a name in `MODEL_NAMES`, or the Hugging Face name or
            local copy of a ViTPose checkpoint.

    Raises:
        InputError: if there is no such model, or it cannot be downloaded or read.
    """
    if hub_checkpoint := find_hub_checkpoint(model):
        return vitpose.load_vitpose(hub_checkpoint), None
    directory = locate_model(model)
    return read_model(directory), directory


def load_source_model(source: str, target: ModelConfig) -> Model:
    """Return the model that a warm start reads.

    Args:
        source: a model as for `load_model`, its weights file, a PyTorch checkpoint, or any Hugging
            Face repository's name or local copy.
        target: the model to initialize. A PyTorch checkpoint has no config, so its architecture
            is inferred from this one and from its tensors.

    Raises:
        InputError: if `source` cannot be read, or is a checkpoint of another architecture.
    """
    path = _resolve_source(source)
    if path.is_file():
        with open_local_copy(path) as local_path:
            return _convert_for_target(read_torch_checkpoint(local_path), target)
    hub_checkpoint = find_hub_checkpoint(path)
    if hub_checkpoint is None:
        return read_model(locate_model(path))
    if _is_vitpose(hub_checkpoint):
        return vitpose.load_vitpose(hub_checkpoint)
    hub_config = hub_checkpoint.read_optional_config()
    for key, expected in target.backbone.get_transformers_settings().items():
        check_input(
            hub_config.get(key, expected) == expected,
            f"{source} has {key}={hub_config.get(key)}, and the recipe's backbone has {expected}",
        )
    return _convert_for_target(hub_checkpoint.read_weights(), target)


def read_source_config(source: str) -> ModelConfig | None:
    """Return the config of a pose model, or None for any other `source` of `load_source_model`."""
    path = _resolve_source(source)
    if pretrained := find_pretrained_model(path):
        return pretrained.config
    if hub_checkpoint := find_hub_checkpoint(path):
        return vitpose.read_vitpose_config(hub_checkpoint) if _is_vitpose(hub_checkpoint) else None
    directories = list_saved_models(path)
    return read_config(directories[0]) if directories else None


def _resolve_source(source: str) -> AnyPath:
    """Return `source` as a path. A model.safetensors stands for its directory."""
    path = parse_path(source)
    return path.parent if path.name == WEIGHTS_FILE and path.is_file() else path


def _is_vitpose(checkpoint: HubCheckpoint) -> bool:
    if checkpoint.expert is not None:  # loading it as ViTPose reports any other type
        return True
    return checkpoint.read_optional_config().get("model_type") == vitpose.MODEL_TYPE


def _convert_for_target(checkpoint: TorchCheckpoint, target: ModelConfig) -> Model:
    config = create_method(target).infer_checkpoint_config(get_canonical_tensors(checkpoint))
    return convert_checkpoint(checkpoint, infer_channel_order(checkpoint, config))
