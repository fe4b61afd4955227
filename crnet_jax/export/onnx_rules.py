"""The ONNX conversion rule of each JAX primitive. `onnx_graph.Rule` gives the signature."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from crnet_jax.export import onnx_control_flow, onnx_convolution, onnx_indexing
from crnet_jax.export.onnx_graph import GraphBuilder, Rule, UnsupportedOperationError, Value

_ELEMENTWISE_OP_TYPES = {
    "abs": "Abs",
    "add": "Add",
    "ceil": "Ceil",
    "cos": "Cos",
    "div": "Div",
    "eq": "Equal",
    "erf": "Erf",
    "exp": "Exp",
    "floor": "Floor",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "le": "LessOrEqual",
    "log": "Log",
    "logistic": "Sigmoid",
    "lt": "Less",
    "max": "Max",
    "min": "Min",
    "mul": "Mul",
    "neg": "Neg",
    "pow": "Pow",
    "sign": "Sign",
    "sin": "Sin",
    "sqrt": "Sqrt",
    "sub": "Sub",
    "tanh": "Tanh",
}

# `Slice` clamps this end index, so that a negative step reaches the first element.
_REVERSE_SLICE_END = -(2**62)


def _convert_elementwise(op_type: str, builder: GraphBuilder, *inputs: Value, **_: Any) -> str:
    return builder.add_node(op_type, *inputs)


def _convert_logical(op_type: str, builder: GraphBuilder, *inputs: Value) -> str:
    if inputs[0].dtype != bool:
        raise UnsupportedOperationError(f"bitwise {op_type.lower()} of dtype {inputs[0].dtype}")
    return builder.add_node(op_type, *inputs)


def _convert_round(
    builder: GraphBuilder, x: Value, *, rounding_method: jax.lax.RoundingMethod
) -> str:
    if rounding_method != jax.lax.RoundingMethod.TO_NEAREST_EVEN:
        raise UnsupportedOperationError(f"round with rounding_method={rounding_method.name}")
    return builder.add_node("Round", x)


def _convert_remainder(builder: GraphBuilder, x: Value, y: Value) -> list[Value] | str:
    if jnp.issubdtype(x.dtype, jnp.floating):
        return builder.add_node("Mod", x, y, fmod=1)
    return builder.add_function(lambda x, y: x - y * jax.lax.div(x, y), x, y)


def _convert_dot_general(
    builder: GraphBuilder,
    lhs: Value,
    rhs: Value,
    *,
    dimension_numbers: Any,
    preferred_element_type: Any,
    **_: Any,
) -> str:
    (lhs_contracting, rhs_contracting), (lhs_batch, rhs_batch) = dimension_numbers
    dtype = lhs.dtype if preferred_element_type is None else preferred_element_type

    def get_free_axes(x: Value, *bound_axes: int) -> list[int]:
        return [axis for axis in range(len(x.shape)) if axis not in bound_axes]

    def merge_axes(x: Value, *axis_groups: Sequence[int]) -> str:
        """Transpose and reshape `x` so that each of `axis_groups` becomes one axis."""
        operand = x.name if x.dtype == dtype else builder.add_cast(x, dtype)
        permutation = list(itertools.chain.from_iterable(axis_groups))
        if permutation:
            operand = builder.add_node("Transpose", operand, perm=permutation)
        sizes = [math.prod(x.shape[axis] for axis in group) for group in axis_groups]
        return builder.add_reshape(operand, sizes)

    lhs_free = get_free_axes(lhs, *lhs_batch, *lhs_contracting)
    rhs_free = get_free_axes(rhs, *rhs_batch, *rhs_contracting)
    product = builder.add_node(
        "MatMul",
        merge_axes(lhs, lhs_batch, lhs_free, lhs_contracting),
        merge_axes(rhs, rhs_batch, rhs_contracting, rhs_free),
    )
    output_shape = [lhs.shape[axis] for axis in (*lhs_batch, *lhs_free)]
    output_shape += [rhs.shape[axis] for axis in rhs_free]
    return builder.add_reshape(product, output_shape)


def _convert_broadcast(
    builder: GraphBuilder,
    x: Value,
    *,
    shape: Sequence[int],
    broadcast_dimensions: Sequence[int],
    **_: Any,
) -> str:
    input_sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    aligned_shape = [input_sizes.get(axis, 1) for axis in range(len(shape))]
    aligned = builder.add_reshape(x, aligned_shape)
    if aligned_shape == list(shape):
        return aligned
    return builder.add_node("Expand", aligned, list(shape))


def _convert_iota(
    builder: GraphBuilder, *, dtype: Any, shape: Sequence[int], dimension: int, **_: Any
) -> str:
    range_inputs = map(builder.add_dimensions, (0, shape[dimension], 1))
    name = builder.add_cast(builder.add_node("Range", *range_inputs), dtype)
    indices = Value(name, (shape[dimension],), np.dtype(dtype))
    return _convert_broadcast(builder, indices, shape=shape, broadcast_dimensions=[dimension])


def _convert_reshape(
    builder: GraphBuilder,
    x: Value,
    *,
    new_sizes: Sequence[int],
    dimensions: Sequence[int] | None,
    **_: Any,
) -> str:
    operand = builder.add_node("Transpose", x, perm=dimensions) if dimensions else x
    return builder.add_reshape(operand, new_sizes)


def _convert_slice(
    builder: GraphBuilder,
    x: Value,
    *,
    start_indices: Sequence[int],
    limit_indices: Sequence[int],
    strides: Sequence[int] | None,
) -> str:
    axes = list(range(len(x.shape)))
    steps = [1] * len(axes) if strides is None else list(strides)
    return builder.add_node("Slice", x, list(start_indices), list(limit_indices), axes, steps)


def _convert_split(
    builder: GraphBuilder, x: Value, *, sizes: Sequence[int], axis: int
) -> list[str]:
    return builder.add_multi_output_node("Split", [x, list(sizes)], len(sizes), axis=axis)


def _convert_reverse(builder: GraphBuilder, x: Value, *, dimensions: Sequence[int]) -> str:
    starts = steps = [-1] * len(dimensions)
    ends = [_REVERSE_SLICE_END] * len(dimensions)
    return builder.add_node("Slice", x, starts, ends, list(dimensions), steps)


def _convert_reduction(
    op_type: str, builder: GraphBuilder, x: Value, *, axes: Sequence[int], **_: Any
) -> str:
    is_boolean = x.dtype == bool  # The reductions of opset 18 take no booleans.
    operand = builder.add_cast(x, np.int32) if is_boolean else x
    reduced = builder.add_node(op_type, operand, list(axes), keepdims=0, noop_with_empty_axes=1)
    return builder.add_cast(reduced, bool) if is_boolean else reduced


def _convert_index_reduction(
    op_type: str, builder: GraphBuilder, x: Value, *, axes: Sequence[int], index_dtype: Any
) -> str:
    (axis,) = axes
    return builder.add_cast(builder.add_node(op_type, x, axis=axis, keepdims=0), index_dtype)


def _convert_cumsum(builder: GraphBuilder, x: Value, *, axis: int, reverse: bool) -> str:
    return builder.add_node("CumSum", x, builder.add_constant(axis), reverse=int(reverse))


def _convert_top_k(builder: GraphBuilder, x: Value, *, k: int, axis: int, **_: Any) -> list[str]:
    values, indices = builder.add_multi_output_node("TopK", [x, [k]], 2, axis=axis)
    return [values, builder.add_cast(indices, np.int32)]


def _convert_identity(_builder: GraphBuilder, *inputs: Value, **_: Any) -> list[Value]:
    return list(inputs)


def _convert_call(
    jaxpr_param: str, builder: GraphBuilder, *inputs: Value, **params: Any
) -> list[Value]:
    """Inline the jaxpr that the primitive holds in the parameter named `jaxpr_param`."""
    return builder.add_jaxpr(params[jaxpr_param], inputs)


def _create_decomposition_rule(function: Callable[..., Any]) -> Rule:
    """Return a rule that replaces a primitive with the JAX `function(*inputs, **params)`."""

    def convert_decomposition(builder: GraphBuilder, *inputs: Value, **params: Any) -> list[Value]:
        return builder.add_function(partial(function, **params), *inputs)

    return convert_decomposition


def _stack_arrays(*arrays: jax.Array, axis: int) -> jax.Array:
    return jnp.concatenate([jnp.expand_dims(array, axis) for array in arrays], axis)


def _unstack_array(x: jax.Array, axis: int) -> list[jax.Array]:
    return [jax.lax.index_in_dim(x, index, axis, keepdims=False) for index in range(x.shape[axis])]


RULES: dict[str, Rule] = {
    # Elementwise operations
    **{
        name: partial(_convert_elementwise, op_type)
        for name, op_type in _ELEMENTWISE_OP_TYPES.items()
    },
    "and": partial(_convert_logical, "And"),
    "clamp": _create_decomposition_rule(
        lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high)
    ),
    "convert_element_type": lambda builder, x, new_dtype, **_: builder.add_cast(x, new_dtype),
    "integer_pow": lambda builder, x, y: builder.add_node(
        "Pow", x, builder.add_constant(y, x.dtype)
    ),
    "ne": lambda builder, x, y: builder.add_node("Not", builder.add_node("Equal", x, y)),
    "not": partial(_convert_logical, "Not"),
    "or": partial(_convert_logical, "Or"),
    "rem": _convert_remainder,
    "round": _convert_round,
    "rsqrt": lambda builder, x, **_: builder.add_node("Reciprocal", builder.add_node("Sqrt", x)),
    "select_n": onnx_indexing.convert_select,
    "square": lambda builder, x: builder.add_node("Mul", x, x),
    # ONNX lacks these three. Near 0, their results have an absolute error of one float32 epsilon.
    "erfc": _create_decomposition_rule(lambda x, **_: 1 - jax.lax.erf(x)),
    "expm1": _create_decomposition_rule(lambda x, **_: jnp.exp(x) - 1),
    "log1p": _create_decomposition_rule(lambda x, **_: jnp.log(1 + x)),
    # Matrix products, convolution and pooling
    "conv_general_dilated": onnx_convolution.convert_convolution,
    "dot_general": _convert_dot_general,
    "reduce_window_max": partial(onnx_convolution.convert_reduce_window, reduction="max"),
    "reduce_window_sum": partial(onnx_convolution.convert_reduce_window, reduction="sum"),
    # Reductions
    "argmax": partial(_convert_index_reduction, "ArgMax"),
    "argmin": partial(_convert_index_reduction, "ArgMin"),
    "cumsum": _convert_cumsum,
    "reduce_and": partial(_convert_reduction, "ReduceMin"),
    "reduce_max": partial(_convert_reduction, "ReduceMax"),
    "reduce_min": partial(_convert_reduction, "ReduceMin"),
    "reduce_or": partial(_convert_reduction, "ReduceMax"),
    "reduce_sum": partial(_convert_reduction, "ReduceSum"),
    "top_k": _convert_top_k,
    # Shapes
    "broadcast_in_dim": _convert_broadcast,
    "concatenate": lambda builder, *inputs, dimension: builder.add_node(
        "Concat", *inputs, axis=dimension
    ),
    "dim_as_value": lambda builder, dim: builder.add_cast(builder.add_dimensions(dim), np.int32),
    "iota": _convert_iota,
    "pad": onnx_convolution.convert_pad,
    "reshape": _convert_reshape,
    "rev": _convert_reverse,
    "split": _convert_split,
    "squeeze": lambda builder, x, dimensions: builder.add_node("Squeeze", x, list(dimensions)),
    "stack": _create_decomposition_rule(_stack_arrays),
    "tile": lambda builder, x, reps: builder.add_node("Tile", x, list(reps)),
    "transpose": lambda builder, x, permutation: builder.add_node("Transpose", x, perm=permutation),
    "unstack": _create_decomposition_rule(_unstack_array),
    # Indexing
    "dynamic_slice": onnx_indexing.convert_dynamic_slice,
    "gather": onnx_indexing.convert_gather,
    "scatter": partial(onnx_indexing.convert_scatter, reduction="none"),
    "scatter-add": partial(onnx_indexing.convert_scatter, reduction="add"),
    "slice": _convert_slice,
    # Control flow and calls
    "cond": onnx_control_flow.convert_cond,
    "custom_jvp_call": partial(_convert_call, "call_jaxpr"),
    "custom_vjp_call": partial(_convert_call, "call_jaxpr"),
    "jit": partial(_convert_call, "jaxpr"),
    "platform_index": lambda builder, **_: builder.add_constant(0, np.int32),  # `cond` ignores it.
    "remat2": partial(_convert_call, "jaxpr"),  # `jax.checkpoint`
    "scan": onnx_control_flow.convert_scan,
    "while": onnx_control_flow.convert_while,
    # Primitives that do not change a value
    "copy": _convert_identity,
    "device_put": _convert_identity,
    "optimization_barrier": _convert_identity,
    "stop_gradient": _convert_identity,
}
