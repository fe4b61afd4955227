"""The network of CID (Wang and Zhang, 2022): HRNet-W32 with instance heatmaps, at input 512.

    python -m experiments.coco_hrnet_w32_cid --data /data/coco --workdir runs/cid

MMPose reports 70.4 AP on val2017 for its weights, which are `cid-w32-coco`. This recipe has our
targets and loss, and has not been trained to completion.
"""

from crnet_jax.backbones.hrnet import HRNetConfig
from crnet_jax.methods.instance_heatmap.config import InstanceHeatmapHeadConfig
from experiments.api import InstanceHeatmapRecipe
from experiments.cli import train_main

RECIPE = InstanceHeatmapRecipe(
    backbone=HRNetConfig(pyramid_stem=False, cfem=False, all_branches=True),
    head=InstanceHeatmapHeadConfig(keypoint_prior=False),
)

if __name__ == "__main__":
    train_main()
