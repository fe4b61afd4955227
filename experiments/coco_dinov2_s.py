"""A top-down model on DINOv2's ViT-S/14, which learns from a few thousand people on a CPU.

    python -m experiments.coco_dinov2_s --data /data/coco --workdir runs/dinov2_s

It takes under three hours on two cores. For more data on a GPU, raise --steps and --batch-size.
docs/results.md has its score.
"""

from crnet_jax.backbones.vit import ViTConfig
from crnet_jax.methods.topdown_heatmap.config import (
    TopDownHeatmapDecoderConfig,
    TopDownHeatmapHeadConfig,
    TopDownHeatmapTargetConfig,
)
from crnet_jax.training.config import IntervalConfig, OptimizerConfig
from experiments.api import TopDownRecipe
from experiments.cli import train_main
from input_pipeline.transforms.config import TopDownAugmentationConfig

RECIPE = TopDownRecipe(
    init="facebook/dinov2-small",
    input_size=280,
    steps=2400,
    previous_defaults={"input_size": 224, "steps": 2200},
    batch_size=8,
    backbone=ViTConfig(frozen_blocks=8),
    head=TopDownHeatmapHeadConfig(head_widths=(256, 128, 64), spatial_softmax=True),
    augmentation=TopDownAugmentationConfig(rotation=20, scale=0.2),
    targets=TopDownHeatmapTargetConfig(sigma=1.0),
    optimizer=OptimizerConfig(
        learning_rate=2e-3,
        reference_batch=16,
        weight_decay=0.05,
        backbone_scale=0.09,
        layer_decay=0.8,
        clip_norm=1.0,
        decay="linear",
        warmup_steps=100,
    ),
    decoder=TopDownHeatmapDecoderConfig(subpixel="dark"),
    every=IntervalConfig(checkpoint=300),
)

if __name__ == "__main__":
    train_main()
