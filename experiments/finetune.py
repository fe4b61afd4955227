"""Fine-tunes a bottom-up model on a few hundred images, on one GPU.

    crnet train finetune --data my_export --workdir runs/mine

The network and the input size are those of the model that --init names, unless flags set them.
docs/results.md compares it with training from scratch, on synthetic images.
"""

from crnet_jax.methods.associative_embedding.config import (
    AssociativeEmbeddingDecoderConfig,
    AssociativeEmbeddingLossConfig,
)
from crnet_jax.training.config import IntervalConfig, OptimizerConfig
from experiments.api import BottomUpRecipe
from experiments.cli import train_main

RECIPE = BottomUpRecipe(
    init="higherhrnet-w32-coco",
    shaped_by_init=True,
    steps=3000,
    batch_size=8,
    loss=AssociativeEmbeddingLossConfig(pull_weight=5e-4, push_weight=1.5e-3),
    optimizer=OptimizerConfig(
        learning_rate=2.5e-3, drops=(0.7, 0.88), drop_factor=0.2, settle=0.04
    ),
    decoder=AssociativeEmbeddingDecoderConfig(subpixel="dark"),
    every=IntervalConfig(checkpoint=500, validate=500),
)

if __name__ == "__main__":
    train_main()
