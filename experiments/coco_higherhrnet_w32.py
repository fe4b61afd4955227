"""HigherHRNet-W32 on COCO at input 512 (Cheng et al., 2020).

    python -m experiments.coco_higherhrnet_w32 --data /data/coco --workdir runs/higher32

Its authors report 67.1 AP on val2017. This recipe has not been trained to completion, so neither
its score nor its run time is measured.
"""

from crnet_jax.backbones.hrnet import HRNetConfig
from crnet_jax.methods.associative_embedding.config import (
    AssociativeEmbeddingDecoderConfig,
    AssociativeEmbeddingTargetConfig,
    HigherHRNetLossConfig,
)
from crnet_jax.methods.heatmap_config import HeatmapHeadConfig
from experiments.api import BottomUpRecipe
from experiments.cli import train_main

RECIPE = BottomUpRecipe(
    backbone=HRNetConfig(pyramid_stem=False, cfem=False),
    head=HeatmapHeadConfig(refined=False, higher=True),
    targets=AssociativeEmbeddingTargetConfig(sigma=2.0),
    # The authors sum each heatmap's mean squared error and 1e-3 times each tag loss. The stride-2
    # term here is four times that mean, so this is their loss times 0.8. Adam is scale-invariant.
    loss=HigherHRNetLossConfig(alpha=0.8),
    decoder=AssociativeEmbeddingDecoderConfig(subpixel="dark"),
)

if __name__ == "__main__":
    train_main()
