"""HigherHRNet-W48 on COCO at input 640 (Cheng et al., 2020).

    python -m experiments.coco_higherhrnet_w48 --data /data/coco --workdir runs/higher48

Its authors report 69.9 AP on val2017. This recipe has not been trained to completion, so neither
its score nor its run time is measured.
"""

from dataclasses import replace

from experiments.cli import train_main
from experiments.coco_higherhrnet_w32 import RECIPE as W32

RECIPE = replace(W32, input_size=640, backbone=replace(W32.backbone, width=48))

if __name__ == "__main__":
    train_main()
