"""CLGS on COCO with 256x192 crops, as in the paper.

    python -m experiments.coco_clgs --data /data/coco --workdir runs/clgs --init FILE

FILE is the ImageNet PyConvHGResNet-50 of github.com/iduta/pyconv. The paper reports 71.7 AP on
val2017 and 71.1 on test-dev, with a detector's boxes. This recipe has not been trained to
completion, so neither its score nor its run time is measured.
"""

from crnet_jax.backbones.resnet import ResNetConfig
from crnet_jax.training.config import OptimizerConfig
from experiments.api import TopDownRecipe
from experiments.cli import train_main

RECIPE = TopDownRecipe(
    epochs=150,
    backbone=ResNetConfig(block="pyconv", global_context="multiply"),
    optimizer=OptimizerConfig(reference_batch=32, drops=(90 / 150, 120 / 150)),
)

if __name__ == "__main__":
    train_main()
