"""Simple Baseline on ResNet-101, on COCO with 256x192 crops (Xiao et al., 2018).

    python -m experiments.coco_simple_baseline_r101 --data /data/coco --workdir runs/r101

Its authors report 71.4 AP on val2017, with a detector's boxes. This recipe has not been trained to
completion, so neither its score nor its run time is measured.
"""

from crnet_jax.backbones.resnet import ResNetConfig
from experiments.api import TopDownRecipe
from experiments.cli import train_main

RECIPE = TopDownRecipe(backbone=ResNetConfig(depths=(3, 4, 23, 3)))

if __name__ == "__main__":
    train_main()
