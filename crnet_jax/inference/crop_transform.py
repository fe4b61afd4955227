"""Cropping and resizing in JAX, for compiled functions, which cannot call OpenCV."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from crnet_jax import geometry
from crnet_jax.geometry import Shape


class CropTransform(NamedTuple):
    """The transform of `geometry.create_similarity_matrix` without rotation, in traceable form."""

    center: jax.Array  # (2,): x and y of the crop's center, in image pixels
    zoom: ArrayLike  # crop pixels per image pixel: a scalar, or (2,) for x and y
    shape: Shape  # the crop's height and width
    antialias: bool = True

    def crop_and_resize(self, image: jax.Array) -> jax.Array:
        """Resample `image` (H, W, 3) to a float32 crop (*shape, 3), with 0 outside the image."""
        # JAX's origin is the outer corner of the first pixel, whereas `center` uses its center.
        translation = geometry.get_center(self.shape) + 0.5 - self.zoom * (self.center + 0.5)
        return jax.image.scale_and_translate(
            image.astype(jnp.float32),
            (*self.shape, 3),
            (1, 0),
            jnp.full(2, self.zoom),
            translation,
            "linear",
            self.antialias,
        )

    def to_image(self, points: jax.Array, image_shape: Shape) -> jax.Array:
        """Convert `points` (..., 2) from crop to image coordinates, clipped to `image_shape`."""
        image_points = (points - geometry.get_center(self.shape)) / self.zoom + self.center
        return geometry.clip_to_image(image_points, image_shape)
