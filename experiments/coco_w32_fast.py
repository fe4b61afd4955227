"""This project's recipe for CRNet-W32 on COCO: instance heatmaps, in half the paper's epochs.

    python -m experiments.coco_w32_fast --data /data/coco --workdir runs/w32_fast

It was tuned and measured at small scale only: see docs/ablations.md.
"""

from dataclasses import fields, replace

from crnet_jax.backbones.hrnet import HRNetConfig
from crnet_jax.methods.instance_heatmap.config import (
    CLIP_NORM,
    InstanceHeatmapDecoderConfig,
    InstanceHeatmapTargetConfig,
)
from experiments import coco_w32
from experiments.api import BottomUpRecipe, InstanceHeatmapRecipe, Recipe
from experiments.cli import train_main


def apply_fast_settings(recipe: BottomUpRecipe) -> BottomUpRecipe:
    """Return `recipe` with Muon, a linear decay and no refined network, at the same length."""
    optimizer = replace(
        recipe.optimizer,
        name="muon",
        learning_rate=3 * recipe.optimizer.learning_rate,
        weight_decay=0.05,
        decay="linear",
        warmup_steps=recipe.optimizer.warmup_steps or 500,
        settle=0.02,
    )
    # DARK on the stride-4 heatmap is as accurate as the refined network, at no training cost.
    return replace(recipe, optimizer=optimizer, head=replace(recipe.head, refined=False))


def halve_schedule(recipe: BottomUpRecipe) -> BottomUpRecipe:
    """Return `recipe` with half its steps, or half its epochs if it sets no steps."""
    if recipe.steps:
        return replace(recipe, steps=max(recipe.steps // 2, 1))
    return replace(recipe, epochs=max(recipe.epochs // 2, 1))


def replace_tags(recipe: BottomUpRecipe) -> InstanceHeatmapRecipe:
    """Return the instance heatmap recipe with the HRNet, schedule and augmentation of `recipe`."""
    assert isinstance(recipe.backbone, HRNetConfig)
    shared_names = {field.name for field in fields(Recipe)}
    shared_names -= {"method", "head", "loss", "previous_defaults"}
    settings = {name: getattr(recipe, name) for name in shared_names}
    settings |= {
        "backbone": replace(recipe.backbone, all_branches=True),
        "optimizer": replace(recipe.optimizer, clip_norm=recipe.optimizer.clip_norm or CLIP_NORM),
        "targets": InstanceHeatmapTargetConfig(max_people=recipe.targets.max_people),
        "decoder": InstanceHeatmapDecoderConfig(recipe.decoder.flip, recipe.decoder.max_people),
    }
    return InstanceHeatmapRecipe(**settings)


_WITH_TAGS = halve_schedule(apply_fast_settings(coco_w32.RECIPE))

RECIPE = replace(replace_tags(_WITH_TAGS), previous_recipe=_WITH_TAGS)

if __name__ == "__main__":
    train_main()
