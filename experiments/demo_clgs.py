"""A narrow CLGS that trains on the synthetic data of `crnet demo` in minutes on a CPU.

    crnet train demo_clgs --data runs/demo/figures --workdir runs/demo_clgs

docs/results.md has its score.
"""

from crnet_jax.backbones.resnet import ResNetConfig
from crnet_jax.methods.topdown_heatmap.config import (
    TopDownHeatmapHeadConfig,
    TopDownHeatmapTargetConfig,
)
from crnet_jax.training.config import IntervalConfig, OptimizerConfig
from experiments.api import TopDownRecipe
from experiments.cli import train_main
from input_pipeline.transforms.config import TopDownAugmentationConfig

RECIPE = TopDownRecipe(
    init="none",
    input_size=64,
    input_width=64,
    steps=1000,
    backbone=ResNetConfig("pyconv", (1, 1, 1, 1), 8, "multiply"),
    head=TopDownHeatmapHeadConfig(head_widths=(64, 48, 32)),
    augmentation=TopDownAugmentationConfig(rotation=5, scale=0.1),
    targets=TopDownHeatmapTargetConfig(sigma=1.0),
    optimizer=OptimizerConfig(
        learning_rate=1e-2, reference_batch=16, drops=(0.8, 0.95), warmup_steps=50
    ),
    every=IntervalConfig(checkpoint=500, validate=500),
)

if __name__ == "__main__":
    train_main()
