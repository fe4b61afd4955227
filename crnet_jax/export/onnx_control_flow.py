"""ONNX rules for loops and branches."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core.primitives import scan_p

from crnet_jax.export.onnx_graph import GraphBuilder, UnsupportedOperationError, Value


def convert_while(
    builder: GraphBuilder,
    *inputs: Value,
    cond_jaxpr: Any,
    cond_nconsts: int,
    body_jaxpr: Any,
    body_nconsts: int,
) -> list[str]:
    """Convert `while` to `Loop`.

    Under `vmap` the predicate is batched. The loop then runs while any is true, and updates only
    those rows of the carry.
    """
    carry_start = cond_nconsts + body_nconsts
    cond_constants = inputs[:cond_nconsts]
    body_constants = inputs[cond_nconsts:carry_start]
    initial_carry = inputs[carry_start:]

    def add_predicates(carry: Sequence[Value]) -> tuple[Value, Value]:
        """Return the predicate of each row, and whether any is true."""
        (row_predicates,) = builder.add_jaxpr(cond_jaxpr, [*cond_constants, *carry])
        return row_predicates, builder.add_function(jnp.any, row_predicates)[0]

    def select_rows(is_running: jax.Array, updated: jax.Array, previous: jax.Array) -> jax.Array:
        mask = jnp.expand_dims(is_running, range(is_running.ndim, updated.ndim))
        return jnp.where(mask, updated, previous)

    _, initial_predicate = add_predicates(initial_carry)
    with builder.open_subgraph():
        iteration, predicate, *carry = _create_loop_inputs(builder, initial_carry)
        next_carry = builder.add_jaxpr(body_jaxpr, [*body_constants, *carry])
        if math.prod(cond_jaxpr.out_avals[0].shape) != 1:
            is_running, _ = add_predicates(carry)
            next_carry = [
                builder.add_function(select_rows, is_running, *values)[0]
                for values in zip(next_carry, carry, strict=True)
            ]
        body = builder.build_graph(
            [iteration, predicate, *carry], [add_predicates(next_carry)[1], *next_carry]
        )
    loop_inputs: list[Value | str] = ["", initial_predicate, *initial_carry]  # No trip count.
    return builder.add_multi_output_node("Loop", loop_inputs, len(carry), body=body)


def convert_scan(builder: GraphBuilder, *inputs: Value, **params: Any) -> list[str]:
    """Convert a forward `scan` to `Loop`.

    The inputs are the constants, the carry and the scanned arrays. The outputs are the carry and
    the stacked results.
    """
    if params["reverse"]:
        raise UnsupportedOperationError("scan with reverse=True")
    jaxpr = params["jaxpr"]
    # The primitive describes its operands only in a private type, so count them by rank: a
    # scanned input or a stacked output has one more axis than it has in the body.
    input_specs = [jax.ShapeDtypeStruct(value.shape, value.dtype) for value in inputs]
    output_specs = jax.eval_shape(partial(scan_p.bind, **params), *input_specs)
    scanned_start = _count_equal_ranks(input_specs, jaxpr.in_avals)
    carry_start = scanned_start - _count_equal_ranks(output_specs, jaxpr.out_avals)
    constants = inputs[:carry_start]
    initial_carry = inputs[carry_start:scanned_start]

    with builder.open_subgraph():
        iteration, predicate, *carry = _create_loop_inputs(builder, initial_carry)
        slices = [
            Value(builder.add_node("Gather", value, iteration), value.shape[1:], value.dtype)
            for value in inputs[scanned_start:]
        ]
        outputs = builder.add_jaxpr(jaxpr, [*constants, *carry, *slices])
        body = builder.build_graph([iteration, predicate, *carry], [predicate, *outputs])
    trip_count = builder.add_dimensions(params["length"])
    loop_inputs: list[Value | str] = [trip_count, builder.add_constant(True), *initial_carry]
    return builder.add_multi_output_node("Loop", loop_inputs, len(outputs), body=body)


def convert_cond(
    builder: GraphBuilder,
    _index: Value,
    *inputs: Value,
    branches: Sequence[Any],
    branches_platforms: Sequence[Sequence[str] | None] | None = None,
) -> list[Value]:
    """Convert the `cond` of `jax.lax.platform_dependent` by inlining its default branch."""
    if branches_platforms is None:
        raise UnsupportedOperationError("cond with a branch that is selected at run time")
    if None not in branches_platforms:
        raise UnsupportedOperationError(
            f"platform_dependent with branches for {branches_platforms} and no default"
        )
    return builder.add_jaxpr(branches[branches_platforms.index(None)], inputs)


def _create_loop_inputs(builder: GraphBuilder, carry: Sequence[Value]) -> list[Value]:
    """Return the inputs of a `Loop` body: the iteration index, the predicate and the carry."""
    iteration = builder.create_placeholder(np.int64(0))
    predicate = builder.create_placeholder(np.True_)
    return [iteration, predicate, *map(builder.create_placeholder, carry)]


def _count_equal_ranks(outer_specs: Sequence[Any], body_specs: Sequence[Any]) -> int:
    return sum(outer.ndim == body.ndim for outer, body in zip(outer_specs, body_specs, strict=True))
