"""The configs of instance-conditioned heatmaps: the model, its head, decoder, targets and loss."""

from dataclasses import dataclass, replace
from typing import ClassVar, Literal, Self

from crnet_jax.backbones.base import Backbone
from crnet_jax.checks import check_range
from crnet_jax.config import (
    MAX_INSTANCES,
    BottomUpConfig,
    BottomUpDecoderConfig,
    HeatmapConfig,
    Preprocessing,
)
from crnet_jax.errors import check_input
from crnet_jax.methods.heatmap_config import GaussianTargetConfig, UpsamplingConfig
from crnet_jax.structures.known_skeletons import COCO

CLIP_NORM = 20.0
"""The recipes' `optimizer.clip_norm`. A rare batch has over 100 times the usual gradient norm."""


@dataclass(frozen=True)
class InstanceHeatmapHeadConfig(UpsamplingConfig):
    """The head: upsampling to stride 4 if needed, whole-image heatmaps, and the instance head."""

    instance_width: int = 32
    """Channels of the features that are conditioned on each instance."""
    keypoint_prior: bool = True
    """Add two terms to an instance's logits: the whole-image logits, and a penalty on the distance
    from regressed keypoint positions. Without them, the head is CID's."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("network.instance_width", self.instance_width, 1)

    def without_added_parts(self) -> Self:
        return replace(super().without_added_parts(), keypoint_prior=False)


@dataclass(frozen=True)
class InstanceHeatmapDecoderConfig(BottomUpDecoderConfig):
    """How centers and their heatmaps are decoded into poses."""

    threshold: float = 0.05
    """The minimum score of a detected center."""
    subpixel: Literal["none", "quarter", "dark"] = "dark"
    """The sub-pixel refinement of a keypoint's position."""
    nms_threshold: float = 0.5
    """Suppress a pose whose OKS with a higher-scoring one exceeds this. 1 disables NMS."""
    geometric_mean_scores: bool = False
    """A keypoint's score is the geometric mean of its peak and its center's, not their product."""
    smooth: bool = False
    """Average each heatmap with its 3x3 box blur, as CID does."""
    flip_features: bool = False
    """In the flip test, mirror the flipped image's features, not its heatmaps, as CID does."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("decoder.nms_threshold", self.nms_threshold, 0, 1)


@dataclass(frozen=True)
class InstanceHeatmapTargetConfig(GaussianTargetConfig):
    """Center and keypoint targets. The default sigma, which is the minimum, is 1."""

    default_sigma: ClassVar[float] = 1.0

    relative_sigma: float = 0.02
    """A keypoint's sigma relative to the diagonal of its instance, if that exceeds sigma."""
    center_sigma: float = 0.06
    """As relative_sigma, for an instance's center."""
    max_people: int = 30
    """The maximum number of instances with targets in a sample. The loss ignores the others."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("targets.relative_sigma", self.relative_sigma, 0, 1)
        check_range("targets.center_sigma", self.center_sigma, 0, 1)
        check_range("targets.max_people", self.max_people, 1, MAX_INSTANCES)


@dataclass(frozen=True)
class InstanceHeatmapLossConfig:
    """The weights of the losses, relative to that of the whole-image keypoint heatmaps."""

    center_weight: float = 1.0
    """The weight of the center heatmap's loss."""
    instance_weight: float = 4.0
    """The weight of the instance heatmaps' loss."""
    contrastive_weight: float = 1.0
    """The weight of the loss that separates the descriptors of an image's instances."""
    position_weight: float = 0.1
    """The weight of the loss on the keypoint prior's regressed positions."""
    absent_weight: float = 1.0
    """The weight of an instance's unlabelled keypoints, whose target is 0. CID has 0."""

    def __post_init__(self) -> None:
        for name, weight in vars(self).items():
            check_range(f"loss.{name}", weight, 0)


@dataclass(frozen=True, kw_only=True)
class InstanceHeatmapConfig(BottomUpConfig):
    """The config of a model with instance-conditioned heatmaps."""

    method: str = "instance_heatmap"
    head: InstanceHeatmapHeadConfig
    decoder: InstanceHeatmapDecoderConfig

    def __post_init__(self) -> None:
        super().__post_init__()
        check_input(
            not (self.decoder.flip_features and self.head.keypoint_prior),
            "decoder.flip_features must be False when network.keypoint_prior is True: the "
            "regressed positions would not be mirrored",
        )

    @property
    def min_keypoint_score(self) -> float:
        return self.min_drawn_score  # `decoder.threshold` applies to centers

    def describe_test_settings(self) -> str:
        return f"{super().describe_test_settings()}, subpixel {self.decoder.subpixel}"


def create_cid_config(
    backbone: Backbone, head: InstanceHeatmapHeadConfig, input_size: int = 512
) -> InstanceHeatmapConfig:
    """Return the config for COCO weights from CID's training code, or MMPose's port of it.

    That code maps cell c to pixel 4c + 2, which is 0.5 pixels from the cell's center.
    """
    decoder = InstanceHeatmapDecoderConfig(
        threshold=0.01, subpixel="quarter", nms_threshold=0.8, smooth=True, flip_features=True
    )
    return InstanceHeatmapConfig(
        backbone=backbone,
        head=head,
        skeleton=COCO,
        preprocessing=Preprocessing(input_size),
        decoder=decoder,
        heatmaps=HeatmapConfig(offset=(0.5, 0.5)),
    )
