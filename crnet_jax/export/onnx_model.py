"""Converts a JAX function to an ONNX model, one primitive at a time.

The rules cover the built-in networks and decoders, and the common Flax layers. jax2onnx is not
used because it cannot be installed beside the orbax release that training requires.
"""

from collections.abc import Callable, Iterator

import jax
import jax.export
import numpy as np
import onnx
from onnx import external_data_helper, helper

from crnet_jax.export.onnx_graph import GraphBuilder, Value
from crnet_jax.export.onnx_rules import RULES

OPSET = 18
_IR_VERSION = 8  # The version that `OPSET` was released with, so that older runtimes load the file.
_MIN_EXTERNAL_BYTES = 1024  # Shape inference needs the small constants inside the model.


def build_onnx_model(
    function: Callable[..., dict[str, jax.Array]],
    signature: dict[str, jax.ShapeDtypeStruct],
    metadata: dict[str, str],
) -> onnx.ModelProto:
    """Trace `function` and convert it to an ONNX model.

    Args:
        function: Takes one array for each entry of `signature`, and returns its outputs by name.
            The arrays that it closes over become initializers.
        signature: The shape and dtype of each input by name, in argument order. The first axis
            may have a symbolic size, which all inputs share.
        metadata: The model's `metadata_props`.

    Returns:
        A model at opset `OPSET`, whose outputs are sorted by name.

    Raises:
        InputError: If `function` uses a primitive, or a parameter of one, that is not supported.
    """
    builder = GraphBuilder(RULES)
    inputs = [Value(name, spec.shape, np.dtype(spec.dtype)) for name, spec in signature.items()]
    if inputs[0].shape and jax.export.is_symbolic_dim(inputs[0].shape[0]):
        builder.bind_batch_size(inputs[0])
    jaxpr, output_specs = jax.make_jaxpr(function, return_shape=True)(*signature.values())
    outputs = builder.add_jaxpr(jaxpr, inputs)
    graph = builder.build_graph(inputs, outputs, sorted(output_specs))  # JAX flattens in key order.
    used_names = {name for node in _iterate_nodes(graph) for name in node.input}
    model = helper.make_model(
        graph,
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=_IR_VERSION,
        producer_name="crnet-jax",
    )
    # After `make_model`, which would copy them.
    used_constants = (tensor for tensor in builder.constants if tensor.name in used_names)
    for tensor in used_constants:
        model.graph.initializer.add().CopyFrom(tensor)
    helper.set_model_props(model, metadata)
    return model


def extract_external_data(model: onnx.ModelProto, file_name: str) -> bytes:
    """Remove the large initializers' bytes from `model`, and return them as a file's content.

    `model` then refers to that file as `file_name`, in its own directory.
    """
    chunks, offset = [], 0
    for tensor in model.graph.initializer:
        chunk = tensor.raw_data
        if len(chunk) >= _MIN_EXTERNAL_BYTES:
            external_data_helper.set_external_data(tensor, file_name, offset, len(chunk))
            tensor.ClearField("raw_data")
            chunks.append(chunk)
            offset += len(chunk)
    return b"".join(chunks)


def _iterate_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """Yield the nodes of `graph` and of its subgraphs."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _iterate_nodes(attribute.g)
