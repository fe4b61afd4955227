"""Resizes an image as DETR's image processor does, and pads it to one of a few shapes."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from PIL import Image

from crnet_jax.config import Preprocessing
from crnet_jax.config.model import MAX_INPUT_SIZE
from crnet_jax.detection.detr_config import UnsupportedCheckpointError, convert_settings
from crnet_jax.detection.folded_resnet import OUTPUT_STRIDE
from crnet_jax.geometry import Shape
from crnet_jax.inference.batching import NetworkInput
from crnet_jax.runtime import round_up_to_multiple

type _Length = Annotated[int, msgspec.Meta(ge=OUTPUT_STRIDE, le=MAX_INPUT_SIZE)]

# Square, 4:3 and 3:2, with a margin for photographs that were cropped or rounded.
_PADDED_ASPECT_RATIOS = 1, 1.35, 1.51


@dataclass(frozen=True)
class EdgeResize:
    """Scales the short side to `shortest_edge`, unless the long one would exceed `longest_edge`."""

    shortest_edge: _Length
    longest_edge: _Length

    def compute_content_shape(self, shape: Shape) -> Shape:
        """Return the height and width to which an image of `shape` is resized."""
        short_side, long_side = sorted(shape)
        target: float = self.shortest_edge
        if long_side / short_side * target > self.longest_edge:
            target = self.longest_edge * short_side / long_side
        if round(target) == short_side:
            return shape
        sides = round(target), int(target * long_side / short_side)
        return sides if shape[0] <= shape[1] else sides[::-1]

    def compute_padded_shape(self, content_shape: Shape) -> Shape:
        """Return the smallest of at most 7 shapes that contains `content_shape`."""
        lengths = [int(ratio * self.shortest_edge) for ratio in _PADDED_ASPECT_RATIOS]
        lengths = [length for length in lengths if length < self.longest_edge]
        padded_lengths = [_round_up(length) for length in (*lengths, self.longest_edge)]
        height, width = (
            next((length for length in padded_lengths if length >= side), _round_up(side))
            for side in content_shape
        )
        return height, width


@dataclass(frozen=True)
class FitResize:
    """Scales an image to the largest size that fits in `max_height` by `max_width`."""

    max_height: _Length
    max_width: _Length

    def compute_content_shape(self, shape: Shape) -> Shape:
        """Return the height and width to which an image of `shape` is resized."""
        scale = min(self.max_height / shape[0], self.max_width / shape[1])
        return int(shape[0] * scale), int(shape[1] * scale)

    def compute_padded_shape(self, content_shape: Shape) -> Shape:
        """Return the one shape of all inputs."""
        return _round_up(self.max_height), _round_up(self.max_width)


@dataclass(frozen=True)
class FixedResize:
    """Stretches an image to `height` by `width`."""

    height: _Length
    width: _Length

    def compute_content_shape(self, shape: Shape) -> Shape:
        """Return the height and width to which every image is resized."""
        return self.height, self.width

    def compute_padded_shape(self, content_shape: Shape) -> Shape:
        """Return the one shape of all inputs."""
        return _round_up(self.height), _round_up(self.width)


type Resize = EdgeResize | FitResize | FixedResize


@dataclass(frozen=True)
class DetrPreprocessing:
    """The settings of a checkpoint's image processor."""

    resize: Resize
    resampling: Image.Resampling
    normalization: Preprocessing

    def create_input(self, image: np.ndarray) -> NetworkInput:
        """Resize and pad an RGB uint8 `image` (H, W, 3). The result depends on no other image."""
        height, width = self.resize.compute_content_shape((image.shape[0], image.shape[1]))
        pixels = np.zeros((*self.resize.compute_padded_shape((height, width)), 3), np.uint8)
        resized_image = Image.fromarray(image).resize((width, height), self.resampling)
        pixels[:height, :width] = np.asarray(resized_image)
        return NetworkInput(pixels, np.array([height, width], np.float32))


# The file may omit the values that equal transformers' defaults, which this class repeats.
@dataclass(frozen=True)
class _ProcessorFile:
    image_processor_type: (
        Literal["DetrImageProcessor", "DetrImageProcessorFast", "DetrImageProcessorPil"] | None
    ) = None
    size: int | dict[str, int | None] = 800
    max_size: int | None = 1333  # applies if `size` is a number
    resample: Literal[2, 3] = 2  # Pillow's bilinear and bicubic filters
    pad_size: None = None
    do_resize: bool = True
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    do_normalize: bool = True
    image_mean: tuple[float, float, float] = Preprocessing.mean
    image_std: tuple[float, float, float] = Preprocessing.std


def parse_detr_preprocessing(content: dict[str, Any]) -> DetrPreprocessing:
    """Return the settings in the `content` of a preprocessor_config.json.

    Raises:
        UnsupportedCheckpointError: if one of them is not implemented.
    """
    file = convert_settings(content, _ProcessorFile)
    if not (file.do_resize and file.do_rescale and np.isclose(file.rescale_factor, 1 / 255)):
        raise UnsupportedCheckpointError(
            f"the image processor has do_resize={file.do_resize}, do_rescale={file.do_rescale} and "
            f"rescale_factor={file.rescale_factor}, not True, True and 1/255"
        )
    normalization = Preprocessing(mean=(0, 0, 0), std=(1, 1, 1))
    if file.do_normalize:
        normalization = Preprocessing(mean=file.image_mean, std=file.image_std)
    return DetrPreprocessing(_parse_resize(file), Image.Resampling(file.resample), normalization)


def _parse_resize(file: _ProcessorFile) -> Resize:
    size = file.size
    if isinstance(size, int):
        size = {"shortest_edge": size, "longest_edge": file.max_size}
    if size.get("shortest_edge"):
        return convert_settings(size, EdgeResize)
    if size.get("max_height"):
        return convert_settings(size, FitResize)
    return convert_settings(size, FixedResize)


def _round_up(length: int) -> int:
    return round_up_to_multiple(length, OUTPUT_STRIDE)
