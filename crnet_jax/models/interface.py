"""The inputs and outputs that all networks share."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from crnet_jax.config import Preprocessing

BACKBONE_SCOPE = "trunk"
"""The name of the backbone's module in stored variable paths."""

Variables = dict[str, Any]
"""Flax's nested `params`, and `batch_stats` if the network has any."""

Metrics = dict[str, jax.Array]
"""Scalars by name. Training minimizes `loss`."""


class NetworkOutputs(NamedTuple):
    """The float32 maps of a network for N images and K keypoints."""

    heatmaps: tuple[jax.Array, ...]  # each (N, H / stride, W / stride, K), coarse to fine
    tags: jax.Array | None = None  # (N, H/4, W/4, K)


class PoseArrays(NamedTuple):
    """An image's poses in P slots, in descending order of score. Empty slots have a score of 0."""

    keypoints: jax.Array  # (P, K, 2): x, y
    keypoint_scores: jax.Array  # (P, K)
    scores: jax.Array  # (P,)


def normalize_images(images: ArrayLike, preprocessing: Preprocessing) -> jax.Array:
    """Convert RGB values in [0, 255], of shape (..., 3), to the network's float32 input."""
    scaled = jnp.asarray(images, jnp.float32) / 255
    if preprocessing.channel_order == "bgr":
        scaled = scaled[..., ::-1]
    return (scaled - jnp.array(preprocessing.mean)) / jnp.array(preprocessing.std)


def split_variable_path(path: str) -> tuple[bool, str]:
    """Return whether a variable is the backbone's, and its path within the backbone or the head.

    For example, `params/trunk/stem/conv1/bn/scale` gives `(True, "stem/conv1/bn/scale")`.
    """
    _collection, _, module_path = path.partition("/")
    prefix = f"{BACKBONE_SCOPE}/"
    return module_path.startswith(prefix), module_path.removeprefix(prefix)
