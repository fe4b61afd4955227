"""CRNet-W48 on COCO at input 640, as in the paper.

    python -m experiments.coco_w48 --data /data/coco --workdir runs/w48

The paper reports 72.1 AP on test-dev. This recipe has not been trained to completion, so neither
its score nor its run time is measured.
"""

from crnet_jax.backbones.hrnet import HRNetConfig
from experiments.api import BottomUpRecipe
from experiments.cli import train_main

RECIPE = BottomUpRecipe(input_size=640, backbone=HRNetConfig(width=48))

if __name__ == "__main__":
    train_main()
