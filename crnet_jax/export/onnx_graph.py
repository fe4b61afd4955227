"""The builder to which conversion rules add ONNX nodes."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
import jax.export
import numpy as np
import onnx
from jax.extend.core import Literal
from onnx import helper, numpy_helper

from crnet_jax.errors import InputError


class Value(NamedTuple):
    """A tensor of the ONNX graph, with its dtype and its shape, which may be symbolic."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype


NodeInput = Value | str | list[int]
"""A tensor, the name of one, or a list of dimensions, which becomes an int64 tensor."""

Rule = Callable[..., Value | str | list[Value] | list[str]]
"""Converts one primitive: `rule(builder, *inputs, **params)` adds nodes and returns the outputs.

`inputs` are `Value`s and `params` are those of the jaxpr equation. For a parameter value that it
cannot convert, a rule raises `UnsupportedOperationError`.
"""


class UnsupportedOperationError(InputError):
    """The traced function contains an operation that no rule converts."""

    def __init__(self, operation: str) -> None:
        super().__init__(
            f"ONNX export does not support {operation} (jax {jax.__version__}). "
            "Export to StableHLO instead."
        )


class GraphBuilder:
    """Accumulates the nodes and constants of an ONNX graph.

    Args:
        rules: The conversion rule for each primitive, by name.

    Attributes:
        constants: The constants of the graph and of all its subgraphs, unused ones included.
    """

    def __init__(self, rules: Mapping[str, Rule]) -> None:
        self.constants: list[onnx.TensorProto] = []
        self._nodes: list[onnx.NodeProto] = []
        self._rules = rules
        self._batch_size: tuple[Any, str] | None = None  # its symbol, and its scalar's name
        self._names = (f"v{index}" for index in itertools.count())

    def add_constant(self, value: Any, dtype: Any = None) -> Value:
        """Add the array or scalar `value` as a constant, converted to `dtype` if there is one."""
        array = np.asarray(value, dtype)
        name = next(self._names)
        self.constants.append(numpy_helper.from_array(array, name))
        return Value(name, array.shape, array.dtype)

    def bind_batch_size(self, x: Value) -> None:
        """Give the symbolic first dimension of the graph's input `x` its value at run time."""
        self._batch_size = (
            x.shape[0],
            self.add_node("Gather", self.add_node("Shape", x), self.add_constant(0, np.int64)),
        )

    def add_dimensions(self, dimensions: Any) -> str:
        """Return the name of an int64 tensor of one dimension, or of a list of them.

        A symbolic dimension must be linear in the batch size.
        """
        array = np.array(dimensions, object)
        if not any(map(jax.export.is_symbolic_dim, array.flat)):
            return self.add_constant(array, np.int64).name
        assert self._batch_size is not None
        symbol, name = self._batch_size
        terms = np.array([_split_linear_terms(size, symbol) for size in array.flat], np.int64)
        slopes, offsets = (self.add_constant(x.reshape(array.shape)) for x in terms.T)
        return self.add_node("Add", self.add_node("Mul", name, slopes), offsets)

    def create_placeholder(self, template: Value | np.generic) -> Value:
        """Return a subgraph input with the shape and dtype of `template`."""
        return Value(next(self._names), tuple(template.shape), np.dtype(template.dtype))

    def add_multi_output_node(
        self, op_type: str, inputs: Sequence[NodeInput], output_count: int, **attributes: Any
    ) -> list[str]:
        """Add a node of the ONNX operator `op_type`, and return the names of its outputs."""
        input_names = [self._resolve_name(node_input) for node_input in inputs]
        output_names = [next(self._names) for _ in range(output_count)]
        self._nodes.append(helper.make_node(op_type, input_names, output_names, **attributes))
        return output_names

    def add_node(self, op_type: str, *inputs: NodeInput, **attributes: Any) -> str:
        """Add a node of the ONNX operator `op_type`, and return the name of its one output."""
        return self.add_multi_output_node(op_type, inputs, 1, **attributes)[0]

    def add_cast(self, x: Value | str, dtype: Any) -> str:
        """Cast `x` to the NumPy `dtype`, and return the name of the result."""
        return self.add_node("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def add_reshape(self, x: Value | str, shape: Sequence[int]) -> str:
        """Reshape `x` to `shape`, in which 0 is a size, and return the name of the result."""
        return self.add_node("Reshape", x, list(shape), allowzero=1)

    def add_function(self, function: Callable[..., Any], *inputs: Value) -> list[Value]:
        """Trace the JAX `function` on `inputs`, add its nodes and return its flattened outputs.

        This lets a rule be written in JAX, in terms of simpler primitives.
        """
        specs = [jax.ShapeDtypeStruct(value.shape, value.dtype) for value in inputs]
        return self.add_jaxpr(jax.make_jaxpr(function)(*specs), inputs)

    def add_jaxpr(self, closed_jaxpr: Any, inputs: Sequence[Value]) -> list[Value]:
        """Add the nodes of `closed_jaxpr` applied to `inputs`, and return its outputs.

        Raises:
            UnsupportedOperationError: If an equation cannot be converted.
        """
        jaxpr = closed_jaxpr.jaxpr
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, array in zip(jaxpr.constvars, closed_jaxpr.consts, strict=True):
            values[var] = self.add_constant(array, var.aval.dtype)

        def get_value(var: Any) -> Value:
            if isinstance(var, Literal):
                return self.add_constant(var.val, var.aval.dtype)  # type: ignore[attr-defined]
            return values[var]

        for equation in jaxpr.eqns:
            rule = self._rules.get(equation.primitive.name)
            if rule is None:
                raise UnsupportedOperationError(f"the primitive {equation.primitive.name}")
            result = rule(self, *map(get_value, equation.invars), **equation.params)
            outputs = result if isinstance(result, list) else [result]
            for var, output in zip(equation.outvars, outputs, strict=True):
                values[var] = Value(self._resolve_name(output), var.aval.shape, var.aval.dtype)
        return [get_value(var) for var in jaxpr.outvars]

    @contextmanager
    def open_subgraph(self) -> Iterator[None]:
        """Collect the nodes added in the block separately. They can read the enclosing values."""
        outer_nodes = self._nodes
        self._nodes = []
        try:
            yield
        finally:
            self._nodes = outer_nodes

    def build_graph(
        self,
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        output_names: Sequence[str] | None = None,
    ) -> onnx.GraphProto:
        """Return the current nodes as a graph without initializers.

        Args:
            inputs: The inputs of the graph.
            outputs: The values that it returns.
            output_names: The name of each output. By default the names are generated.
        """
        if output_names is None:
            output_names = [next(self._names) for _ in outputs]
        nodes = list(self._nodes)
        output_infos = []
        for output, name in zip(outputs, output_names, strict=True):
            nodes.append(helper.make_node("Identity", [output.name], [name]))
            output_infos.append(_create_value_info(output._replace(name=name)))
        input_infos = [_create_value_info(value) for value in inputs]
        return helper.make_graph(nodes, "poses", input_infos, output_infos)

    def _resolve_name(self, node_input: NodeInput) -> str:
        if isinstance(node_input, list):
            return self.add_dimensions(node_input)
        return node_input.name if isinstance(node_input, Value) else node_input


def _split_linear_terms(size: Any, symbol: Any) -> tuple[int, int]:
    """Return the slope and the offset of the dimension `size`, as a function of `symbol`."""
    if not jax.export.is_symbolic_dim(size):
        return 0, size
    slope, offset = divmod(size, symbol)
    if jax.export.is_symbolic_dim(slope) or jax.export.is_symbolic_dim(offset):
        raise UnsupportedOperationError(f"a dimension of size {size}")
    return slope, offset


def _create_value_info(value: Value) -> onnx.ValueInfoProto:
    element_type = helper.np_dtype_to_tensor_dtype(value.dtype)
    shape = [str(size) if jax.export.is_symbolic_dim(size) else size for size in value.shape]
    return helper.make_tensor_value_info(value.name, element_type, shape)
