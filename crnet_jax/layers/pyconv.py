"""Pyramidal convolution (Duta et al., 2020), with the configuration of PyConvHGResNet."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from crnet_jax.layers.convolution import ConvBN, Kernel
from crnet_jax.layers.normalization import apply_batch_norm
from crnet_jax.layers.operations import convolve, get_matmul_precision


class Level(NamedTuple):
    """One grouped convolution of a pyramidal convolution."""

    kernel_size: int
    channel_fraction: float
    """The fraction of the pyramid's output channels that this level computes."""
    group_count: int


_REFERENCE_STEM_WIDTH = 64
STAGE_LEVELS = (
    (Level(3, 1 / 4, 32), Level(5, 1 / 4, 32), Level(7, 1 / 4, 32), Level(9, 1 / 4, 32)),
    (Level(3, 1 / 4, 32), Level(5, 1 / 4, 64), Level(7, 1 / 2, 64)),
    (Level(3, 1 / 2, 32), Level(5, 1 / 2, 64)),
    (Level(3, 1, 32),),
)
"""The levels of each stage at a stem width of 64. The group counts scale with the stem width."""


def apply_pyconv_branch(
    x: jax.Array, stage: int, stem_width: int, train: bool, stride: int
) -> jax.Array:
    """Apply the residual branch of a PyConv bottleneck, as submodules of the calling module.

    Args:
        x: (N, H, W, C).
        stage: the index of the backbone's stage, from 0 to 3.
        stem_width: the channels of the backbone's stem.
        train: whether batch normalization is in training mode.
        stride: the stride of the pyramidal convolution.

    Returns:
        (N, H / stride, W / stride, 4 * stem_width * 2**stage).
    """
    hidden_features = 2 * stem_width * 2**stage
    levels = tuple(
        level._replace(group_count=level.group_count * stem_width // _REFERENCE_STEM_WIDTH)
        for level in STAGE_LEVELS[stage]
    )
    y = nn.relu(ConvBN(hidden_features, kernel_size=1, name="conv1")(x, train))
    y = nn.relu(PyConvBN(levels, stride, name="conv2")(y, train))
    return ConvBN(2 * hidden_features, kernel_size=1, name="conv3")(y, train)


class PyConvBN(nn.Module):
    """Pyramidal convolution and batch normalization: (N, H, W, C) -> (N, H/stride, W/stride, C)."""

    levels: tuple[Level, ...]
    stride: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        channels = x.shape[-1]
        kernels = []
        for number, (size, channel_fraction, group_count) in enumerate(self.levels, start=1):
            name = f"level{number}" if len(self.levels) > 1 else "conv"
            shape = size, size, channels // group_count, int(channel_fraction * channels)
            kernels.append(Kernel(name=name)(shape).astype(x.dtype))
        y = jax.lax.platform_dependent(
            x,
            kernels,
            cpu=lambda x, kernels: convolve_pyramid_tiled(x, kernels, self.stride),
            default=lambda x, kernels: convolve_pyramid(x, kernels, self.stride),
        )
        return apply_batch_norm(y, train)


def convolve_pyramid(x: jax.Array, kernels: list[jax.Array], stride: int) -> jax.Array:
    """Apply a grouped convolution for each level, and concatenate the results along the channels.

    Args:
        x: (N, H, W, C).
        kernels: for each level, (size, size, C / group_count, output channels).
        stride: the stride of every level.

    Returns:
        (N, H / stride, W / stride, the sum of the output channels).
    """
    return jnp.concatenate([convolve(x, kernel, stride) for kernel in kernels], axis=-1)


def convolve_pyramid_tiled(x: jax.Array, kernels: list[jax.Array], stride: int) -> jax.Array:
    """Compute `convolve_pyramid` for the CPU, where a grouped convolution's gradient takes seconds.

    A group has too few channels for an efficient dense convolution, and one block-diagonal kernel
    over all groups has 32 times the cost. Space-to-depth therefore moves each square tile of pixels
    into the channels, where all levels of one group form a single dense 3x3 convolution.
    """
    batch_size, height, width, channels = x.shape
    group_channels = max(kernel.shape[2] for kernel in kernels)
    group_count = channels // group_channels
    radius = max(len(kernel) for kernel in kernels) // 2
    tile_size = max(1 << (radius - 1).bit_length(), stride)  # a power of 2, at least `radius`
    output_tile_size = tile_size // stride
    row_count, column_count = height // tile_size, width // tile_size

    merged_kernels = jnp.concatenate(
        [_split_kernel_by_group(kernel, group_count, group_channels, radius) for kernel in kernels],
        axis=-1,
    )
    # Along one axis: whether a tap connects a pixel of a neighboring tile to an output pixel.
    tile_offset, input_pixel, output_pixel, tap = np.ogrid[
        -1:2, :tile_size, :output_tile_size, -radius : radius + 1
    ]
    is_connected = tile_offset * tile_size + input_pixel == output_pixel * stride + tap
    selector = is_connected.astype(x.dtype)
    tile_kernels = jnp.einsum(
        "apuy,bqvx,gyxio->gabpqiuvo",
        selector,
        selector,
        merged_kernels,
        precision=get_matmul_precision(x.dtype),
    )
    tile_kernels = tile_kernels.reshape(group_count, 3, 3, tile_size**2 * group_channels, -1)

    grid_shape = group_count, batch_size, row_count, column_count
    tiles = x.reshape(
        batch_size, row_count, tile_size, column_count, tile_size, group_count, group_channels
    )
    tiles = tiles.transpose(5, 0, 1, 3, 2, 4, 6).reshape(*grid_shape, -1)
    y = _convolve_groups(tiles, tile_kernels)

    # Depth-to-space, then reorder the channels from (group, level) to (level, group).
    y = y.reshape(*grid_shape, output_tile_size, output_tile_size, -1)
    y = y.transpose(1, 2, 4, 3, 5, 0, 6)
    y = y.reshape(batch_size, row_count * output_tile_size, -1, group_count, y.shape[-1])
    level_ends = np.cumsum([kernel.shape[3] // group_count for kernel in kernels])
    levels = jnp.split(y, level_ends[:-1].tolist(), axis=-1)
    return jnp.concatenate([level.reshape(*y.shape[:3], -1) for level in levels], axis=-1)


@jax.custom_vjp
def _convolve_groups(x: jax.Array, kernels: jax.Array) -> jax.Array:
    """Convolve `x` (G, N, H, W, C) with `kernels` (G, 3, 3, C, F), into (G, N, H, W, F)."""
    return jax.lax.map(lambda group: convolve(*group), (x, kernels))


def _compute_group_conv_vjp(
    inputs: tuple[jax.Array, jax.Array], output_gradients: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Compute both gradients as NHWC convolutions. In a loop, XLA is slow for other layouts."""

    def compute_gradients(group: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        x, kernel, dy = group
        dx = convolve(dy, kernel[::-1, ::-1].swapaxes(2, 3))
        dkernel = convolve(x.swapaxes(0, 3), dy.transpose(1, 2, 0, 3), padding=1)
        return dx, dkernel.transpose(1, 2, 0, 3)

    return jax.lax.map(compute_gradients, (*inputs, output_gradients))


_convolve_groups.defvjp(
    lambda *inputs: (_convolve_groups(*inputs), inputs), _compute_group_conv_vjp
)


def _split_kernel_by_group(
    kernel: jax.Array, group_count: int, group_channels: int, radius: int
) -> jax.Array:
    """Return a level's kernel as (group_count, S, S, group_channels, output channels of a group).

    It is zero-padded to S = 2 * radius + 1. If the level has more than `group_count` groups, the
    subgroups of each group form a block-diagonal matrix.
    """
    size = len(kernel)
    subgroup_count = group_channels // kernel.shape[2]
    subgroups = kernel.reshape(size, size, kernel.shape[2], group_count, subgroup_count, -1)
    identity = np.eye(subgroup_count, dtype=kernel.dtype)
    blocks = jnp.einsum(
        "yxigfo,fe->gyxeifo", subgroups, identity, precision=get_matmul_precision(kernel.dtype)
    )
    blocks = blocks.reshape(group_count, size, size, group_channels, -1)
    padding = radius - size // 2
    return jnp.pad(blocks, ((0, 0), (padding, padding), (padding, padding), (0, 0), (0, 0)))
