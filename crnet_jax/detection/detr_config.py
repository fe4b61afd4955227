"""Reads the architecture of a DETR checkpoint from transformers' config.json."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import msgspec

from crnet_jax.backbones.resnet import ResNetConfig

type PositiveInt = Annotated[int, msgspec.Meta(ge=1)]

_TIMM_BACKBONES = {
    "resnet18": ResNetConfig("basic", (2, 2, 2, 2)),
    "resnet34": ResNetConfig("basic"),
    "resnet50": ResNetConfig(),
    "resnet101": ResNetConfig(depths=(3, 4, 23, 3)),
    "resnet152": ResNetConfig(depths=(3, 8, 36, 3)),
}


class UnsupportedCheckpointError(Exception):
    """The JAX implementation cannot run a checkpoint exactly. The message gives the reason."""


@dataclass(frozen=True)
class StackConfig:
    """The size of the encoder or the decoder."""

    depth: int
    head_count: int
    mlp_width: int


@dataclass(frozen=True)
class DetrConfig:
    """The architecture of DETR (Carion et al., 2020)."""

    backbone: ResNetConfig
    width: int
    encoder: StackConfig
    decoder: StackConfig
    query_count: int
    class_names: tuple[str, ...]
    """By class index, without the last class, which is "no object"."""
    normalizes_each_decoder_layer: bool
    """With `auxiliary_loss`, transformers applies the decoder's final norm after each layer too."""


# The files may omit the values that equal transformers' defaults, which these classes repeat.
# A `Literal` lists the values that are implemented.
class _TimmBackboneFile(msgspec.Struct, tag_field="model_type", tag="timm_backbone"):
    backbone: str
    num_channels: Literal[3] = 3
    output_stride: Literal[32] | None = None
    out_indices: list[int] | None = None


class _ResNetFile(msgspec.Struct, tag_field="model_type", tag="resnet"):
    num_channels: Literal[3] = 3
    embedding_size: PositiveInt = 64
    hidden_sizes: tuple[int, ...] = (256, 512, 1024, 2048)
    depths: tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt] = (3, 4, 6, 3)
    layer_type: Literal["basic", "bottleneck"] = "bottleneck"
    hidden_act: Literal["relu"] = "relu"
    downsample_in_first_stage: bool = False
    downsample_in_bottleneck: bool = False
    out_indices: list[int] | None = None


class _TimmArguments(msgspec.Struct, forbid_unknown_fields=True):
    in_chans: Literal[3] = 3
    output_stride: Literal[32] | None = None
    out_indices: list[int] | None = None


@dataclass(frozen=True)
class _ConfigFile:
    architectures: list[Literal["DetrForObjectDetection"]] | None = None
    backbone_config: _TimmBackboneFile | _ResNetFile | None = None
    backbone: str | None = None  # transformers 4 has these three instead of `backbone_config`
    backbone_kwargs: _TimmArguments | None = None
    use_timm_backbone: bool = True
    dilation: bool | None = False
    num_channels: Literal[3] = 3
    position_embedding_type: Literal["sine"] = "sine"
    activation_function: Literal["relu"] = "relu"
    auxiliary_loss: bool = False
    d_model: Annotated[int, msgspec.Meta(ge=4, multiple_of=4)] = 256
    num_queries: PositiveInt = 100
    encoder_layers: PositiveInt = 6
    encoder_attention_heads: PositiveInt = 8
    encoder_ffn_dim: PositiveInt = 2048
    decoder_layers: PositiveInt = 6
    decoder_attention_heads: PositiveInt = 8
    decoder_ffn_dim: PositiveInt = 2048
    id2label: dict[int, str] = field(default_factory=lambda: {0: "LABEL_0", 1: "LABEL_1"})


def parse_detr_config(content: dict[str, Any]) -> DetrConfig:
    """Return the architecture that the `content` of a config.json describes.

    Raises:
        UnsupportedCheckpointError: if it is not DETR on a plain ResNet, with sine positions.
    """
    model_type = content.get("model_type")
    _check_supported(model_type == "detr", f"model_type is {model_type!r}, not 'detr'")
    file = convert_settings(content, _ConfigFile)
    _check_supported(not file.dilation, "dilation is true")
    encoder = StackConfig(file.encoder_layers, file.encoder_attention_heads, file.encoder_ffn_dim)
    decoder = StackConfig(file.decoder_layers, file.decoder_attention_heads, file.decoder_ffn_dim)
    for stack in (encoder, decoder):
        _check_supported(
            file.d_model % stack.head_count == 0,
            f"d_model={file.d_model} is not divisible by {stack.head_count} attention heads",
        )
    class_names = (file.id2label.get(index, "N/A") for index in range(len(file.id2label)))
    return DetrConfig(
        _parse_backbone(file),
        file.d_model,
        encoder,
        decoder,
        file.num_queries,
        tuple(class_names),
        file.auxiliary_loss,
    )


def convert_settings[T](content: dict[str, Any], schema: type[T]) -> T:
    """Convert parsed JSON to `schema`. Raises `UnsupportedCheckpointError` if it does not match."""
    try:
        return msgspec.convert(content, schema, strict=False)
    except msgspec.ValidationError as error:
        raise UnsupportedCheckpointError(f"a setting is not implemented: {error}") from error


def _parse_backbone(file: _ConfigFile) -> ResNetConfig:
    backbone = file.backbone_config
    if backbone is None:
        _check_supported(file.use_timm_backbone, "there is no backbone_config")
        out_indices = file.backbone_kwargs.out_indices if file.backbone_kwargs else None
        backbone = _TimmBackboneFile(file.backbone or "resnet50", out_indices=out_indices)
    _check_supported(
        not backbone.out_indices or backbone.out_indices[-1] in (4, -1),
        f"the backbone's out_indices={backbone.out_indices} do not end with its last stage",
    )
    if isinstance(backbone, _TimmBackboneFile):
        name, _, _pretraining_tag = backbone.backbone.partition(".")
        _check_supported(
            name in _TIMM_BACKBONES,
            f"the backbone is {name!r}, not one of {', '.join(_TIMM_BACKBONES)}",
        )
        return _TIMM_BACKBONES[name]

    _check_supported(
        not (backbone.downsample_in_first_stage or backbone.downsample_in_bottleneck),
        "downsample_in_first_stage or downsample_in_bottleneck is true",
    )
    config = ResNetConfig(backbone.layer_type, backbone.depths, backbone.embedding_size)
    expected_sizes = tuple(feature.channels for feature in config.feature_info)
    _check_supported(
        backbone.hidden_sizes == expected_sizes,
        f"the backbone's hidden_sizes are {backbone.hidden_sizes}, not {expected_sizes}",
    )
    return config


def _check_supported(condition: bool, reason: str) -> None:
    if not condition:
        raise UnsupportedCheckpointError(reason)
