"""CRNet-W32 on MPII at input 384, as in the paper.

    python -m experiments.mpii_w32 --data /data/mpii --workdir runs/mpii

The paper reports 80.2 mAP on the multi-person test set. This recipe has not been run on MPII, so
neither its score nor its run time is measured.
"""

from crnet_jax.training.config import OptimizerConfig
from experiments.api import BottomUpRecipe
from experiments.cli import train_main
from input_pipeline.transforms.config import BottomUpAugmentationConfig

RECIPE = BottomUpRecipe(
    input_size=384,
    epochs=250,
    augmentation=BottomUpAugmentationConfig(rotation=40, scale=(0.7, 1.3)),
    optimizer=OptimizerConfig(
        name="rmsprop",
        learning_rate=3e-3,
        drops=tuple(epoch / 250 for epoch in (150, 170, 200, 230)),
        drop_factor=0.5,
    ),
)

if __name__ == "__main__":
    train_main()
