"""Convolutional and dense layers."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from crnet_jax.layers import initializers
from crnet_jax.layers.normalization import apply_batch_norm
from crnet_jax.layers.operations import convolve, convolve_transposed, get_matmul_precision


def create_dense(features: int, dtype: DTypeLike = jnp.float32, **options: Any) -> nn.Dense:
    """Return an `nn.Dense` that computes in `dtype`. `options` override its other arguments."""
    return nn.Dense(features, **_get_linear_options(dtype) | options)


def create_conv(features: int, kernel_size: int, dtype: DTypeLike, **options: Any) -> nn.Conv:
    """Return a square `nn.Conv` that computes in `dtype`, with `options` as in `create_dense`."""
    return nn.Conv(features, (kernel_size, kernel_size), **_get_linear_options(dtype) | options)


def _get_linear_options(dtype: DTypeLike) -> dict[str, Any]:
    return {
        "dtype": dtype,
        "precision": get_matmul_precision(dtype),
        "kernel_init": initializers.KERNEL,
        "bias_init": initializers.ZEROS,
    }


def apply_output_layer(
    features: jax.Array, heatmap_count: int, tag_count: int = 0, kernel_size: int = 1
) -> jax.Array:
    """Apply a convolution named `head`, as a submodule of the calling module.

    It computes in float32, because bfloat16 rounds the tags 300 and 301 to the same value.

    Args:
        features: (N, H, W, C).
        heatmap_count: the number of heatmap channels.
        tag_count: the number of tag channels, which follow the heatmaps.
        kernel_size: the side of the kernel, which must be odd.

    Returns:
        (N, H, W, heatmap_count + tag_count) float32.
    """
    kernel_init = initializers.create_head_initializer(tag_count)
    head = create_conv(
        heatmap_count + tag_count, kernel_size, jnp.float32, kernel_init=kernel_init, name="head"
    )
    return head(features)


class Kernel(nn.Module):
    """Declares and returns a `kernel` parameter, for layers that implement their convolution."""

    @nn.compact
    def __call__(self, shape: tuple[int, ...]) -> jax.Array:
        return self.param("kernel", initializers.KERNEL, shape)


class ConvBN(nn.Module):
    """Convolution and batch normalization: (N, H, W, C) -> (N, H/stride, W/stride, features)."""

    features: int
    kernel_size: int = 3
    stride: int = 1

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        kernel_shape = (self.kernel_size, self.kernel_size, x.shape[-1], self.features)
        x = convolve(x, Kernel(name="conv")(kernel_shape).astype(x.dtype), self.stride)
        return apply_batch_norm(x, train)


class ConvTransposeBN(nn.Module):
    """4x4 transposed convolution and batch normalization: (N, H, W, C) -> (N, 2H, 2W, features)."""

    features: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        kernel = Kernel(name="conv")((4, 4, x.shape[-1], self.features))
        return apply_batch_norm(convolve_transposed(x, kernel.astype(x.dtype)), train)
