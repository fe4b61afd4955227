"""A network's parameter count, multiply-adds and activation memory, computed without compiling."""

import math
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params
from jax.extend.core.primitives import (
    cond_p,
    conv_general_dilated_p,
    dot_general_p,
    remat_p,
    scan_p,
)

from crnet_jax.geometry import Shape


class NetworkCost(NamedTuple):
    """The size of a network, and the cost of its forward pass."""

    params: int
    """The number of scalars in the `params` collection."""
    multiply_adds: int
    """The multiply-adds of all convolutions and matrix products, for one image."""


def compute_network_cost(network: nn.Module, input_shape: Shape) -> NetworkCost:
    """Count the parameters of `network`, and the multiply-adds of its forward pass at inference.

    A convolution counts each kernel element once per output position, and a transposed convolution
    once per input position. The body of a `scan` counts once per iteration, and a `cond` counts as
    its most expensive branch. A `while_loop` has no static trip count, so its body counts once.

    Args:
        network: a module that takes images (N, H, W, 3).
        input_shape: H and W.
    """
    images = jax.ShapeDtypeStruct((1, *input_shape, 3), jnp.float32)
    variables = jax.eval_shape(lambda x: network.init(jax.random.key(0), x), images)
    parameter_count = sum(leaf.size for leaf in jax.tree.leaves(variables["params"]))
    jaxpr = jax.make_jaxpr(network.apply)(variables, images)
    return NetworkCost(parameter_count, _count_multiply_adds(jaxpr))


def estimate_activation_bytes(jaxpr: Any) -> int:
    """Estimate the peak memory of the activations that the gradient of `jaxpr` stores.

    These are the input and output of every convolution and matrix product, because XLA recomputes
    the element-wise operations between them. Rematerialized blocks store only the feature maps
    between them, plus the activations of the largest block while it is recomputed.
    """
    return sum(_estimate_activations(jaxpr))


class _ActivationBytes(NamedTuple):
    stored: int
    recomputed: int
    """The peak inside the largest rematerialized block."""


def _estimate_activations(jaxpr: Jaxpr) -> _ActivationBytes:
    stored_variables: set[Any] = set()
    nested_bytes = recomputed_bytes = 0
    for equation in jaxpr.eqns:
        if equation.primitive in (conv_general_dilated_p, dot_general_p):
            stored_variables.update([equation.invars[0], *equation.outvars])
        elif equation.primitive is remat_p:
            # Outputs of lower rank are batch statistics.
            stored_variables.update(var for var in equation.outvars if len(_get_shape(var)) >= 3)
            block_bytes = estimate_activation_bytes(equation.params["jaxpr"])
            recomputed_bytes = max(recomputed_bytes, block_bytes)
        else:
            for subjaxpr in _get_subjaxprs(equation):
                nested = _estimate_activations(subjaxpr)
                nested_bytes += _get_trip_count(equation) * nested.stored
                recomputed_bytes = max(recomputed_bytes, nested.recomputed)
    stored_bytes = sum(var.aval.size * var.aval.dtype.itemsize for var in stored_variables)
    return _ActivationBytes(stored_bytes + nested_bytes, recomputed_bytes)


def _count_multiply_adds(jaxpr: Any) -> int:
    total = 0
    for equation in jaxpr.eqns:
        if equation.primitive is conv_general_dilated_p:
            total += _count_conv_multiply_adds(equation)
        elif equation.primitive is dot_general_p:
            (contracting_axes, _), _ = equation.params["dimension_numbers"]
            left_shape = _get_shape(equation.invars[0])
            contracting_size = math.prod(left_shape[axis] for axis in contracting_axes)
            total += contracting_size * math.prod(_get_shape(equation.outvars[0]))
        else:
            counts = [_count_multiply_adds(subjaxpr) for subjaxpr in _get_subjaxprs(equation)]
            if equation.primitive is cond_p:
                total += max(counts)
            else:
                total += _get_trip_count(equation) * sum(counts)
    return total


def _count_conv_multiply_adds(equation: JaxprEqn) -> int:
    input_shape, kernel_shape = map(_get_shape, equation.invars)
    output_shape = _get_shape(equation.outvars[0])
    layout = equation.params["dimension_numbers"]  # each spec is (batch, channel, *spatial axes)
    # Along an axis, a kernel element multiplies at most one value per input position and one per
    # output position. Any other product is with padding or a transposed convolution's zeros.
    position_count = math.prod(
        min(input_shape[input_axis], output_shape[output_axis])
        for input_axis, output_axis in zip(layout.lhs_spec[2:], layout.out_spec[2:], strict=True)
    )
    return output_shape[layout.out_spec[0]] * position_count * math.prod(kernel_shape)


def _get_subjaxprs(equation: JaxprEqn) -> list[Jaxpr]:
    """Return the jaxprs that `equation` calls, such as the body of `jit`, `scan` or `remat`."""
    subjaxprs = list(jaxprs_in_params(equation.params))
    if equation.params.get("branches_platforms"):
        # `platform_dependent` has equivalent branches. The last is the default implementation.
        return subjaxprs[-1:]
    return subjaxprs


def _get_trip_count(equation: JaxprEqn) -> int:
    return equation.params["length"] if equation.primitive is scan_p else 1


def _get_shape(var: Any) -> tuple[int, ...]:
    return var.aval.shape
