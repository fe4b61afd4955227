"""The onnxruntime workload, on a network that crnet-jax exports."""

from pathlib import Path

import jax
import numpy as np
import onnxruntime

from benchmarks.runner import Workload
from crnet_jax.export.onnx_model import build_onnx_model
from crnet_jax.io.model_io import read_model
from crnet_jax.models.network import build_network
from crnet_jax.threads import get_cpu_count


def create_forward_workload(model_directory: Path, batch_path: Path) -> Workload:
    """Return a CPU workload from the images in the .npz file `batch_path` to fine heatmaps."""
    config, variables = read_model(model_directory)
    network = build_network(config)
    images = np.load(batch_path)["images"]
    model = build_onnx_model(
        lambda images: {"heatmaps": network.apply(variables, images).heatmaps[-1]},  # type: ignore[union-attr]
        {"images": jax.ShapeDtypeStruct(images.shape, images.dtype)},
        metadata={},
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = get_cpu_count()  # its default ignores the CPU affinity
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return Workload(lambda: session.run(None, {"images": images})[0])
