"""Loads a ViTPose checkpoint in the format of transformers."""

import re
from dataclasses import dataclass, field, replace
from typing import Literal

from crnet_jax.backbones.vit import ViTConfig, create_vitpose_backbone
from crnet_jax.backbones.vit_checkpoints import merge_expert
from crnet_jax.config import CropPreprocessing, ModelConfig
from crnet_jax.errors import InputError, check_input
from crnet_jax.io.files import AnyPath, convert_json
from crnet_jax.io.model_io import CONFIG_FILE, Model
from crnet_jax.methods.topdown_heatmap.config import (
    TopDownHeatmapHeadConfig,
    create_simple_baseline_config,
)
from crnet_jax.structures.known_skeletons import COCO, create_skeleton_from_names
from crnet_jax.structures.skeleton import Skeleton, create_numbered_names
from crnet_jax.weights.convert import convert_checkpoint
from crnet_jax.weights.hub import read_hub_json
from crnet_jax.weights.hub_checkpoint import HubCheckpoint

MODEL_TYPE = "vitpose"
EXPERTS = ("coco", "aic", "mpii", "ap10k", "apt36k", "wholebody")
"""The dataset of each of ViTPose++'s experts, by index."""

_PROCESSOR_FILE = "preprocessor_config.json"
_BLOCK_KEY_PATTERN = re.compile(r"backbone\.(?:encoder\.layer|layers)\.(\d+)\.")


# The files omit the values that equal transformers' defaults, which these classes repeat.
@dataclass(frozen=True)
class _BackboneFile:
    model_type: Literal["vitpose_backbone"] = "vitpose_backbone"
    image_size: tuple[int, int] = (256, 192)
    patch_size: tuple[Literal[16], Literal[16]] = (16, 16)
    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    mlp_ratio: int = 4
    num_experts: int = 1
    hidden_act: Literal["gelu"] = "gelu"
    layer_norm_eps: float = 1e-12
    out_indices: list[int] | None = None


@dataclass(frozen=True)
class _ConfigFile:
    backbone_config: _BackboneFile
    use_simple_decoder: bool = True
    scale_factor: Literal[4] = 4
    id2label: dict[int, str] = field(default_factory=lambda: {0: "LABEL_0", 1: "LABEL_1"})
    edges: list[tuple[int, int]] = field(default_factory=list)


@dataclass(frozen=True)
class _ProcessorFile:
    image_mean: tuple[float, float, float] = CropPreprocessing.mean
    image_std: tuple[float, float, float] = CropPreprocessing.std
    do_affine_transform: bool = True
    do_rescale: bool = True
    do_normalize: bool = True


def read_vitpose_config(checkpoint: HubCheckpoint) -> ModelConfig:
    """Return the config of a ViTPose `checkpoint`, without downloading its weights.

    Raises:
        InputError: if it is another type of model, or has settings that are not supported.
    """
    return _create_model_config(*_read_config_files(checkpoint), checkpoint)


def load_vitpose(checkpoint: HubCheckpoint) -> Model:
    """Return a ViTPose `checkpoint` as a plain ViT model, with its expert merged into each MLP.

    Raises:
        InputError: as `read_vitpose_config` does, for an unknown expert, or for invalid weights.
    """
    config_file, processor_file = _read_config_files(checkpoint)
    config = _create_model_config(config_file, processor_file, checkpoint)
    experts = EXPERTS[: config_file.backbone_config.num_experts]
    expert = EXPERTS[0] if checkpoint.expert is None else checkpoint.expert
    check_input(
        expert in experts,
        f"{checkpoint}: the expert must be one of {', '.join(experts)}, got {expert!r}",
    )
    weights = checkpoint.read_weights()
    depth = _count_used_blocks(config_file.backbone_config)
    tensors = {
        key: tensor
        for key, tensor in merge_expert(weights.tensors, experts.index(expert)).items()
        if not (block := _BLOCK_KEY_PATTERN.match(key)) or int(block[1]) < depth
    }
    return convert_checkpoint(replace(weights, tensors=tensors), config)


def _read_config_files(checkpoint: HubCheckpoint) -> tuple[_ConfigFile, _ProcessorFile]:
    directory = checkpoint.get_directory(CONFIG_FILE, [_PROCESSOR_FILE])
    content = read_hub_json(directory / CONFIG_FILE)
    check_input(
        content.get("model_type") == MODEL_TYPE,
        f"{checkpoint}: model_type must be {MODEL_TYPE!r} to predict poses, got "
        f"{content.get('model_type')!r}. Pass a backbone's weights to `crnet train --init`",
    )
    config_file = convert_json(content, _ConfigFile, directory / CONFIG_FILE)
    return config_file, _read_processor_file(directory / _PROCESSOR_FILE)


def _read_processor_file(path: AnyPath) -> _ProcessorFile:
    if not path.is_file():
        return _ProcessorFile()
    processor = convert_json(read_hub_json(path), _ProcessorFile, path)
    for name in ("do_affine_transform", "do_rescale", "do_normalize"):
        check_input(getattr(processor, name), f"{path}: {name} must be true, got false")
    return processor


def _create_model_config(
    config_file: _ConfigFile, processor_file: _ProcessorFile, checkpoint: HubCheckpoint
) -> ModelConfig:
    height, width = config_file.backbone_config.image_size
    mean, std = processor_file.image_mean, processor_file.image_std
    try:
        config = create_simple_baseline_config(
            _create_backbone(config_file.backbone_config),
            TopDownHeatmapHeadConfig(simple_decoder=config_file.use_simple_decoder),
            CropPreprocessing(height, mean, std, input_width=width, udp=True),
        )
        return replace(config, skeleton=_create_skeleton(config_file))
    except InputError as error:
        raise InputError(f"{checkpoint}: {error}") from error


def _create_backbone(file: _BackboneFile) -> ViTConfig:
    depth = _count_used_blocks(file)
    backbone = create_vitpose_backbone(file.hidden_size, depth, file.num_attention_heads)
    rows, columns = (side // backbone.patch_size for side in file.image_size)
    return replace(
        backbone,
        mlp_ratio=file.mlp_ratio,
        position_grid=(rows, columns),
        norm_epsilon=file.layer_norm_eps,
    )


def _count_used_blocks(file: _BackboneFile) -> int:
    """Return the number of blocks up to the last output, which the decoder reads."""
    last_output = file.out_indices[-1] if file.out_indices else -1
    return last_output if last_output >= 0 else file.num_hidden_layers + 1 + last_output


def _create_skeleton(config_file: _ConfigFile) -> Skeleton:
    """Return the skeleton of `id2label`. Seventeen unnamed keypoints are assumed to be COCO's."""
    names = [name for _, name in sorted(config_file.id2label.items())]
    is_unnamed = all(name.startswith("LABEL_") for name in names)
    if COCO.has_same_keypoints(names) or (is_unnamed and len(names) == len(COCO)):
        return COCO
    if is_unnamed:
        names = list(create_numbered_names(len(names)))
    return create_skeleton_from_names(names, config_file.edges)
