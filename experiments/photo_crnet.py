"""The CRNet recipe on HRNet-W18 at input 256, for a few thousand photographs and one GPU.

    crnet ablate recipe --scale photos --data my_labels.json

It has not been trained to completion. docs/ablations.md has the scores of a shorter run on a CPU.
"""

from crnet_jax.backbones.hrnet import HRNetConfig
from crnet_jax.methods.heatmap_config import HeatmapHeadConfig
from crnet_jax.training.config import OptimizerConfig
from experiments.api import BottomUpRecipe
from experiments.cli import train_main

RECIPE = BottomUpRecipe(
    input_size=256,
    steps=1500,
    backbone=HRNetConfig(width=18),
    # 18 channels are too few for the heatmaps of 17 keypoints.
    head=HeatmapHeadConfig(refined_width=32),
    optimizer=OptimizerConfig(warmup_steps=100),
)

if __name__ == "__main__":
    train_main()
