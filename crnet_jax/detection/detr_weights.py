"""Converts the tensors of a DETR checkpoint from transformers."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from crnet_jax.backbones.torch_keys import RewriteRules, apply_rules
from crnet_jax.detection.detr_config import DetrConfig
from crnet_jax.detection.detr_module import DetrTransformer
from crnet_jax.detection.folded_resnet import OUTPUT_STRIDE, FoldedResNet, fold_resnet
from crnet_jax.errors import check_input
from crnet_jax.io.model_io import read_safetensors
from crnet_jax.models.interface import Variables
from crnet_jax.models.variables import check_shapes, flatten_variables, unflatten_variables

_BACKBONE_PREFIX = "model.backbone.model."
_PROJECTION_KEY = "model.input_projection.weight"

# The canonical keys are those of transformers 5, with timm's names in the backbone.
_NORMALIZATION_RULES: RewriteRules = {
    # transformers 4, whose keys later versions also write by default.
    r"\.conv_encoder\.": ".",
    r"\.out_proj\.": ".o_proj.",
    r"(\.layers\.\d+)\.fc": r"\1.mlp.fc",
    # transformers' own ResNet.
    r"embedder\.embedder\.convolution": "conv1",
    r"embedder\.embedder\.normalization": "bn1",
    r"encoder\.stages\.(\d)\.layers": lambda match: f"layer{int(match[1]) + 1}",
    r"layer\.(\d)\.convolution": lambda match: f"conv{int(match[1]) + 1}",
    r"layer\.(\d)\.normalization": lambda match: f"bn{int(match[1]) + 1}",
    r"shortcut\.convolution": "downsample.0",
    r"shortcut\.normalization": "downsample.1",
}
_TRANSFORMER_KEY_RULES: RewriteRules = {
    r"^(encoder|decoder)_layer": r"model.\1.layers.",
    r"^input_projection": "model.input_projection",
    r"^query_positions": "model.query_position_embeddings.weight",
    r"^decoder_norm": "model.decoder.layernorm",
    r"^classifier": "class_labels_classifier",
    r"^box_layer": "bbox_predictor.layers.",
    r"/fc": ".mlp.fc",
    r"(kernel|scale)$": "weight",
    r"/": ".",
}


class DetrWeights(NamedTuple):
    """The weights of DETR, for inference."""

    backbone: FoldedResNet
    transformer: Variables


def read_detr_weights(path: Path, config: DetrConfig, dtype: DTypeLike) -> DetrWeights:
    """Read the .safetensors file at `path`. As in transformers, unused tensors are ignored.

    Args:
        path: a checkpoint of `DetrForObjectDetection`.
        config: its architecture.
        dtype: the dtype that the backbone will compute in.

    Raises:
        InputError: if the file is damaged, or a tensor is missing, of a wrong shape or not finite.
    """
    tensors = {
        apply_rules(key, _NORMALIZATION_RULES): tensor
        for key, tensor in read_safetensors(path).items()
    }
    if _PROJECTION_KEY in tensors and tensors[_PROJECTION_KEY].shape[2:] == (1, 1):
        tensors[_PROJECTION_KEY] = tensors[_PROJECTION_KEY][:, :, 0, 0]  # a dense layer here

    def initialize_variables(key: jax.Array) -> tuple[Variables, Variables]:
        images = jnp.zeros((1, OUTPUT_STRIDE, OUTPUT_STRIDE, 3))
        resnet = config.backbone.build_module(jnp.float32, remat=False)
        (*_, features), backbone = resnet.init_with_output(key, images, False)
        transformer = DetrTransformer(config).init(key, features, jnp.ones((1, 1, 1), bool))
        return dict(backbone), dict(transformer)

    def to_backbone_key(module_path: str) -> str:
        return _BACKBONE_PREFIX + config.backbone.to_torch_key(module_path)

    def to_transformer_key(module_path: str) -> str:
        return apply_rules(module_path, _TRANSFORMER_KEY_RULES)

    backbone, transformer = jax.eval_shape(lambda: initialize_variables(jax.random.key(0)))
    backbone = _convert_tensors(path, tensors, backbone, to_backbone_key)
    transformer = _convert_tensors(path, tensors, transformer, to_transformer_key)
    return DetrWeights(fold_resnet(config.backbone, backbone, dtype), transformer)


def _convert_tensors(
    checkpoint_path: Path,
    tensors: dict[str, np.ndarray],
    abstract_variables: Variables,
    to_torch_key: Callable[[str], str],
) -> Variables:
    """Return `abstract_variables` with the float32 values of `tensors`."""
    keys, torch_axes, expected_shapes = {}, {}, {}
    for path, variable in flatten_variables(abstract_variables).items():
        _collection, _, module_path = path.partition("/")
        axes = list(range(variable.ndim))
        if path.endswith("/kernel"):
            axes = [axes[-1], axes[-2], *axes[:-2]]
        keys[path], torch_axes[path] = to_torch_key(module_path), axes
        expected_shapes[keys[path]] = tuple(variable.shape[axis] for axis in axes)
    check_shapes(
        {key: tensor for key, tensor in tensors.items() if key in expected_shapes},
        expected_shapes,
        f"{checkpoint_path} does not match its config.json",
    )
    variables = {}
    for path, key in keys.items():
        tensor = tensors[key].astype(np.float32, copy=False)
        check_input(np.isfinite(tensor).all(), f"{checkpoint_path}: {key} is not finite")
        variables[path] = tensor.transpose(np.argsort(torch_axes[path]).tolist())
    return unflatten_variables(variables)
