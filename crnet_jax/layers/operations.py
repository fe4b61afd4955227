"""Convolution, pooling and resizing of NHWC arrays, aligned as in PyTorch and optimized for XLA."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike


def get_matmul_precision(dtype: DTypeLike) -> jax.lax.Precision | None:
    """Return the `precision` at which a product of `dtype` operands is computed in `dtype`.

    At the default precision, a TPU rounds float32 operands to bfloat16 and an NVIDIA GPU to TF32.
    """
    return jax.lax.Precision.HIGHEST if jnp.dtype(dtype) == jnp.float32 else None


def convolve(
    x: jax.Array, kernel: jax.Array, stride: int = 1, padding: int | None = None
) -> jax.Array:
    """Apply a 2D convolution, which is grouped if `kernel` has fewer input channels than `x`.

    Args:
        x: (N, H, W, C).
        kernel: (size, size, C / group_count, output channels).
        stride: the stride on both axes.
        padding: the zero padding on each side. The default is (size - 1) // 2, which pretrained
            weights require; XLA's "SAME" is asymmetric for a strided convolution.

    Returns:
        (N, H', W', output channels).
    """
    if padding is None:
        padding = (len(kernel) - 1) // 2
    precision = get_matmul_precision(x.dtype)
    if kernel.shape[:3] == (1, 1, x.shape[-1]) and padding == 0:  # faster as a matrix product
        x = x[:, ::stride, ::stride]
        rows = jnp.matmul(x.reshape(-1, x.shape[-1]), kernel[0, 0], precision=precision)
        return rows.reshape(*x.shape[:3], -1)
    return jax.lax.conv_general_dilated(
        x,
        kernel,
        (stride, stride),
        [(padding, padding)] * 2,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=x.shape[-1] // kernel.shape[2],
        precision=precision,
    )


@jax.custom_vjp
def convolve_transposed(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Apply a 4x4 transposed convolution with stride 2 and padding 1.

    It runs as a 2x2 convolution followed by depth-to-space. This skips the 75% of the products
    that the input-dilated form computes with inserted zeros.

    Args:
        x: (N, H, W, C).
        kernel: (4, 4, C, output channels). Input index i contributes to output index 2i + tap - 1.

    Returns:
        (N, 2H, 2W, output channels).
    """
    batch_size, height, width, channels = x.shape
    features = kernel.shape[-1]
    # Split each kernel axis of length 4 into (tap, output phase), and move the phases to channels.
    taps = kernel.reshape(2, 2, 2, 2, channels, features)[::-1, :, ::-1]
    taps = taps.transpose(0, 2, 4, 1, 3, 5).reshape(2, 2, channels, 4 * features)
    phases = convolve(x, taps, padding=1).reshape(batch_size, height + 1, width + 1, 2, 2, features)
    y = phases.transpose(0, 1, 3, 2, 4, 5).reshape(batch_size, 2 * height + 2, 2 * width + 2, -1)
    return y[:, 1:-1, 1:-1]


def _compute_transposed_conv_vjp(
    inputs: tuple[jax.Array, jax.Array], dy: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Compute both gradients from the adjoint, which is a strided convolution.

    On the CPU, XLA computes the kernel gradient of the 2x2 form in a naive loop, 100 times slower.
    """
    x, kernel = inputs
    dx, compute_vjp = jax.vjp(lambda kernel: convolve(dy, kernel.swapaxes(2, 3), 2), kernel)
    return dx, compute_vjp(x)[0]


convolve_transposed.defvjp(
    lambda *inputs: (convolve_transposed(*inputs), inputs), _compute_transposed_conv_vjp
)


@jax.custom_jvp
def compute_channel_max(x: jax.Array) -> jax.Array:
    """Return the maximum (...) of `x` (..., C). Its gradient flows only to the first argmax.

    The gradient of `jnp.max` divides by the number of elements that equal the maximum. If XLA
    recomputes `x` for that comparison with different rounding, the count is 0 and the gradient NaN.
    """
    return x.max(axis=-1)


@compute_channel_max.defjvp
def _compute_channel_max_jvp(
    inputs: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    (x,), (dx,) = inputs, tangents
    is_argmax = jnp.arange(x.shape[-1]) == x.argmax(axis=-1, keepdims=True)
    return compute_channel_max(x), jnp.where(is_argmax, dx, 0).sum(axis=-1)


def apply_max_pool(x: jax.Array) -> jax.Array:
    """Apply 3x3 max pooling with stride 2 and padding 1: (N, H, W, C) -> (N, H/2, W/2, C).

    H and W must be even. The axes are pooled separately, because the gradient of `nn.max_pool` is
    slow on the CPU.
    """
    for axis in (2, 1):
        pairs = x.reshape(*x.shape[:axis], -1, 2, *x.shape[axis + 1 :])
        even, odd = jnp.unstack(pairs, axis=axis + 1)
        # The window of output i is odd[i - 1], even[i] and odd[i].
        shift_padding = [(1, -1, 0) if index == axis else (0, 0, 0) for index in range(x.ndim)]
        x = jax.lax.pad(odd, jnp.array(-jnp.inf, x.dtype), shift_padding)
        for candidate in (even, odd):
            x = jnp.where(x >= candidate, x, candidate)  # in a tie, the first gets the gradient
    return x


def resize_bilinear(x: jax.Array, shape: tuple[int, int]) -> jax.Array:
    """Resize `x` (N, H, W, ...) to (N, *shape, ...), as `jax.image.resize` with "linear" does.

    That function multiplies each axis by a dense matrix. Upsampling by 2, which the flip and
    multi-scale tests use, has a fast path that reads only two input cells for each output cell.
    """
    if shape != (2 * x.shape[1], 2 * x.shape[2]):
        return jax.image.resize(x, (x.shape[0], *shape, *x.shape[3:]), "linear")
    for axis in (2, 1):
        output_indices = np.arange(2 * x.shape[axis])
        nearest = output_indices // 2
        neighbor = (nearest + 2 * (output_indices % 2) - 1).clip(0, x.shape[axis] - 1)
        x = 0.75 * x.take(nearest, axis, mode="clip") + 0.25 * x.take(neighbor, axis, mode="clip")
    return x
