"""The configs of the heatmap head and of Gaussian targets, which the built-in methods share."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from crnet_jax.backbones.base import Backbone
from crnet_jax.checks import check_range
from crnet_jax.config import HEATMAP_STRIDE
from crnet_jax.errors import check_input


@dataclass(frozen=True)
class UpsamplingConfig:
    """The first layers of a head, which resample the backbone's last feature map to stride 4."""

    head_widths: tuple[int, int, int] = (256, 256, 256)
    """Channels of the transposed convolutions to strides 16, 8 and 4, if a backbone needs them."""
    skips: bool = False
    """Add the backbone's features of equal stride after each transposed convolution. The
    published architectures have no such skip connections."""

    def __post_init__(self) -> None:
        for width in self.head_widths:
            check_range("network.head_widths", width, 1)

    def get_upsampling_widths(self, backbone: Backbone) -> tuple[int, ...]:
        """Return the channels of each transposed convolution from `backbone`'s last feature map."""
        count = math.ceil(math.log2(backbone.feature_info[-1].stride / HEATMAP_STRIDE))
        return self.head_widths[-count:] if count > 0 else ()

    def without_added_parts(self) -> Self:
        """Return the architecture of PyTorch checkpoints."""
        return replace(self, skips=False)

    def find_unused_fields(self, backbone: Backbone) -> dict[str, str]:
        """Return each field that has no effect on `backbone` or with the others, and the reason."""
        if self.get_upsampling_widths(backbone):
            return {}
        return dict.fromkeys(["head_widths", "skips"], "the backbone's features need no upsampling")


@dataclass(frozen=True)
class HeatmapHeadConfig(UpsamplingConfig):
    """The head: upsampling to stride 4 if needed, a 1x1 convolution, and an optional finer map."""

    simple_decoder: bool = False
    """Use ViTPose's simple decoder instead: ReLU, bilinear upsampling and a 3x3 convolution."""
    refined: bool = True
    """Add CRNet's refined network, which predicts heatmaps at the input's resolution."""
    refined_width: int | None = None
    """Channels of the refined network. None: those of the stride-4 features."""
    refined_blocks: int = 4
    """Bottlenecks in the refined network."""
    higher: bool = False
    """Add HigherHRNet's head, which predicts heatmaps at stride 2. It excludes refined."""
    tags: bool = True
    """Predict the tags that group keypoints into instances. Without them, there is one instance."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("network.refined_width", self.refined_width, 1)
        check_range("network.refined_blocks", self.refined_blocks, 1)
        check_input(
            not (self.refined and self.higher),
            "network.refined and network.higher cannot both be True",
        )

    @property
    def heatmap_strides(self) -> tuple[int, ...]:
        """The stride of each heatmap output, coarse to fine."""
        if self.refined:
            return HEATMAP_STRIDE, 1
        return (HEATMAP_STRIDE, 2) if self.higher else (HEATMAP_STRIDE,)

    @property
    def peak_stride(self) -> int:
        """The stride of the heatmaps that score and locate keypoints, apart from refined ones."""
        return 2 if self.higher else HEATMAP_STRIDE

    def get_upsampling_widths(self, backbone: Backbone) -> tuple[int, ...]:
        return () if self.simple_decoder else super().get_upsampling_widths(backbone)

    def without_added_parts(self) -> Self:
        return replace(super().without_added_parts(), refined=False)

    def find_unused_fields(self, backbone: Backbone) -> dict[str, str]:
        unused = super().find_unused_fields(backbone)
        if self.simple_decoder:
            unused = dict.fromkeys(unused, "network.simple_decoder is on")
        if not self.refined:
            unused |= dict.fromkeys(["refined_width", "refined_blocks"], "network.refined is off")
        return unused


@dataclass(frozen=True)
class GaussianTargetConfig:
    """Gaussian heatmap targets."""

    default_sigma: ClassVar[float]

    sigma: float | None = None
    """The standard deviation, in heatmap cells. None: that of the pose model given as init, else
    the method's default."""

    def __post_init__(self) -> None:
        check_range("targets.sigma", self.sigma, 0.25, 16)

    @property
    def resolved_sigma(self) -> float:
        """`sigma`, or `default_sigma` if it is None."""
        return self.default_sigma if self.sigma is None else self.sigma
