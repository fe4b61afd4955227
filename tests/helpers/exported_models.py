"""Exports models with `crnet export`, and runs the exported files without this project."""

import numpy as np

from crnet_jax.io.model_io import save_model
from crnet_jax.models.variables import flatten_variables, unflatten_variables
from experiments.api.initialization import create_random_weights
from tests.helpers.support import run_crnet, run_python

_STANDALONE_SCRIPT = """
import sys
sys.modules["crnet_jax"] = sys.modules["flax"] = None
import numpy as np
inputs = dict(np.load("inputs.npz"))
if sys.argv[1].endswith(".onnx"):
    import onnx, onnxruntime
    onnx.checker.check_model(sys.argv[1])
    session = onnxruntime.InferenceSession(sys.argv[1])
    outputs = dict(zip([x.name for x in session.get_outputs()], session.run(None, inputs)))
else:
    import jax.export
    exported = jax.export.deserialize(bytearray(open(sys.argv[1], "rb").read()))
    assert exported.platforms == ("cpu", "cuda", "tpu")
    outputs = exported.call(*inputs.values())
np.savez("outputs.npz", **outputs)
"""


def export_and_run(model, output_path, flags=(), **inputs):
    """Export `model`, and run it in a process that cannot import crnet_jax or Flax.

    Args:
        model: a model directory or a workdir.
        output_path: the exported file, whose suffix selects the format.
        flags: additional flags of `crnet export`.
        **inputs: `image` (H, W, 3), then `boxes` (N, 4) for a top-down model, with any batch axis.

    Returns:
        The output arrays by name.
    """
    *_, height, width, _ = inputs["image"].shape
    flags = "--out", output_path, "--image-size", f"{width}x{height}", *flags
    assert run_crnet("export", model, *flags).json["format"] == output_path.suffix[1:]
    directory = output_path.parent
    np.savez(directory / "inputs.npz", **inputs)
    result = run_python("-c", _STANDALONE_SCRIPT, output_path.name, cwd=directory)
    assert result.status == 0, result.stderr
    return dict(np.load(directory / "outputs.npz"))


def assert_outputs_close(outputs, expected, slot_count=None):
    """Compare the first `slot_count` slots of each output with that attribute of `expected`."""
    for name, values in outputs.items():
        np.testing.assert_allclose(
            values[:slot_count], getattr(expected, name), atol=1e-4, err_msg=name
        )


def save_high_gain_model(model_directory, config):
    """Save random weights that are scaled up to give heatmap peaks, and return the directory."""
    weights = flatten_variables(create_random_weights(config, 0).variables)
    rng = np.random.default_rng(0)
    for path, value in weights.items():
        gain = 1
        if path.endswith("head/kernel"):
            gain = 300
        elif path.endswith("kernel"):
            gain = 2
        weights[path] = gain * value + rng.normal(0, 0.02, value.shape).astype(np.float32)
    save_model(model_directory, config, unflatten_variables(weights))
    return model_directory
