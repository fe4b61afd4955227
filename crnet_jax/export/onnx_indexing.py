"""ONNX rules for indexing. XLA's gather and scatter become indices into the flattened operand."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import GatherScatterMode

from crnet_jax.export.onnx_graph import GraphBuilder, UnsupportedOperationError, Value


class _DimensionNumbers(NamedTuple):
    """The fields of `jax.lax.GatherDimensionNumbers`, and in the same order those of a scatter."""

    offset_dims: Sequence[int]
    collapsed_slice_dims: Sequence[int]
    start_index_map: Sequence[int]
    operand_batching_dims: Sequence[int]
    start_indices_batching_dims: Sequence[int]

    def get_window_axes(self, operand_rank: int) -> list[int]:
        """Return the operand axis that corresponds to each of `offset_dims`."""
        removed_axes = {*self.collapsed_slice_dims, *self.operand_batching_dims}
        return [axis for axis in range(operand_rank) if axis not in removed_axes]

    def compute_flat_indices(
        self, start_indices: jax.Array, operand_shape: Sequence[int], slice_sizes: Sequence[int]
    ) -> tuple[jax.Array, jax.Array]:
        """Compute the index in the flattened operand of each element of each slice.

        Returns:
            The indices, in the shape of the gather's output, after clamping each slice to the
            operand; and a mask that broadcasts to them, true where the slice was in bounds.
        """
        rank = len(operand_shape)
        indexed_axes = list(self.start_index_map)
        strides = [math.prod(operand_shape[axis + 1 :]) for axis in range(rank)]
        max_starts = jnp.array([operand_shape[axis] - slice_sizes[axis] for axis in indexed_axes])
        clamped_starts = start_indices.astype(int).clip(0, max_starts)
        indices = (clamped_starts * jnp.array([strides[axis] for axis in indexed_axes])).sum(
            axis=-1
        )
        for axis, index_axis in zip(
            self.operand_batching_dims, self.start_indices_batching_dims, strict=True
        ):
            indices += jax.lax.broadcasted_iota(int, indices.shape, index_axis) * strides[axis]
        indices = jnp.expand_dims(indices, self.offset_dims)
        for output_axis, axis in zip(self.offset_dims, self.get_window_axes(rank), strict=True):
            offsets = jnp.arange(slice_sizes[axis]) * strides[axis]
            indices += jnp.expand_dims(offsets, tuple(range(1, indices.ndim - output_axis)))
        is_in_bounds = (clamped_starts == start_indices).all(axis=-1)
        return indices, jnp.expand_dims(is_in_bounds, self.offset_dims)


def convert_gather(
    builder: GraphBuilder,
    x: Value,
    start_indices: Value,
    *,
    dimension_numbers: Any,
    slice_sizes: Sequence[int],
    mode: GatherScatterMode,
    fill_value: Any,
    **_: Any,
) -> str:
    """Convert `gather`. Out-of-bounds slices are filled or clamped, according to `mode`."""
    dims = _DimensionNumbers(*dimension_numbers)
    should_fill = mode == GatherScatterMode.FILL_OR_DROP
    if not should_fill and _is_take(dims, x.shape, start_indices.shape, slice_sizes):
        # This form needs no index for each element of a large feature map.
        (axis,) = dims.start_index_map
        (indices,) = builder.add_function(
            lambda starts: starts[..., 0].clip(0, x.shape[axis] - 1), start_indices
        )
        return builder.add_node("Gather", x, indices, axis=axis)
    indices, is_in_bounds = builder.add_function(
        lambda starts: dims.compute_flat_indices(starts, x.shape, slice_sizes), start_indices
    )
    gathered = builder.add_node("Gather", builder.add_reshape(x, [-1]), indices)
    if should_fill:
        return _add_where(
            builder, is_in_bounds, gathered, builder.add_constant(fill_value, x.dtype)
        )
    return gathered


def convert_scatter(
    builder: GraphBuilder,
    x: Value,
    start_indices: Value,
    updates: Value,
    *,
    reduction: str,
    dimension_numbers: Any,
    mode: GatherScatterMode,
    **_: Any,
) -> str:
    """Convert a scatter primitive to `ScatterElements` with the attribute `reduction`.

    Unless `mode` is `CLIP`, out-of-bounds updates go to an extra element, which is then removed.
    """
    dims = _DimensionNumbers(*dimension_numbers)
    element_count = math.prod(x.shape)
    slice_sizes = [1] * len(x.shape)
    for axis, update_axis in zip(dims.get_window_axes(len(x.shape)), dims.offset_dims, strict=True):
        slice_sizes[axis] = updates.shape[update_axis]

    def flatten_inputs(
        x: jax.Array, start_indices: jax.Array, updates: jax.Array
    ) -> tuple[jax.Array, ...]:
        indices, is_in_bounds = dims.compute_flat_indices(start_indices, x.shape, slice_sizes)
        if mode != GatherScatterMode.CLIP:
            indices = jnp.where(is_in_bounds, indices, element_count)
        return jnp.append(x, jnp.zeros(1, x.dtype)), indices.ravel(), updates.ravel()

    flat_inputs = builder.add_function(flatten_inputs, x, start_indices, updates)
    scattered = builder.add_node("ScatterElements", *flat_inputs, reduction=reduction)
    return builder.add_reshape(builder.add_node("Slice", scattered, [0], [element_count]), x.shape)


def convert_dynamic_slice(
    builder: GraphBuilder, x: Value, *start_indices: Value, slice_sizes: Sequence[int]
) -> str:
    """Convert `dynamic_slice`, which clamps the slice to the operand."""

    def compute_bounds(*start_indices: jax.Array) -> tuple[jax.Array, jax.Array]:
        sizes = jnp.array(slice_sizes)
        starts = jnp.stack(start_indices).clip(0, jnp.array(x.shape) - sizes)
        return starts, starts + sizes

    return builder.add_node("Slice", x, *builder.add_function(compute_bounds, *start_indices))


def convert_select(builder: GraphBuilder, selector: Value, *cases: Value) -> str:
    """Convert `select_n` with a boolean `selector` and two cases."""
    if selector.dtype != bool or len(cases) != 2:
        raise UnsupportedOperationError(
            f"select_n with {len(cases)} cases and a selector of dtype {selector.dtype}"
        )
    on_false, on_true = cases
    return _add_where(builder, selector, on_true, on_false)


def _is_take(
    dims: _DimensionNumbers,
    operand_shape: Sequence[int],
    indices_shape: Sequence[int],
    slice_sizes: Sequence[int],
) -> bool:
    """Return whether the gather equals `jnp.take` along one axis."""
    if len(dims.start_index_map) != 1 or dims.operand_batching_dims:
        return False
    if dims.collapsed_slice_dims != dims.start_index_map:
        return False
    (indexed_axis,) = dims.start_index_map
    index_rank = len(indices_shape) - 1  # The last axis is the index vector.
    expected_offset_dims = [
        axis if axis < indexed_axis else axis + index_rank - 1
        for axis in dims.get_window_axes(len(operand_shape))
    ]
    spans_other_axes = math.prod(slice_sizes) * operand_shape[indexed_axis] == math.prod(
        operand_shape
    )
    return spans_other_axes and list(dims.offset_dims) == expected_offset_dims


def _add_where(
    builder: GraphBuilder, condition: Value, on_true: Value | str, on_false: Value
) -> str:
    if on_false.dtype != bool:
        return builder.add_node("Where", condition, on_true, on_false)
    # onnxruntime does not implement `Where` for boolean values.
    return builder.add_node(
        "Or",
        builder.add_node("And", condition, on_true),
        builder.add_node("And", builder.add_node("Not", condition), on_false),
    )
