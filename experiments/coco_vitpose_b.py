"""ViTPose-B with the classic decoder, on COCO with 256x192 crops (Xu et al., 2022).

    python -m experiments.coco_vitpose_b --data /data/coco --workdir runs/vitpose_b

Its authors report 75.8 AP on val2017, with a detector's boxes, from 8 GPUs with 64 crops each. This
recipe has not been trained to completion, so neither its score nor its run time is measured.
"""

from dataclasses import replace

from crnet_jax.backbones.vit import create_vitpose_backbone
from crnet_jax.methods.topdown_heatmap.config import UDP_DECODER
from crnet_jax.training.config import OptimizerConfig
from experiments.api import TopDownRecipe
from experiments.cli import train_main
from input_pipeline.transforms.config import TopDownAugmentationConfig

RECIPE = TopDownRecipe(
    init="facebook/vit-mae-base",
    epochs=210,
    udp=True,
    backbone=replace(create_vitpose_backbone(768, 12, 12), drop_path=0.3),
    augmentation=TopDownAugmentationConfig(rotation=40, scale=0.5, half_body=0.3),
    optimizer=OptimizerConfig(
        learning_rate=5e-4,
        reference_batch=512,
        weight_decay=0.1,
        layer_decay=0.75,
        clip_norm=1.0,
        drops=(170 / 210, 200 / 210),
        warmup_steps=500,
    ),
    decoder=UDP_DECODER,
)

if __name__ == "__main__":
    train_main()
