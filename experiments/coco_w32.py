"""CRNet-W32 on COCO at input 512, as in the paper.

    python -m experiments.coco_w32 --data /data/coco --workdir runs/w32

The paper reports 68.8 AP on val2017 and 69.2 on test-dev. This recipe has not been trained to
completion, so neither its score nor its run time is measured.
"""

from experiments.api import BottomUpRecipe
from experiments.cli import train_main

RECIPE = BottomUpRecipe()  # the defaults are the paper's

if __name__ == "__main__":
    train_main()
