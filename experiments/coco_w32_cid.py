"""CRNet-W32's backbone with instance heatmaps instead of tags, on COCO at input 512.

    python -m experiments.coco_w32_cid --data /data/coco --workdir runs/w32_cid

This recipe has not been trained to completion, so neither its score nor its run time is measured.
docs/grouping.md compares the two methods at smaller scales.
"""

from experiments.api import InstanceHeatmapRecipe
from experiments.cli import train_main

RECIPE = InstanceHeatmapRecipe()

if __name__ == "__main__":
    train_main()
