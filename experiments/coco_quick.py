"""This project's small top-down recipe, which trains on a few thousand photographs on a CPU.

    python -m experiments.coco_quick --data /data/coco --workdir runs/quick

It is Simple Baseline on ResNet-18, with skip connections from the backbone to a narrower head.
docs/results.md has its score.
"""

from crnet_jax.backbones.resnet import ResNetConfig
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
    input_size=128,
    steps=2400,
    backbone=ResNetConfig("basic", (2, 2, 2, 2)),
    head=TopDownHeatmapHeadConfig(head_widths=(256, 128, 64), skips=True),
    # The run is too short to benefit from the papers' larger rotations.
    augmentation=TopDownAugmentationConfig(rotation=20, scale=0.2),
    targets=TopDownHeatmapTargetConfig(sigma=1.5),
    optimizer=OptimizerConfig(
        learning_rate=4e-3,
        reference_batch=32,
        drops=(0.55, 0.7, 0.82, 0.9, 0.96),
        drop_factor=0.5,
        warmup_steps=50,
    ),
    decoder=TopDownHeatmapDecoderConfig(subpixel="dark"),
    every=IntervalConfig(checkpoint=300),
)

if __name__ == "__main__":
    train_main()
