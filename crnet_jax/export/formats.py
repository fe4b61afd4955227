"""Serializes a function of a model, with its weights, as StableHLO or ONNX."""

import json

import jax
import jax.export

from crnet_jax.errors import InputError, check_input
from crnet_jax.export.functions import ExportFunction
from crnet_jax.inference.estimator import Estimator

PLATFORMS = "cpu", "cuda", "tpu"
MAX_EMBEDDED_BYTES = 1900 * 2**20
"""The maximum size of the weights inside a file. Both formats limit a file to 2 GiB."""


def can_embed_weights(estimator: Estimator) -> bool:
    """Return whether the weights fit into the exported file."""
    return sum(leaf.nbytes for leaf in jax.tree.leaves(estimator.variables)) <= MAX_EMBEDDED_BYTES


def export_stablehlo(estimator: Estimator, exported: ExportFunction) -> bytes:
    """Return a function of `estimator` as a serialized `jax.export.Exported` for `PLATFORMS`.

    Raises:
        InputError: If the weights exceed `MAX_EMBEDDED_BYTES`.
    """
    check_input(
        can_embed_weights(estimator),
        f"a StableHLO file can contain at most {MAX_EMBEDDED_BYTES // 2**20} MiB of weights, and "
        "this model has more; export it to ONNX",
    )
    export = jax.export.export(jax.jit(exported.function), platforms=PLATFORMS)
    return bytes(export(*exported.signature.values()).serialize())


def export_onnx(
    estimator: Estimator, exported: ExportFunction, data_file_name: str | None = None
) -> tuple[bytes, bytes | None]:
    """Return a function of `estimator` as a serialized ONNX model, and any external data.

    With a `data_file_name`, the weights are external data, to be saved under that name.
    The metadata holds the skeleton as JSON, under the keys `joints` and `limbs`.

    Raises:
        InputError: If `onnx` is not installed, or the model uses an unsupported operation.
    """
    try:
        from crnet_jax.export.onnx_model import build_onnx_model, extract_external_data
    except ImportError as error:
        raise InputError(
            f'ONNX export requires the onnx package: run `pip install ".[onnx]"` in your clone '
            f"({error})"
        ) from error
    skeleton = estimator.config.skeleton
    metadata = {"joints": json.dumps(skeleton.names), "limbs": json.dumps(skeleton.limbs)}
    model = build_onnx_model(exported.function, exported.signature, metadata)
    data = None if data_file_name is None else extract_external_data(model, data_file_name)
    return model.SerializeToString(), data
