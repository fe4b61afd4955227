"""A narrow CRNet that overfits a few photographs on a CPU.

    crnet train overfit --data few.json --val-data few.json --workdir runs/overfit

A high AP on those same photographs shows that labels, targets, losses, tags and decoding agree.
docs/results.md has its score on 16 COCO images.
"""

from crnet_jax.backbones.hrnet import HRNetConfig
from crnet_jax.methods.associative_embedding.config import AssociativeEmbeddingDecoderConfig
from crnet_jax.methods.heatmap_config import HeatmapHeadConfig
from crnet_jax.training.config import IntervalConfig, OptimizerConfig
from experiments.api import BottomUpRecipe
from experiments.cli import train_main
from input_pipeline.transforms.config import BottomUpAugmentationConfig

RECIPE = BottomUpRecipe(
    init="none",
    input_size=256,
    steps=3000,
    batch_size=4,
    backbone=HRNetConfig(width=32, stem_width=12, stage_modules=(1, 2), blocks=1),
    head=HeatmapHeadConfig(refined_width=8, refined_blocks=1),
    augmentation=BottomUpAugmentationConfig(rotation=0, scale=(1, 1), shift=0.3, flip=False),
    optimizer=OptimizerConfig(
        learning_rate=1e-2, drops=(0.75, 0.92), drop_factor=0.2, warmup_steps=50
    ),
    decoder=AssociativeEmbeddingDecoderConfig(flip=False, subpixel="dark"),
    every=IntervalConfig(validate=1000),
)

if __name__ == "__main__":
    train_main()
