"""The inference form of `ResNet`, for large zero-padded images.

Batch normalization is folded into the convolutions. The padding is set to zero again before each
layer that reads neighboring cells, so an image has the same features as it has without padding.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from crnet_jax import runtime
from crnet_jax.backbones.resnet import ResNetConfig
from crnet_jax.detection.winograd import convolve_winograd, transform_kernel
from crnet_jax.layers.normalization import BN_EPSILON
from crnet_jax.layers.operations import apply_max_pool, convolve
from crnet_jax.layers.residual import apply_output_relu
from crnet_jax.models.interface import Variables

OUTPUT_STRIDE = 32

_MIN_WINOGRAD_CHANNELS = 128  # with fewer, the transforms take longer than the products they save


class FoldedConv(NamedTuple):
    """The weights of a `ConvBN`."""

    kernel: jax.Array  # (size, size, C, F), or (36, C, F) for `convolve_winograd`
    bias: jax.Array  # (F,) float32


type FoldedBlock = dict[str, FoldedConv]
"""The layers of a residual block, by their names in `ResidualBlock`."""


class FoldedResNet(NamedTuple):
    """The weights of a `ResNet`."""

    stem: FoldedConv
    stages: list[list[FoldedBlock]]


def fold_resnet(config: ResNetConfig, variables: Variables, dtype: DTypeLike) -> FoldedResNet:
    """Return the weights for `apply_folded_resnet`, as NumPy arrays.

    Args:
        config: a ResNet with basic or bottleneck blocks, and without GC blocks.
        variables: the float32 `params` and `batch_stats` of its module.
        dtype: the dtype to compute in.
    """
    params, statistics = variables["params"], variables["batch_stats"]
    allows_winograd = jnp.dtype(dtype) == jnp.float32 and not runtime.has_accelerator()

    def fold_layer(layer: Variables, layer_statistics: Variables, stride: int) -> FoldedConv:
        norm = layer["bn"] | layer_statistics["bn"]
        multiplier = norm["scale"] / np.sqrt(norm["var"] + BN_EPSILON)
        kernel = np.multiply(layer["conv"]["kernel"], multiplier, order="C")
        size, _, channels, _ = kernel.shape
        if allows_winograd and size == 3 and stride == 1 and channels >= _MIN_WINOGRAD_CHANNELS:
            kernel = transform_kernel(kernel)
        bias = norm["bias"] - norm["mean"] * multiplier
        return FoldedConv(kernel.astype(dtype, copy=False), bias)

    def fold_block(stage: int, index: int) -> FoldedBlock:
        name = f"stage{stage + 1}_block{index}"
        strides = _get_layer_strides(params[name], _get_block_stride(stage, index))
        return {
            layer: fold_layer(params[name][layer], statistics[name][layer], strides[layer])
            for layer in params[name]
        }

    stages = [
        [fold_block(stage, index) for index in range(block_count)]
        for stage, block_count in enumerate(config.depths)
    ]
    return FoldedResNet(fold_layer(params["conv1"], statistics["conv1"], stride=2), stages)


def apply_folded_resnet(
    weights: FoldedResNet, images: jax.Array, content_sizes: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Compute the features of the last stage.

    Args:
        weights: from `fold_resnet`.
        images: (N, H, W, 3) normalized, with any values in the padding at the bottom and right.
            H and W must be multiples of `OUTPUT_STRIDE`.
        content_sizes: (N, 2) int32: each image's height and width without padding.

    Returns:
        The features (N, H/32, W/32, C), and a mask (N, H/32, W/32) that is False in the padding.
    """
    x = _zero_padding(images.astype(weights.stem.kernel.dtype), content_sizes)
    x = jax.nn.relu(_apply_conv(weights.stem, x, stride=2))
    content_sizes = _downsample_sizes(content_sizes, 2)
    x = apply_max_pool(_zero_padding(x, content_sizes))  # after a ReLU, no value is below zero
    content_sizes = _downsample_sizes(content_sizes, 2)
    for stage, blocks in enumerate(weights.stages):
        for index, block in enumerate(blocks):
            x, content_sizes = _apply_block(
                block, x, content_sizes, _get_block_stride(stage, index)
            )
    return x, _create_content_mask(x, content_sizes)


def _get_block_stride(stage: int, index: int) -> int:
    return 2 if stage > 0 and index == 0 else 1


def _get_layer_strides(block: FoldedBlock, stride: int) -> dict[str, int]:
    """Return the stride of each layer. The block's `stride` applies to its first 3x3 layer."""
    first_3x3_layer = "conv2" if "conv3" in block else "conv1"
    return {name: stride if name in (first_3x3_layer, "shortcut") else 1 for name in block}


@functools.partial(jax.jit, static_argnames="stride")  # blocks of equal shapes share one trace
def _apply_block(
    block: FoldedBlock, x: jax.Array, content_sizes: jax.Array, stride: int
) -> tuple[jax.Array, jax.Array]:
    """Return the output of a residual block, and its `content_sizes`."""
    strides = _get_layer_strides(block, stride)
    y = x
    for index, name in enumerate(sorted(block.keys() - {"shortcut"})):
        if index > 0:
            y = jax.nn.relu(y)
        if len(block[name].kernel) > 1:
            y = _zero_padding(y, content_sizes)
        y = _apply_conv(block[name], y, strides[name])
        content_sizes = _downsample_sizes(content_sizes, strides[name])
    if "shortcut" in block:
        x = _apply_conv(block["shortcut"], x, stride)
    return apply_output_relu(x + y), content_sizes


def _apply_conv(layer: FoldedConv, x: jax.Array, stride: int) -> jax.Array:
    kernel, bias = layer
    y = convolve_winograd(x, kernel) if kernel.ndim == 3 else convolve(x, kernel, stride)
    return (y + bias).astype(x.dtype)


def _downsample_sizes(sizes: jax.Array, stride: int) -> jax.Array:
    return (sizes + stride - 1) // stride


def _create_content_mask(x: jax.Array, content_sizes: jax.Array) -> jax.Array:
    """Return (N, H, W) bool for `x` (N, H, W, C), which is False in the padding."""
    is_content_row = jnp.arange(x.shape[1]) < content_sizes[:, :1]
    is_content_column = jnp.arange(x.shape[2]) < content_sizes[:, 1:]
    return is_content_row[:, :, None] & is_content_column[:, None]


def _zero_padding(x: jax.Array, content_sizes: jax.Array) -> jax.Array:
    return jnp.where(_create_content_mask(x, content_sizes)[..., None], x, 0)
