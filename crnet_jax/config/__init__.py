"""Base classes of a model's config, which holds everything about a model except its weights."""

from crnet_jax.config.bottom_up import BottomUpConfig, BottomUpDecoderConfig
from crnet_jax.config.model import (
    HEATMAP_STRIDE,
    MAX_INSTANCES,
    BaseDecoderConfig,
    HeatmapConfig,
    ModelConfig,
    Precision,
    Preprocessing,
    round_input_size,
)
from crnet_jax.config.top_down import CropPreprocessing, TopDownConfig, TopDownDecoderConfig

__all__ = [
    "HEATMAP_STRIDE",
    "MAX_INSTANCES",
    "BaseDecoderConfig",
    "BottomUpConfig",
    "BottomUpDecoderConfig",
    "CropPreprocessing",
    "HeatmapConfig",
    "ModelConfig",
    "Precision",
    "Preprocessing",
    "TopDownConfig",
    "TopDownDecoderConfig",
    "round_input_size",
]
