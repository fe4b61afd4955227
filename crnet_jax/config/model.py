"""The settings that the models of all methods share."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import asdict, dataclass, field, is_dataclass, replace
from typing import Any, ClassVar, Literal, Self

import msgspec

from crnet_jax.backbones.base import BACKBONES, Backbone, ChannelOrder
from crnet_jax.checks import check_range
from crnet_jax.errors import InputError, check_input
from crnet_jax.structures.skeleton import Skeleton

HEATMAP_STRIDE = 4
"""Input pixels per cell of a head's first heatmaps, and of the loss mask."""

MAX_INPUT_SIZE = 4096
MAX_INSTANCES = 500
DEFAULT_MAX_INSTANCES = 30

Precision = Literal["auto", "float32", "bfloat16"]


def round_input_size(size: float, multiple: int) -> int:
    """Return the positive multiple of `multiple` that is nearest to `size`."""
    return max(round(size / multiple), 1) * multiple


def get_size_multiple(backbone: Backbone) -> int:
    """Return the number that must divide the input's sides in a model with `backbone`."""
    return math.lcm(backbone.size_multiple, HEATMAP_STRIDE)


@dataclass(frozen=True)
class Preprocessing:
    """How an image is resized and normalized."""

    input_size: int = 512
    """The length that an image's short side is scaled to."""
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    """Subtracted from pixel values in [0, 1]."""
    std: tuple[float, float, float] = (0.229, 0.224, 0.225)
    channel_order: ChannelOrder = "rgb"
    """The network's channel order. `mean` and `std` apply after the reordering."""

    @property
    def input_shape(self) -> tuple[int, int]:
        """The height and width of a training sample."""
        return self.input_size, self.input_size

    def with_input_size(self, size: int, size_multiple: int, width: int | None = None) -> Self:
        """Return a copy with `input_size` set to `size`.

        Only crops have a `width`. By default it keeps their aspect ratio, to `size_multiple`.
        """
        return replace(self, input_size=size)


@dataclass(frozen=True)
class HeatmapConfig:
    """The heatmap targets that the weights were trained on."""

    sigma: float = 1.0
    """The standard deviation of a keypoint's Gaussian, in cells of each heatmap."""
    offset: tuple[float, float] = (0.0, 0.0)
    """From a peak to its keypoint, as x and y in input pixels. Only imported weights have one."""

    def __post_init__(self) -> None:
        check_range("heatmaps.sigma", self.sigma, 0.25, 16)
        for component in self.offset:
            check_range("heatmaps.offset", component, -32, 32)


