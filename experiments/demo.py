"""A narrow CRNet that trains on synthetic stick figures in minutes on a CPU.

    crnet demo

docs/results.md has its score.
"""

from crnet_jax.backbones.hrnet import HRNetConfig
from crnet_jax.methods.associative_embedding.config import (
    AssociativeEmbeddingDecoderConfig,
    AssociativeEmbeddingLossConfig,
    AssociativeEmbeddingTargetConfig,
)
from crnet_jax.methods.heatmap_config import HeatmapHeadConfig
from crnet_jax.training.config import IntervalConfig, OptimizerConfig
from experiments.api import BottomUpRecipe
from experiments.cli import train_main
from input_pipeline.transforms.config import BottomUpAugmentationConfig

RECIPE = BottomUpRecipe(
    init="none",
    input_size=128,
    steps=1500,
    batch_size=4,
    backbone=HRNetConfig(width=24, stem_width=12, stage_modules=(1, 2), blocks=1),
    head=HeatmapHeadConfig(refined_width=8, refined_blocks=1),
    augmentation=BottomUpAugmentationConfig(rotation=10, scale=(0.9, 1.1), shift=0.05),
    targets=AssociativeEmbeddingTargetConfig(max_people=4),
    loss=AssociativeEmbeddingLossConfig(pull_weight=5e-4, push_weight=1.5e-3),
    optimizer=OptimizerConfig(learning_rate=1.2e-2, drops=(0.8, 0.95), warmup_steps=50),
    decoder=AssociativeEmbeddingDecoderConfig(subpixel="dark", max_people=10),
    every=IntervalConfig(checkpoint=500, validate=500),
)

if __name__ == "__main__":
    train_main()
