"""Simple Baseline on ResNet-18, on COCO with 256x192 crops (Xiao et al., 2018).

    python -m experiments.coco_simple_baseline_r18 --data /data/coco --workdir runs/r18

docs/results.md has a short run on a small part of COCO. This recipe has not been trained to
completion, so neither its score nor its run time is measured.
"""

from crnet_jax.backbones.resnet import ResNetConfig
from experiments.api import TopDownRecipe
from experiments.cli import train_main

RECIPE = TopDownRecipe(backbone=ResNetConfig(block="basic", depths=(2, 2, 2, 2)))

if __name__ == "__main__":
    train_main()
