"""The CRNet paper's recipe, scaled down for `crnet ablate` on synthetic crowds and a CPU.

    crnet ablate components

docs/ablations.md has its scores.
"""

from crnet_jax.backbones.hrnet import HRNetConfig
from crnet_jax.methods.associative_embedding.config import (
    AssociativeEmbeddingDecoderConfig,
    AssociativeEmbeddingLossConfig,
    AssociativeEmbeddingTargetConfig,
)
from crnet_jax.methods.heatmap_config import HeatmapHeadConfig
from crnet_jax.training.config import OptimizerConfig
from experiments.api import BottomUpRecipe
from experiments.cli import train_main

RECIPE = BottomUpRecipe(
    init="none",
    input_size=128,
    steps=4000,
    batch_size=4,
    backbone=HRNetConfig(width=24, stem_width=12, stage_modules=(1, 2), blocks=1),
    # The refined network keeps the backbone's width: 8 channels cannot represent 17 keypoints.
    head=HeatmapHeadConfig(refined_blocks=1),
    targets=AssociativeEmbeddingTargetConfig(max_people=5),
    loss=AssociativeEmbeddingLossConfig(pull_weight=5e-4, push_weight=1.5e-3),
    optimizer=OptimizerConfig(learning_rate=1.2e-2, warmup_steps=50),
    decoder=AssociativeEmbeddingDecoderConfig(max_people=10),
)

if __name__ == "__main__":
    train_main()
