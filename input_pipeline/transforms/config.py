"""Augmentation settings."""

from dataclasses import dataclass

from crnet_jax.checks import check_range
from crnet_jax.config.model import MAX_INPUT_SIZE
from crnet_jax.errors import check_input


@dataclass(frozen=True)
class BottomUpAugmentationConfig:
    """A random square crop. The defaults are the CRNet paper's, for COCO."""

    rotation: float = 30.0
    """The maximum rotation in either direction, in degrees. 180 suits animals filmed from above."""
    scale: tuple[float, float] = (0.75, 1.5)
    """The range of the crop's side, relative to the image's short side or an MPII group's crop."""
    shift: float = 0.2
    """The maximum shift of the crop's center, relative to its side."""
    flip: bool = True
    """Flip half of the samples horizontally, if the skeleton has left-right pairs."""
    crop_size: int | None = None
    """The side of a sample that shows only a part of the image, at the scale of input_size.
    None: input_size, around the image's center."""

    def __post_init__(self) -> None:
        check_range("augmentation.rotation", self.rotation, 0, 180)
        check_range("augmentation.crop_size", self.crop_size, 1, MAX_INPUT_SIZE)
        check_input(
            0 < self.scale[0] <= self.scale[1] <= 100,
            f"augmentation.scale must satisfy 0 < min <= max <= 100, got {list(self.scale)}",
        )
        check_range("augmentation.shift", self.shift, 0, 1)


@dataclass(frozen=True)
class TopDownAugmentationConfig:
    """A random crop around an instance's box. The defaults are Simple Baseline's."""

    rotation: float = 40.0
    """The angle's standard deviation in degrees, clipped at twice this. 180: uniform, always."""
    rotation_share: float = 0.6
    """The probability of a rotation."""
    scale: float = 0.3
    """The standard deviation of the crop's relative size, clipped at 1 plus or minus this."""
    shift: float = 0.0
    """The maximum shift of the crop's center, relative to the box's sides."""
    half_body: float = 0.0
    """The probability of cropping the upper or lower body, if most keypoints are labelled."""
    flip: bool = True
    """Flip half of the crops horizontally, if the skeleton has left-right pairs."""

    def __post_init__(self) -> None:
        check_range("augmentation.rotation", self.rotation, 0, 180)
        check_range("augmentation.scale", self.scale, 0, 0.9)
        for name in ("rotation_share", "shift", "half_body"):
            check_range(f"augmentation.{name}", getattr(self, name), 0, 1)
