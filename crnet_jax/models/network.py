"""Combines a model's backbone and head."""

from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from crnet_jax.config import ModelConfig
from crnet_jax.errors import check_input
from crnet_jax.methods.base import PoseMethod, create_method


class PoseNetwork(nn.Module):
    """Normalized images (N, H, W, 3) -> the outputs of the method's head."""

    method: PoseMethod
    dtype: DTypeLike = jnp.float32
    remat: bool = False

    def setup(self) -> None:
        # The attribute's name is `BACKBONE_SCOPE`. The head's variables are at the top level.
        self.trunk = self.method.config.backbone.build_module(self.dtype, self.remat)
        self.pose_head = self.method.build_head(self.dtype, self.remat)
        nn.share_scope(self, self.pose_head)

    def __call__(self, images: jax.Array, train: bool = False) -> Any:
        _check_images(images, self.method.config)
        features = self.trunk(images.astype(self.dtype), train)
        _check_features(features, images, self.method.config)
        return self.pose_head(features, train)


def build_network(
    config: ModelConfig, dtype: DTypeLike = jnp.float32, remat: bool = False
) -> PoseNetwork:
    """Return the network of `config`, with `dtype` and `remat` as in `Backbone.build_module`."""
    return PoseNetwork(create_method(config), dtype, remat)


def _check_images(images: jax.Array, config: ModelConfig) -> None:
    multiple = config.size_multiple
    check_input(
        images.ndim == 4
        and images.shape[3] == 3
        and images.shape[1] % multiple == images.shape[2] % multiple == 0,
        "the network's input must be (batch, height, width, 3) with sides that are multiples of "
        f"{multiple}, got {images.shape}",
    )


def _check_features(features: Sequence[jax.Array], images: jax.Array, config: ModelConfig) -> None:
    batch_size, height, width, _ = images.shape
    expected = [
        (batch_size, height // stride, width // stride, channels)
        for channels, stride in config.backbone.feature_info
    ]
    actual = jax.tree.map(jnp.shape, list(features) if isinstance(features, tuple) else features)
    check_input(
        actual == expected,
        f"by the feature_info of {type(config.backbone).__name__}, its module must return a list "
        f"of maps with the shapes {expected} for an input of {images.shape}, got {actual}",
    )
