"""The configs of associative embedding: the model, its decoder, its targets and its loss."""

from dataclasses import dataclass
from typing import ClassVar, Literal, Self

from crnet_jax.backbones.base import Backbone
from crnet_jax.checks import check_positive, check_range
from crnet_jax.config import (
    MAX_INSTANCES,
    BottomUpConfig,
    BottomUpDecoderConfig,
    HeatmapConfig,
    Preprocessing,
)
from crnet_jax.errors import check_input
from crnet_jax.methods.heatmap_config import GaussianTargetConfig, HeatmapHeadConfig
from crnet_jax.structures.known_skeletons import COCO

Subpixel = Literal["none", "quarter", "dark", "refined"]

DEFAULT_PULL_WEIGHT = 2e-4
"""At a sigma of 1. It has HigherHRNet's balance with the heatmap loss."""


@dataclass(frozen=True)
class AssociativeEmbeddingDecoderConfig(BottomUpDecoderConfig):
    """How heatmaps and tags are decoded into poses."""

    scales: tuple[float, ...] = (1.0,)
    """Average over these multiples of the input size; 0.5 1 2 is the multi-scale test."""
    subpixel: Subpixel = "refined"
    """The sub-pixel refinement of a keypoint's position."""
    peaks_from: Literal["coarse", "refined"] = "coarse"
    """The heatmap on which keypoints are detected and scored."""
    tag_threshold: float = 1.0
    """The maximum tag distance between a keypoint and its instance."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_input(
            1 in self.scales and all(0.25 <= scale <= 4 for scale in self.scales),
            "decoder.scales must be in [0.25, 4] and include 1, which provides the tags, "
            f"got {list(self.scales)}",
        )
        check_positive("decoder.tag_threshold", self.tag_threshold)

    @property
    def max_scale(self) -> float:
        return max(self.scales)


@dataclass(frozen=True)
class AssociativeEmbeddingTargetConfig(GaussianTargetConfig):
    """Heatmap and tag targets. The default sigma is 1."""

    default_sigma: ClassVar[float] = 1.0

    max_people: int = 30
    """The maximum number of instances with targets in a sample. The loss ignores the others."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("targets.max_people", self.max_people, 1, MAX_INSTANCES)


@dataclass(frozen=True)
class AssociativeEmbeddingLossConfig:
    """The weights of the heatmap and tag losses."""

    default_push_weight: ClassVar[float] = 6e-4

    alpha: float = 0.9
    """The weight of the stride-4 heatmap's loss. The finer heatmap's has 1 - alpha."""
    pull_weight: float | None = None
    """The weight of the loss on tag variance within an instance. None: 2e-4 x sigma squared."""
    push_weight: float | None = None
    """The weight of the loss that separates the instances' tags. None: 6e-4 x sigma squared."""

    def __post_init__(self) -> None:
        check_range("loss.alpha", self.alpha, 0, 1)
        check_range("loss.pull_weight", self.pull_weight, 0)
        check_range("loss.push_weight", self.push_weight, 0)

    def get_tag_weights(self, sigma: float) -> tuple[float, float]:
        """Return the pull and push weights, for Gaussian targets of `sigma`.

        The defaults grow as sigma squared, like the heatmap loss. The pull loss shrinks the tags
        and the push loss spreads them. With equal weights, noisy tags shrink to nearly a constant.
        """
        pull = DEFAULT_PULL_WEIGHT * sigma**2 if self.pull_weight is None else self.pull_weight
        push = self.default_push_weight * sigma**2 if self.push_weight is None else self.push_weight
        return pull, push


@dataclass(frozen=True)
class HigherHRNetLossConfig(AssociativeEmbeddingLossConfig):
    """The weights of the heatmap and tag losses. Pull and push are equal, as in HigherHRNet."""

    default_push_weight: ClassVar[float] = DEFAULT_PULL_WEIGHT


@dataclass(frozen=True, kw_only=True)
class AssociativeEmbeddingConfig(BottomUpConfig):
    """The config of an associative embedding model."""

    method: str = "associative_embedding"
    head: HeatmapHeadConfig
    decoder: AssociativeEmbeddingDecoderConfig

    def __post_init__(self) -> None:
        super().__post_init__()
        decoder = self.decoder
        check_input(
            self.head.refined or not self.reads_refined_map,
            "this model has no refined network, so subpixel must be none, quarter or dark and "
            f"peaks_from must be coarse, got {decoder.subpixel} and {decoder.peaks_from}",
        )
        check_input(
            self.head.tags or decoder.max_people == 1,
            f"decoder.max_people must be 1 when network.tags is False, got {decoder.max_people}: "
            "grouping requires associative embedding tags",
        )

    @property
    def reads_refined_map(self) -> bool:
        return "refined" in (self.decoder.subpixel, self.decoder.peaks_from)

    def describe_test_settings(self) -> str:
        return f"{super().describe_test_settings()}, subpixel {self.decoder.subpixel}"

    def with_single_scale(self) -> Self:
        return self.with_decoder(scales=(1.0,))

    def without_refinement(self) -> Self:
        if self.decoder.subpixel == "refined" and self.decoder.peaks_from == "coarse":
            return self.with_decoder(subpixel="dark")
        return self

    def _describe_input(self) -> str:
        return f"{super()._describe_input()}, scales {list(self.decoder.scales)}"


def create_higherhrnet_config(
    backbone: Backbone, head: HeatmapHeadConfig, input_size: int = 512
) -> AssociativeEmbeddingConfig:
    """Return the config for COCO weights from HigherHRNet's training code, or MMPose's port of it.

    That code truncates keypoints to cells, which moves peaks by -0.5 pixels on both axes. It also
    flips keypoints on the heatmap's grid, which moves them another stride - 1 pixels to the left in
    half of the samples. The sharper stride-2 map has a weight of 0.8 in the averaged peak position.
    """
    return AssociativeEmbeddingConfig(
        backbone=backbone,
        head=head,
        skeleton=COCO,
        preprocessing=Preprocessing(input_size),
        decoder=AssociativeEmbeddingDecoderConfig(subpixel="quarter"),
        heatmaps=HeatmapConfig(sigma=2.0, offset=(1.2 if head.higher else 2.0, 0.5)),
    )
