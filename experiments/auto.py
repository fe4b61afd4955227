"""A model for a lab's own animals, with settings that it derives from the labels and the hardware.

    crnet train auto --data my_project --workdir runs/mice

It trains for about 15 minutes, on crops around the animals, and runs on whole frames.
docs/animal_projects.md has the rules and the measured errors.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from crnet_jax.backbones.resnet import ResNetConfig
from crnet_jax.methods.instance_heatmap.config import (
    CLIP_NORM,
    InstanceHeatmapDecoderConfig,
    InstanceHeatmapHeadConfig,
)
from crnet_jax.training.config import IntervalConfig, OptimizerConfig
from experiments.api import InstanceHeatmapRecipe
from experiments.api.recipe import DerivedSetting
from experiments.cli import train_main
from input_pipeline.transforms.config import BottomUpAugmentationConfig

if TYPE_CHECKING:
    from input_pipeline.splits import Splits


@dataclass(frozen=True, kw_only=True)
class AutoRecipe(InstanceHeatmapRecipe):
    """Instance heatmaps, whose sizes, augmentation and length follow from the labels."""

    def derive_settings(self, splits: Splits) -> dict[str, DerivedSetting]:
        from experiments.api.auto_settings import derive_settings  # it imports JAX

        return derive_settings(self, splits)


RECIPE = AutoRecipe(
    max_minutes=15,
    batch_size=8,
    backbone=ResNetConfig(block="basic", depths=(2, 2, 2, 2)),
    head=InstanceHeatmapHeadConfig(head_widths=(64, 64, 64), skips=True),
    augmentation=BottomUpAugmentationConfig(scale=(0.85, 1.2), shift=0.15),
    optimizer=OptimizerConfig(
        learning_rate=2e-3,
        reference_batch=8,
        decay="linear",
        warmup_steps=30,
        settle=0.02,
        clip_norm=CLIP_NORM,
    ),
    # Labs filter keypoints at a score of about 0.6, which a product of two peaks rarely reaches.
    decoder=InstanceHeatmapDecoderConfig(flip=False, geometric_mean_scores=True),
    every=IntervalConfig(checkpoint=250, validate=250),
    best_metric="mean_pixel_error",
)

if __name__ == "__main__":
    train_main()
