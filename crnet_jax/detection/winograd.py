"""3x3 convolution by Winograd's F(4x4, 3x3) algorithm (Lavin and Gray, 2016), for the CPU.

Each 4x4 tile of the output needs 36 products per pair of channels, instead of 144.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

_OUTPUT_TILE_SIZE = 4
_INPUT_TILE_SIZE = 6

_INPUT_TRANSFORM = (
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
_KERNEL_TRANSFORM = (
    np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
)
_OUTPUT_TRANSFORM = (
    (1, 1, 1, 1, 1, 0),
    (0, 1, -1, 2, -2, 0),
    (0, 1, 1, 4, 4, 0),
    (0, 1, -1, 8, -8, 1),
)


def transform_kernel(kernel: np.ndarray) -> np.ndarray:
    """Convert `kernel` (3, 3, C, F) to the (36, C, F) float32 form for `convolve_winograd`."""
    transform = np.kron(_KERNEL_TRANSFORM, _KERNEL_TRANSFORM).astype(np.float32)
    return (transform @ kernel.reshape(9, -1)).reshape(-1, *kernel.shape[2:])


def convolve_winograd(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Apply a 3x3 convolution with stride 1 and padding 1.

    Args:
        x: (N, H, W, C) float32. The transforms amplify rounding errors too much for bfloat16.
        kernel: (36, C, F), from `transform_kernel`.

    Returns:
        (N, H, W, F).
    """
    batch_size, height, width, channels = x.shape
    extra_rows, extra_columns = -height % _OUTPUT_TILE_SIZE, -width % _OUTPUT_TILE_SIZE
    x = jnp.pad(x, ((0, 0), (1, 1 + extra_rows), (1, 1 + extra_columns), (0, 0)))
    # Without the barriers, XLA would recompute each pass for every term of the next one.
    for axis in (-3, -2):
        tile_elements = _slice_tiles(jax.lax.optimization_barrier(x), axis)
        x = jnp.stack(_apply_transform(_INPUT_TRANSFORM, tile_elements), axis=axis + 3)
    # x is (6, 6, N, tile rows, tile columns, C).
    products = jnp.matmul(x.reshape(len(kernel), -1, channels), kernel)
    y = products.reshape(*x.shape[:-1], -1)
    y = jnp.stack(_apply_transform(_OUTPUT_TRANSFORM, jnp.unstack(y, axis=1)), axis=4)
    y = jax.lax.optimization_barrier(y)
    y = jnp.stack(_apply_transform(_OUTPUT_TRANSFORM, jnp.unstack(y)), axis=2)
    y = y.reshape(batch_size, height + extra_rows, width + extra_columns, -1)
    return y[:, :height, :width]


def _slice_tiles(x: jax.Array, axis: int) -> list[jax.Array]:
    """Return element i of every overlapping input tile along `axis`, for each i from 0 to 5."""
    span = x.shape[axis] - _INPUT_TILE_SIZE + 1
    return [
        jax.lax.slice_in_dim(x, offset, offset + span, _OUTPUT_TILE_SIZE, axis)
        for offset in range(_INPUT_TILE_SIZE)
    ]


def _apply_transform(
    matrix: Sequence[Sequence[int]], arrays: Sequence[jax.Array]
) -> list[jax.Array]:
    """Return the linear combination of `arrays` for each row of `matrix`, without zero terms."""
    combinations = []
    for row in matrix:
        first, *others = (weight * x for weight, x in zip(row, arrays, strict=True) if weight)
        combinations.append(sum(others, first))
    return combinations
