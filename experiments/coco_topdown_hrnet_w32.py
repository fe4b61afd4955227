"""Top-down HRNet-W32 on COCO with 256x192 crops (Sun et al., 2019).

    python -m experiments.coco_topdown_hrnet_w32 --data /data/coco --workdir runs/td32

Its authors report 74.4 AP on val2017, with a detector's boxes. This recipe has not been trained to
completion, so neither its score nor its run time is measured.
"""

from crnet_jax.backbones.hrnet import HRNetConfig
from crnet_jax.training.config import OptimizerConfig
from experiments.api import TopDownRecipe
from experiments.cli import train_main
from input_pipeline.transforms.config import TopDownAugmentationConfig

RECIPE = TopDownRecipe(
    epochs=210,
    backbone=HRNetConfig(pyramid_stem=False, cfem=False),
    augmentation=TopDownAugmentationConfig(rotation=45, scale=0.35, half_body=0.3),
    optimizer=OptimizerConfig(reference_batch=32, drops=(170 / 210, 200 / 210)),
)

if __name__ == "__main__":
    train_main()
