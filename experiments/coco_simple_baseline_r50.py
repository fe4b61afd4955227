"""Simple Baseline on ResNet-50, on COCO with 256x192 crops (Xiao et al., 2018).

    python -m experiments.coco_simple_baseline_r50 --data /data/coco --workdir runs/r50

Its authors report 70.4 AP on val2017, with a detector's boxes. This recipe has not been trained to
completion, so neither its score nor its run time is measured.
"""

from experiments.api import TopDownRecipe
from experiments.cli import train_main

RECIPE = TopDownRecipe()  # the defaults are Simple Baseline's

if __name__ == "__main__":
    train_main()
