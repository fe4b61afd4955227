"""The configs of top-down heatmaps: the model, its head and decoder, its targets and its loss."""

from dataclasses import dataclass, replace
from typing import ClassVar, Literal, Self

from crnet_jax.backbones.base import Backbone
from crnet_jax.checks import check_range
from crnet_jax.config import CropPreprocessing, HeatmapConfig, TopDownConfig, TopDownDecoderConfig
from crnet_jax.errors import check_input
from crnet_jax.methods.heatmap_config import GaussianTargetConfig, HeatmapHeadConfig
from crnet_jax.structures.known_skeletons import COCO


@dataclass(frozen=True)
class TopDownHeatmapHeadConfig(HeatmapHeadConfig):
    """The head: upsampling to stride 4 if needed, and a 1x1 convolution."""

    refined: bool = False
    """Only for bottom-up models."""
    higher: bool = False
    """Only for bottom-up models."""
    tags: bool = False
    """Only for bottom-up models."""
    spatial_softmax: bool = False
    """Make each heatmap a distribution over the cells, trained with the KL divergence instead of
    the squared error. It is scaled so that the target's peak is 1."""

    def without_added_parts(self) -> Self:
        return replace(super().without_added_parts(), spatial_softmax=False)


@dataclass(frozen=True)
class TopDownHeatmapDecoderConfig(TopDownDecoderConfig):
    """How boxes and their heatmaps are decoded into poses."""

    subpixel: Literal["none", "quarter", "dark"] = "quarter"
    """The sub-pixel refinement of a keypoint's position."""
    blur_sigma: float | None = None
    """With dark: the standard deviation of an 11x11 Gaussian blur, in cells. ViTPose's authors use
    2, and transformers 0.8. None: a 3x3 binomial blur."""
    joint_threshold: float = 0.2
    """A pose's score is its box's score times the mean of its keypoint scores above this."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("decoder.blur_sigma", self.blur_sigma, 0.1, 5)
        check_range("decoder.joint_threshold", self.joint_threshold, 0, 1)


@dataclass(frozen=True)
class TopDownHeatmapTargetConfig(GaussianTargetConfig):
    """Heatmap targets. The default sigma is 2."""

    default_sigma: ClassVar[float] = 2.0


@dataclass(frozen=True)
class TopDownHeatmapLossConfig:
    """The heatmap loss. It ignores keypoints that are unlabelled or outside the crop."""

    joint_weights: tuple[float, ...] = ()
    """The weight of each keypoint's error. Empty: all are 1."""

    def __post_init__(self) -> None:
        for weight in self.joint_weights:
            check_range("loss.joint_weights", weight, 0)


@dataclass(frozen=True, kw_only=True)
class TopDownHeatmapConfig(TopDownConfig):
    """The config of a top-down heatmap model."""

    method: str = "topdown_heatmap"
    head: TopDownHeatmapHeadConfig
    decoder: TopDownHeatmapDecoderConfig

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("tags", "refined", "higher"):
            check_input(
                not getattr(self.head, name),
                f"network.{name} must be False in a top-down model, which predicts only "
                "stride-4 heatmaps, got True",
            )

    def describe_test_settings(self) -> str:
        return f"{super().describe_test_settings()}, subpixel {self.decoder.subpixel}"


UDP_DECODER = TopDownHeatmapDecoderConfig(subpixel="dark", blur_sigma=2.0)
"""The test settings of UDP and ViTPose."""


def create_simple_baseline_config(
    backbone: Backbone, head: TopDownHeatmapHeadConfig, preprocessing: CropPreprocessing
) -> TopDownHeatmapConfig:
    """Return the config for COCO weights trained with Simple Baseline, HRNet, MMPose or ViTPose.

    Their code maps pixel 4c to cell c, whose center is at 4c + 1.5. Its flip test compensates by
    shifting the flipped map one cell; without the shift, the two views' horizontal errors cancel.
    With `preprocessing.udp` there is no such bias, and the test settings are ViTPose's.
    """
    if preprocessing.udp:
        decoder, offset = UDP_DECODER, (0.0, 0.0)
    else:
        decoder, offset = TopDownHeatmapDecoderConfig(), (-1.5, -1.5)
    return TopDownHeatmapConfig(
        backbone=backbone,
        head=head,
        skeleton=COCO,
        preprocessing=preprocessing,
        decoder=decoder,
        heatmaps=HeatmapConfig(sigma=2.0, offset=offset),
    )
