"""The CLGS paper's recipe, scaled down for `crnet ablate` on synthetic crowds and a CPU.

    crnet ablate clgs

docs/ablations.md has its scores.
"""

from dataclasses import replace

from experiments import coco_clgs, demo_clgs
from experiments.cli import train_main

RECIPE = replace(
    demo_clgs.RECIPE,
    steps=3000,
    augmentation=coco_clgs.RECIPE.augmentation,
    optimizer=replace(demo_clgs.RECIPE.optimizer, drops=coco_clgs.RECIPE.optimizer.drops),
)

if __name__ == "__main__":
    train_main()
