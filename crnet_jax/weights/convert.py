"""Converts a PyTorch checkpoint to a model."""

import re
from dataclasses import replace

import numpy as np

from crnet_jax.config import ModelConfig
from crnet_jax.errors import check_input
from crnet_jax.io.model_io import Model
from crnet_jax.models.interface import split_variable_path
from crnet_jax.models.network import build_network
from crnet_jax.models.variables import (
    check_shapes,
    flatten_variables,
    get_variable_shapes,
    initialize_variables,
    unflatten_variables,
)
from crnet_jax.weights.key_mapping import (
    CLASSIFIER_PATTERN,
    IGNORED_KEY_PATTERN,
    MMPOSE_PATTERN,
    POSE_HEAD_PATTERN,
    get_torch_axes,
    normalize_torch_key,
    to_torch_key,
)
from crnet_jax.weights.torch_checkpoint import TorchCheckpoint

# MMPose states a crop as its width and then its height.
_INPUT_SIZE_PATTERN = re.compile(r"\b(?:image|input)_size\s*=[\s(\[]*(\d+)(?:\s*,\s*(\d+))?")


def convert_checkpoint(checkpoint: TorchCheckpoint, config: ModelConfig) -> Model:
    """Return the model of `config` with the weights of `checkpoint`.

    With `config.trunk_only`, the checkpoint's heads are ignored and the model's head is random.

    Raises:
        InputError: naming the tensors that are missing, unexpected, of the wrong shape or not
            finite.
    """
    network, input_shape = build_network(config), config.preprocessing.input_shape
    shapes = get_variable_shapes(network, input_shape)
    paths_by_key = {
        to_torch_key(config, path): path
        for path in shapes
        if split_variable_path(path)[0] or not config.trunk_only
    }
    original_keys = get_original_keys(checkpoint)
    tensors = config.backbone.adapt_torch_tensors(get_canonical_tensors(checkpoint))
    if config.trunk_only:
        tensors = {
            key: tensor
            for key, tensor in tensors.items()
            if key in paths_by_key
            or not (CLASSIFIER_PATTERN.match(key) or POSE_HEAD_PATTERN.match(key))
        }
    axes = {path: get_torch_axes(config, path, len(shape)) for path, shape in shapes.items()}
    check_shapes(
        {original_keys.get(key, key): tensor for key, tensor in tensors.items()},
        {
            original_keys.get(key, key): tuple(shapes[path][axis] for axis in axes[path])
            for key, path in paths_by_key.items()
        },
        f"{checkpoint.path} does not fit the recipe's network",
    )

    variables = {}
    if config.trunk_only:
        variables = flatten_variables(initialize_variables(network, 0, input_shape))
    for key, path in paths_by_key.items():
        original = original_keys.get(key, key)
        tensor = tensors[key].astype(np.float32, copy=False)
        check_input(np.isfinite(tensor).all(), f"{checkpoint.path}: {original} is not finite")
        variables[path] = tensor.transpose(np.argsort(axes[path]).tolist())
    return Model(config, unflatten_variables(variables))


def get_original_keys(checkpoint: TorchCheckpoint) -> dict[str, str]:
    """Return the key of each weight in `checkpoint`, by its canonical key."""
    original_keys: dict[str, str] = {}
    for original in checkpoint.tensors:
        key = normalize_torch_key(original)
        if not IGNORED_KEY_PATTERN.match(key):
            first = original_keys.setdefault(key, original)
            check_input(first == original, f"{checkpoint.path} has both {first} and {original}")
    return original_keys


def get_canonical_tensors(checkpoint: TorchCheckpoint) -> dict[str, np.ndarray]:
    """Return the weights in `checkpoint`, by canonical key."""
    original_keys = get_original_keys(checkpoint)
    return {key: checkpoint.tensors[original] for key, original in original_keys.items()}


def infer_import_config(checkpoint: TorchCheckpoint, config: ModelConfig) -> ModelConfig:
    """Return `config` with the input size and channel order that `checkpoint` was trained with.

    An image classifier's checkpoint sets `trunk_only` instead.

    Raises:
        InputError: if the checkpoint was trained with UDP, and `config` does not use it.
    """
    keys = get_original_keys(checkpoint)
    # HRNet's extra fusion layers match the pattern, but do not show that there is a classifier.
    has_classifier = any(CLASSIFIER_PATTERN.match(key) for key in keys if "fuse" not in key)
    if has_classifier and not any(map(POSE_HEAD_PATTERN.match, keys)):
        return replace(config, trunk_only=True)
    if re.search(r"use_udp\s*=\s*True|UDPHeatmap", checkpoint.training_config):
        check_input(
            config.uses_udp,
            f"{checkpoint.path} was trained with UDP, and this recipe's decoder would misread its "
            "coordinates. Use a top-down recipe with --udp, or pass it to `crnet train --init`",
        )
    if size := _INPUT_SIZE_PATTERN.search(checkpoint.training_config):
        if size[2] and config.requires_boxes:
            config = config.with_input_size(int(size[2]), width=int(size[1]))
        else:
            config = config.with_input_size(int(size[1]))
    return infer_channel_order(checkpoint, config)


def infer_channel_order(checkpoint: TorchCheckpoint, config: ModelConfig) -> ModelConfig:
    """Return `config` with the channel order of `checkpoint`. MMPose and classifiers use RGB.

    A pose checkpoint's backbone has that order even if `config.trunk_only` discards its head.
    """
    has_pose_head = any(map(POSE_HEAD_PATTERN.match, get_original_keys(checkpoint)))
    if not has_pose_head or any(map(MMPOSE_PATTERN.match, checkpoint.tensors)):
        return config
    order = config.backbone.reference_channel_order
    return replace(config, preprocessing=replace(config.preprocessing, channel_order=order))