@dataclass(frozen=True)
class BaseDecoderConfig:
    """Test settings of every method."""

    flip: bool = True
    """Average with the flipped image, if the skeleton has left-right pairs."""
    max_people: int = DEFAULT_MAX_INSTANCES
    """The maximum number of instances in an image; those with the highest scores are kept."""

    def __post_init__(self) -> None:
        check_range("decoder.max_people", self.max_people, 1, MAX_INSTANCES)

    @property
    def known_instance_count(self) -> int | None:
        """`max_people` if it states how many instances there are, and None if it is only a limit.

        It is a count if a user has set it below `DEFAULT_MAX_INSTANCES`.
        """
        return self.max_people if self.max_people < DEFAULT_MAX_INSTANCES else None

    @property
    def max_scale(self) -> float:
        """The size of the network's largest test input, relative to `input_size`."""
        return 1

    def with_settings(self, settings: Mapping[str, Any]) -> Self:
        """Return a copy with a user's `settings`, by field name.

        Raises:
            InputError: for an unknown name, or a value of the wrong type or range.
        """
        current = asdict(self)
        for name in settings:
            check_input(
                name in current,
                f"{name!r} is not a decoder setting of this model: {', '.join(current)}",
            )
        try:
            return msgspec.convert({**current, **settings}, type(self))
        except msgspec.ValidationError as error:
            raise InputError(f"invalid decoder settings {dict(settings)}: {error}") from error


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The content of a model directory's config.json. Each method has a subclass."""

    system: ClassVar[str]
    """`bottom-up` or `top-down`."""
    requires_boxes: ClassVar[bool]
    """Whether the network's input is a crop around one instance, or else the whole image."""
    min_drawn_score: ClassVar[float] = 0.1
    """The default score threshold for drawing, and for `Poses.reached_max_people`."""

    method: str
    """The name of a registered `PoseMethod`."""
    backbone: Backbone
    head: Any
    """A frozen dataclass. Its fields and the backbone's are stored together, as `network`."""
    skeleton: Skeleton
    preprocessing: Preprocessing
    decoder: BaseDecoderConfig
    category_id: int = 1
    """The category of the entries in results files."""
    heatmaps: HeatmapConfig = field(default_factory=HeatmapConfig)
    trunk_only: bool = False
    """Only the backbone is trained, as an image classifier's. The head's weights are random."""
    category_ids: tuple[int, ...] = ()
    """All categories that were trained on, as one class. Empty: only `category_id` is known."""

    def __post_init__(self) -> None:
        backbone_name = BACKBONES.get_name(type(self.backbone))
        check_input(
            is_dataclass(self.backbone) and isinstance(self.backbone, Hashable),
            f"the backbone class {type(self.backbone).__qualname__} must be a frozen dataclass",
        )
        duplicates = sorted(asdict(self.backbone).keys() & asdict(self.head).keys())
        check_input(
            not duplicates,
            f"the backbone {backbone_name!r} and the head both have the fields {duplicates}; "
            "rename the backbone's",
        )
        sides = zip(("input_size", "input_width"), self.preprocessing.input_shape, strict=True)
        multiple = self.size_multiple
        for name, size in sides:
            nearest = min(round_input_size(size, multiple), MAX_INPUT_SIZE // multiple * multiple)
            check_input(
                size == nearest,
                f"{name} must be a multiple of {multiple} up to {MAX_INPUT_SIZE}, got {size}; "
                f"the nearest is {nearest}",
            )

    @property
    def size_multiple(self) -> int:
        """The number that must divide the height and width of the network's input."""
        return get_size_multiple(self.backbone)

    @property
    def flip_test_indices(self) -> tuple[int, ...] | None:
        """The skeleton's left-right permutation if the flip test is enabled, else None."""
        return self.skeleton.mirror if self.decoder.flip else None

    @property
    def peak_offset(self) -> tuple[float, float]:
        """The x and y, in input pixels, to add to a decoded peak."""
        x, y = self.heatmaps.offset
        if self.flip_test_indices is not None:
            x = 0  # the horizontal offsets of the two views cancel
        return x, y

    def describe_test_settings(self) -> str:
        """Return one line with the test settings that affect a score most."""
        flip = "flip" if self.flip_test_indices else "no flip"
        return f"{self._describe_input()}, {flip}"

    def with_input_size(self, size: int, width: int | None = None) -> Self:
        """Return a copy whose short side, or crop height, is `size`. Only crops have a `width`."""
        preprocessing = self.preprocessing.with_input_size(size, self.size_multiple, width)
        return replace(self, preprocessing=preprocessing)

    def with_decoder(self, **settings: Any) -> Self:
        """Return a copy with these fields of `decoder` replaced, as in `with_settings`."""
        return replace(self, decoder=self.decoder.with_settings(settings))

    def with_single_scale(self) -> Self:
        """Return a copy without multi-scale testing."""
        return self

    def without_refinement(self) -> Self:
        """Return a copy whose decoder does not read the refined heatmaps, if they are optional."""
        return self

    @property
    def reads_refined_map(self) -> bool:
        """Whether the decoder reads the output of a refined network."""
        return False

    @property
    def uses_udp(self) -> bool:
        """Whether coordinates follow unbiased data processing (UDP)."""
        return False

    def _describe_input(self) -> str:
        return f"input {self.preprocessing.input_size}"
