"""The image reference and settings that `Poses.draw` needs."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np

from crnet_jax.config import ModelConfig
from crnet_jax.geometry import Shape
from crnet_jax.io.images import ImageLike, encode_image, read_image
from crnet_jax.structures.skeleton import Skeleton

_MAX_THUMBNAIL_SIZE = 480
_PLACEHOLDER_GRAY_LEVEL = 48


@dataclass(frozen=True)
class RenderContext:
    """The information needed to draw the poses of one image.

    It holds no full-resolution pixels, because users keep the poses of thousands of images.
    """

    shape: Shape
    """The height and width of the image."""
    skeleton: Skeleton
    min_score: float
    """The default score threshold for drawing."""
    file: str | None = None
    """The absolute path of the image, if it was read from a file."""
    thumbnail: bytes | None = None
    """A downscaled JPEG of an image that was not read from a file."""

    @classmethod
    def from_input(
        cls, source: ImageLike, image: np.ndarray, config: ModelConfig, store_thumbnail: bool
    ) -> RenderContext:
        """Create the context of an estimator's input.

        Args:
            source: the input as the user passed it. If it is a path, the path is stored.
            image: the (H, W, 3) RGB uint8 pixels of `source`.
            config: gives the skeleton and the default score threshold.
            store_thumbnail: whether to store a thumbnail if `source` is not a path.
        """
        context = cls((image.shape[0], image.shape[1]), config.skeleton, config.min_drawn_score)
        if isinstance(source, str | os.PathLike):
            return replace(context, file=str(Path(source).absolute()))
        if store_thumbnail:
            return replace(context, thumbnail=encode_image(image, "JPEG", _MAX_THUMBNAIL_SIZE))
        return context

    def load_image(self) -> np.ndarray:
        """Return the (H, W, 3) RGB uint8 background for drawing.

        It is the file if that still exists, else the upscaled thumbnail, else uniform gray.
        """
        if self.file and Path(self.file).is_file():
            return read_image(self.file)
        if self.thumbnail:
            thumbnail = cv2.imdecode(np.frombuffer(self.thumbnail, np.uint8), cv2.IMREAD_COLOR_RGB)
            return cv2.resize(np.asarray(thumbnail), self.shape[::-1])
        return np.full((*self.shape, 3), _PLACEHOLDER_GRAY_LEVEL, np.uint8)
