"""Fine-tunes a top-down model on a few hundred images, on one GPU.

    crnet train finetune_topdown --data my_export --workdir runs/mine

The network and the crop's size are those of the model that --init names, unless flags set them.
"""

from crnet_jax.methods.topdown_heatmap.config import TopDownHeatmapDecoderConfig
from crnet_jax.training.config import IntervalConfig, OptimizerConfig
from experiments.api import TopDownRecipe
from experiments.cli import train_main
from experiments.coco_topdown_hrnet_w32 import RECIPE as HRNET
from input_pipeline.transforms.config import TopDownAugmentationConfig

RECIPE = TopDownRecipe(
    init="topdown-hrnet-w32-coco",
    shaped_by_init=True,
    steps=3000,
    batch_size=16,
    backbone=HRNET.backbone,
    augmentation=TopDownAugmentationConfig(shift=0.05),
    optimizer=OptimizerConfig(reference_batch=32, drops=(0.7, 0.88), drop_factor=0.2, settle=0.04),
    decoder=TopDownHeatmapDecoderConfig(subpixel="dark"),
    every=IntervalConfig(checkpoint=500, validate=500),
)

if __name__ == "__main__":
    train_main()
