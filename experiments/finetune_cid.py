"""Fine-tunes a model with instance heatmaps on a few hundred images, on one GPU.

    crnet train finetune_cid --data my_export --workdir runs/mine

The network and the input size are those of the model that --init names, unless flags set them.
"""

from dataclasses import replace

from crnet_jax.methods.instance_heatmap.config import CLIP_NORM
from experiments.api import InstanceHeatmapRecipe
from experiments.cli import train_main
from experiments.finetune import RECIPE as FINETUNE

RECIPE = InstanceHeatmapRecipe(
    init="cid-w32-coco",
    shaped_by_init=True,
    steps=FINETUNE.steps,
    batch_size=FINETUNE.batch_size,
    optimizer=replace(FINETUNE.optimizer, clip_norm=CLIP_NORM),
    every=FINETUNE.every,
).with_overrides({"network.keypoint_prior": True})  # also if the model of init has none

if __name__ == "__main__":
    train_main()
