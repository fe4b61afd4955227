"""ONNX rules for convolution, pooling and padding.

ONNX operators take channels first, so each rule transposes its input and its output. onnxruntime
cancels the transposes between consecutive layers.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from crnet_jax.export.onnx_graph import GraphBuilder, UnsupportedOperationError, Value

_MAX_POOLED_AXIS_COUNT = 3  # The limit of onnxruntime.

Padding = Sequence[tuple[int, int]]
"""The (low, high) padding of each axis. A negative amount crops."""


def convert_convolution(
    builder: GraphBuilder,
    x: Value,
    kernel: Value,
    *,
    dimension_numbers: jax.lax.ConvDimensionNumbers,
    window_strides: Sequence[int],
    padding: Padding,
    lhs_dilation: Sequence[int],
    rhs_dilation: Sequence[int],
    feature_group_count: int,
    batch_group_count: int,
    preferred_element_type: Any,
    **_: Any,
) -> str:
    """Convert `conv_general_dilated` to `Conv`, or to `ConvTranspose` if it dilates its input."""
    if batch_group_count != 1:
        raise UnsupportedOperationError(f"a convolution with {batch_group_count=}")
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise UnsupportedOperationError(f"a convolution of dtype {x.dtype}")
    if preferred_element_type is not None and preferred_element_type != x.dtype:
        raise UnsupportedOperationError(f"a {x.dtype} convolution with {preferred_element_type=}")
    if not window_strides:
        raise UnsupportedOperationError("a convolution without spatial axes")

    x = _add_transpose(builder, x, dimension_numbers.lhs_spec)
    kernel = _add_transpose(builder, kernel, dimension_numbers.rhs_spec)
    if max(lhs_dilation) > 1:
        output = _add_transposed_convolution(
            builder,
            x,
            kernel,
            window_strides,
            padding,
            lhs_dilation,
            rhs_dilation,
            feature_group_count,
        )
    else:
        # The `pads` attribute cannot be negative.
        cropping = np.minimum([(0, 0), (0, 0), *padding], 0)
        output = builder.add_node(
            "Conv",
            _add_edge_padding(builder, x, cropping.tolist()),
            kernel,
            strides=window_strides,
            pads=_flatten_padding(np.maximum(padding, 0).tolist()),
            dilations=rhs_dilation,
            group=feature_group_count,
        )
    return builder.add_node(
        "Transpose", output, perm=np.argsort(dimension_numbers.out_spec).tolist()
    )


def convert_reduce_window(
    builder: GraphBuilder,
    x: Value,
    *,
    reduction: str,
    window_dimensions: Sequence[int],
    window_strides: Sequence[int],
    padding: Padding,
    base_dilation: Sequence[int],
    window_dilation: Sequence[int],
) -> Value | str:
    """Convert `reduce_window_sum` or `reduce_window_max`, for `reduction` "sum" or "max"."""
    primitive_name = f"reduce_window_{reduction}"
    axes = range(len(x.shape))
    pooled_axes = [axis for axis in axes if window_dimensions[axis] > 1 or window_strides[axis] > 1]
    other_axes = [axis for axis in axes if axis not in pooled_axes]
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise UnsupportedOperationError(f"{primitive_name} of dtype {x.dtype}")
    if len(pooled_axes) > _MAX_POOLED_AXIS_COUNT:
        raise UnsupportedOperationError(
            f"{primitive_name} over more than {_MAX_POOLED_AXIS_COUNT} axes, with "
            f"{window_dimensions=} and {window_strides=}"
        )
    if reduction == "sum" and max(window_dilation, default=1) > 1:
        # `AveragePool` has no dilation before opset 19.
        raise UnsupportedOperationError(f"{primitive_name} with {window_dilation=}")

    # The `pads` attribute cannot crop, dilate, or pad by as much as the window size.
    padding_config = [
        (low, high, dilation - 1)
        for (low, high), dilation in zip(padding, base_dilation, strict=True)
    ]
    if np.any(padding_config):
        identity = np.array(0 if reduction == "sum" else -np.inf, x.dtype)
        (x,) = builder.add_function(lambda x: jax.lax.pad(x, identity, padding_config), x)
    if not pooled_axes:
        return x

    # The operators take exactly two leading axes that are not pooled.
    permutation = [*other_axes, *pooled_axes]
    x = _add_transpose(builder, x, permutation)
    other_sizes, pooled_sizes = x.shape[: len(other_axes)], x.shape[len(other_axes) :]
    pool_input = x.name
    if len(other_axes) != 2:
        pool_input = builder.add_reshape(x, [1, math.prod(other_sizes), *pooled_sizes])

    kernel_shape = [window_dimensions[axis] for axis in pooled_axes]
    strides = [window_strides[axis] for axis in pooled_axes]
    dilations = [window_dilation[axis] for axis in pooled_axes]
    window_extents = _compute_dilated_sizes(kernel_shape, dilations)
    output_sizes = (pooled_sizes - window_extents) // strides + 1
    if output_sizes.min() < 1:
        raise UnsupportedOperationError(
            f"{primitive_name} with {window_dimensions=}, which exceed the padded input"
        )
    if reduction == "sum":
        mean = builder.add_node(
            "AveragePool", pool_input, kernel_shape=kernel_shape, strides=strides
        )
        output = builder.add_node(
            "Mul", mean, builder.add_constant(math.prod(kernel_shape), x.dtype)
        )
    else:
        output = builder.add_node(
            "MaxPool", pool_input, kernel_shape=kernel_shape, strides=strides, dilations=dilations
        )

    if len(other_axes) != 2:
        output = builder.add_reshape(output, [*other_sizes, *output_sizes])
    return builder.add_node("Transpose", output, perm=np.argsort(permutation).tolist())


def convert_pad(
    builder: GraphBuilder,
    x: Value,
    padding_value: Value,
    *,
    padding_config: Sequence[tuple[int, int, int]],
) -> Value | str:
    """Convert `pad`, whose `padding_config` is the (low, high, interior) padding of each axis."""
    for axis, (_, _, interior) in enumerate(padding_config):
        if interior and x.shape[axis] > 1:
            x = _add_interior_padding(builder, x, padding_value, axis, interior)
    edge_padding = [(low, high) for low, high, _ in padding_config]
    return _add_edge_padding(builder, x, edge_padding, padding_value)


def _add_transposed_convolution(
    builder: GraphBuilder,
    x: Value,
    kernel: Value,
    window_strides: Sequence[int],
    padding: Padding,
    lhs_dilation: Sequence[int],
    rhs_dilation: Sequence[int],
    group_count: int,
) -> str:
    """Convolve the dilated `x` (N, C_in, ...) with `kernel` (C_out, C_in / group_count, ...)."""
    output_channel_count, group_channel_count, *kernel_shape = kernel.shape
    spatial_axes = list(range(2, len(x.shape)))

    def transpose_kernel(kernel: jax.Array) -> jax.Array:
        """Return the spatially flipped kernel, of shape (C_in, C_out / group_count, ...)."""
        grouped = kernel.reshape(group_count, -1, group_channel_count, *kernel_shape)
        transposed = grouped.swapaxes(1, 2).reshape(x.shape[1], -1, *kernel_shape)
        return jnp.flip(transposed, spatial_axes)

    (transposed_kernel,) = builder.add_function(transpose_kernel, kernel)
    # Without `pads`, this is the full convolution, which pads each side by `full_padding`.
    full_name = builder.add_node(
        "ConvTranspose",
        x,
        transposed_kernel,
        strides=lhs_dilation,
        dilations=rhs_dilation,
        group=group_count,
    )
    full_padding = _compute_dilated_sizes(kernel_shape, rhs_dilation) - 1
    full_sizes = _compute_dilated_sizes(x.shape[2:], lhs_dilation) + full_padding
    full_output = Value(full_name, (x.shape[0], output_channel_count, *full_sizes), x.dtype)

    # Less padding crops that output. More padding adds windows that contain only zeros.
    extra_padding = np.subtract(padding, full_padding[:, None])
    output = _add_edge_padding(builder, full_output, [(0, 0), (0, 0), *extra_padding.tolist()])
    if max(window_strides) == 1:
        return output.name
    starts = [0] * len(spatial_axes)
    return builder.add_node(
        "Slice", output, starts, list(output.shape[2:]), spatial_axes, list(window_strides)
    )


def _add_edge_padding(
    builder: GraphBuilder, x: Value, padding: Padding, padding_value: Value | None = None
) -> Value:
    """Pad each axis of `x` with the scalar `padding_value`, which is 0 by default."""
    if not np.any(padding):
        return x
    if padding_value is None:
        padding_value = builder.add_constant(0, x.dtype)
    shape = tuple(size + low + high for size, (low, high) in zip(x.shape, padding, strict=True))
    name = builder.add_node("Pad", x, _flatten_padding(padding), padding_value)
    return Value(name, shape, x.dtype)


def _add_interior_padding(
    builder: GraphBuilder, x: Value, padding_value: Value, axis: int, count: int
) -> Value:
    """Insert `count` copies of `padding_value` between adjacent elements along `axis`."""

    def interleave_padding(x: jax.Array, padding_value: jax.Array) -> jax.Array:
        padding_config = [(0, 0, 0)] * (x.ndim + 1)
        padding_config[axis + 1] = 0, count, 0
        padded = jax.lax.pad(jnp.expand_dims(x, axis + 1), padding_value, padding_config)
        merged = jax.lax.collapse(padded, axis, axis + 2)
        return jax.lax.slice_in_dim(merged, 0, -count, axis=axis)

    return builder.add_function(interleave_padding, x, padding_value)[0]


def _add_transpose(builder: GraphBuilder, x: Value, permutation: Sequence[int]) -> Value:
    shape = tuple(x.shape[axis] for axis in permutation)
    return Value(builder.add_node("Transpose", x, perm=permutation), shape, x.dtype)


def _compute_dilated_sizes(sizes: Sequence[int], dilations: Sequence[int]) -> np.ndarray:
    return (np.array(sizes) - 1) * dilations + 1


def _flatten_padding(padding: Padding) -> list[int]:
    """Return `padding` in the order of ONNX: all low amounts, then all high amounts."""
    return [low for low, _ in padding] + [high for _, high in padding]
