"""CLGS without its GC blocks, on COCO with 256x192 crops.

    python -m experiments.coco_clgs_no_gc --data /data/coco --workdir runs/no_gc --init FILE

FILE is as for coco_clgs. The paper reports 71.2 AP on val2017 and 70.7 on test-dev, with a
detector's boxes. This recipe has not been trained to completion, so neither its score nor its run
time is measured.
"""

from dataclasses import replace

from crnet_jax.backbones.resnet import ResNetConfig
from experiments.cli import train_main
from experiments.coco_clgs import RECIPE as CLGS

RECIPE = replace(CLGS, backbone=ResNetConfig(block="pyconv"))

if __name__ == "__main__":
    train_main()
