"""The settings of all top-down models, which predict one instance in a crop around its box."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

from crnet_jax.checks import check_range
from crnet_jax.config.model import BaseDecoderConfig, ModelConfig, Preprocessing, round_input_size


@dataclass(frozen=True)
class CropPreprocessing(Preprocessing):
    """How a box is cropped and normalized."""

    input_size: int = 256
    """The crop's height."""
    input_width: int = 192
    margin: float = 1.25
    """A box is extended to the crop's aspect ratio, and then enlarged by this factor."""
    udp: bool = False
    """Unbiased data processing (Huang et al., 2020), as in ViTPose. The edges of the region map to
    the centers of the outer pixels, and those to the centers of the heatmap's outer cells. The
    crop is not antialiased."""

    def __post_init__(self) -> None:
        check_range("preprocessing.margin", self.margin, 0.5, 4)

    @property
    def input_shape(self) -> tuple[int, int]:
        return self.input_size, self.input_width

    @property
    def zoom_correction(self) -> tuple[float, float]:
        """The factors on the crop's zoom along x and y, which are below 1 with `udp`."""
        return (1 - 1 / self.input_width, 1 - 1 / self.input_size) if self.udp else (1, 1)

    def with_input_size(self, size: int, size_multiple: int, width: int | None = None) -> Self:
        if width is None:
            width = round_input_size(self.input_width * size / self.input_size, size_multiple)
        return replace(self, input_size=size, input_width=width)


@dataclass(frozen=True)
class TopDownDecoderConfig(BaseDecoderConfig):
    """Test settings of every top-down method."""

    max_people: int = 100
    """The maximum number of instances in an image; those with the highest scores are kept."""
    box_threshold: float | None = None
    """The minimum score of a box. None: 0.5 for a detector's boxes, else 0."""
    nms_threshold: float = 0.9
    """Suppress a pose whose OKS with a higher-scoring one exceeds this. 1 disables NMS."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("decoder.box_threshold", self.box_threshold, 0, 1)
        check_range("decoder.nms_threshold", self.nms_threshold, 0, 1)


@dataclass(frozen=True, kw_only=True)
class TopDownConfig(ModelConfig):
    """The base class of the configs of top-down methods."""

    system: ClassVar[str] = "top-down"
    requires_boxes: ClassVar[bool] = True
    # The loss ignores unlabelled keypoints, so their scores are not trained to be low.
    min_drawn_score: ClassVar[float] = 0.3

    preprocessing: CropPreprocessing
    decoder: TopDownDecoderConfig

    @property
    def uses_udp(self) -> bool:
        return self.preprocessing.udp

    def _describe_input(self) -> str:
        height, width = self.preprocessing.input_shape
        return f"crops of {height}x{width}"
