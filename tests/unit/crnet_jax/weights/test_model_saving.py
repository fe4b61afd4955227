"""The tensors that `save_model` writes."""

import numpy as np

from crnet_jax.io.model_io import WEIGHTS_FILE, read_safetensors, save_model
from tests.helpers.support import create_tiny_config


def test_save_model_preserves_scalars_and_transposed_arrays(tmp_path):
    params = {"temperature": np.float32(2), "kernel": np.arange(6, dtype="f4").reshape(2, 3).T}
    save_model(tmp_path, create_tiny_config(), {"params": params})
    tensors = read_safetensors(tmp_path / WEIGHTS_FILE)
    for name, expected in params.items():
        np.testing.assert_array_equal(tensors[f"params/{name}"], expected, strict=True)
