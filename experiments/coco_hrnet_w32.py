"""Plain HRNet-W32 with tags on COCO at input 512: the CRNet paper's baseline.

    python -m experiments.coco_hrnet_w32 --data /data/coco --workdir runs/hrnet

The paper reports 63.9 AP on val2017 with no sub-pixel decoding, and 66.4 with DARK. This recipe has
not been trained to completion, so neither its score nor its run time is measured.
"""

from crnet_jax.backbones.hrnet import HRNetConfig
from crnet_jax.methods.associative_embedding.config import AssociativeEmbeddingDecoderConfig
from crnet_jax.methods.heatmap_config import HeatmapHeadConfig
from experiments.api import BottomUpRecipe
from experiments.cli import train_main

RECIPE = BottomUpRecipe(
    backbone=HRNetConfig(pyramid_stem=False, cfem=False),
    head=HeatmapHeadConfig(refined=False),
    decoder=AssociativeEmbeddingDecoderConfig(subpixel="dark"),
)

if __name__ == "__main__":
    train_main()
