"""A top-down model with a custom backbone and a custom loss, defined outside the package.

    crnet train recipe.py --data DATA --workdir runs/custom
    crnet predict runs/custom photo.jpg --boxes whole-image --out out --plugin recipe.py

`crnet demo` writes a suitable DATA to runs/demo/figures. See docs/extending.md.
"""

from dataclasses import dataclass

import flax.linen as nn
import jax
import optax
from jax.typing import DTypeLike

from crnet_jax.backbones.base import BACKBONES, Backbone, FeatureInfo
from crnet_jax.methods.base import METHODS
from crnet_jax.methods.topdown_heatmap.config import (
    TopDownHeatmapHeadConfig,
    TopDownHeatmapLossConfig,
    TopDownHeatmapTargetConfig,
)
from crnet_jax.methods.topdown_heatmap.method import TopDownHeatmap
from crnet_jax.training.config import IntervalConfig, OptimizerConfig
from experiments.api import TopDownRecipe
from experiments.cli import train_main
from input_pipeline.transforms.config import TopDownAugmentationConfig


class ResidualBlock(nn.Module):
    """A pre-norm residual block: (N, H, W, C) -> (N, H, W, C)."""

    dropout_rate: float
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        channels = x.shape[-1]
        y = nn.LayerNorm(dtype=self.dtype)(x)
        y = nn.gelu(nn.Conv(2 * channels, (3, 3), dtype=self.dtype)(y))
        y = nn.Dropout(self.dropout_rate, deterministic=not train)(y)
        return x + nn.Dense(channels, dtype=self.dtype)(y)


class LayerNormNet(nn.Module):
    """Images (N, H, W, 3) -> the features of each stage, at strides 4, 8, 16, ..."""

    widths: tuple[int, ...]
    dropout_rate: float
    dtype: DTypeLike
    remat: bool

    @nn.compact
    def __call__(self, images: jax.Array, train: bool) -> list[jax.Array]:
        block = nn.remat(ResidualBlock, static_argnums=(2,)) if self.remat else ResidualBlock
        x, features = images, []
        for stage, width in enumerate(self.widths):
            stride = 2 if stage else 4
            x = nn.Conv(width, (stride, stride), stride, dtype=self.dtype, name=f"down{stage}")(x)
            x = block(self.dropout_rate, self.dtype, name=f"block{stage}")(x, train)
            features.append(nn.LayerNorm(dtype=self.dtype, name=f"norm{stage}")(x))
        return features


@BACKBONES.register("layernorm_net")
@dataclass(frozen=True)
class LayerNormBackbone(Backbone):
    """A small convolutional backbone with LayerNorm and dropout."""

    widths: tuple[int, ...] = (24, 48, 96)
    """The channels of each stage."""
    dropout_rate: float = 0.1
    """The dropout probability inside each block."""

    @property
    def feature_info(self) -> tuple[FeatureInfo, ...]:
        return tuple(FeatureInfo(width, 4 * 2**stage) for stage, width in enumerate(self.widths))

    def build_module(self, dtype: DTypeLike, remat: bool) -> nn.Module:
        return LayerNormNet(self.widths, self.dropout_rate, dtype, remat)


@dataclass(frozen=True)
class HuberLossConfig(TopDownHeatmapLossConfig):
    """The Huber loss on heatmaps."""

    delta: float = 0.5
    """The error above which the loss is linear."""


@METHODS.register("huber_heatmap")
class HuberHeatmap(TopDownHeatmap):
    """Top-down heatmaps, trained with the Huber loss in place of the squared error."""

    def compute_keypoint_losses(
        self, heatmaps: jax.Array, target_heatmaps: jax.Array, loss_config: HuberLossConfig
    ) -> jax.Array:
        errors = optax.huber_loss(heatmaps, target_heatmaps, delta=loss_config.delta)
        return errors.mean(axis=(1, 2))


RECIPE = TopDownRecipe(
    init="none",
    input_size=64,
    input_width=64,
    steps=1000,
    method="huber_heatmap",
    backbone=LayerNormBackbone(),
    head=TopDownHeatmapHeadConfig(head_widths=(64, 48, 32), skips=True),
    augmentation=TopDownAugmentationConfig(rotation=5, scale=0.1),
    targets=TopDownHeatmapTargetConfig(sigma=1.0),
    loss=HuberLossConfig(),
    optimizer=OptimizerConfig(
        learning_rate=3e-3, reference_batch=16, drops=(0.8, 0.95), warmup_steps=50
    ),
    every=IntervalConfig(checkpoint=500, validate=500),
)

if __name__ == "__main__":
    train_main()
