"""Bottom-up `Estimator.apply` with resizing, and its export with each head and several scales."""

from dataclasses import replace

import jax
import numpy as np
import onnx
import pytest

import crnet_jax
from crnet_jax.io.images import read_image
from crnet_jax.structures.known_skeletons import create_skeleton_from_names
from tests.helpers.exported_models import assert_outputs_close, export_and_run, save_high_gain_model
from tests.helpers.instance_heads import create_instance_method
from tests.helpers.support import PAWS, TINY_HEAD, create_tiny_config


def test_apply_resizes_images_as_the_estimator_does(model, image_paths):
    estimator = crnet_jax.load(model)
    images = np.stack([read_image(path)[20:230] for path in image_paths[:4]])
    outputs = jax.jit(jax.vmap(estimator.apply, (None, 0)))(estimator.variables, images)
    for keypoints, expected in zip(outputs.keypoints, estimator(list(images)), strict=True):
        offsets = keypoints - expected.keypoints[0]
        nearest_offsets = offsets[np.abs(offsets).sum(axis=(1, 2)).argmin()]
        assert np.abs(np.median(nearest_offsets, axis=0)).max() < 0.15


@pytest.mark.parametrize(
    ("head", "subpixel"),
    [(TINY_HEAD, "refined"), (replace(TINY_HEAD, refined=False, higher=True), "quarter")],
    ids=["refined", "higher"],
)
def test_onnx_supports_each_head_with_multi_scale_testing(tmp_path, head, subpixel):
    skeleton = create_skeleton_from_names(PAWS)
    config = create_tiny_config(skeleton, head=head, subpixel=subpixel, max_people=3, scales=(1, 2))
    model = save_high_gain_model(tmp_path / "model", config)
    image = np.random.default_rng(0).integers(0, 256, (70, 100, 3), np.uint8)
    estimator = crnet_jax.load(model)
    expected = jax.jit(estimator.apply)(estimator.variables, image)
    assert expected.scores[0] > 0
    assert_outputs_close(export_and_run(model, tmp_path / "model.onnx", image=image), expected)


@pytest.mark.parametrize("file_name", ["model.onnx", "model.stablehlo"])
def test_instance_heatmap_model_is_exported(tmp_path, file_name):
    config = create_instance_method(max_people=3, threshold=0).config
    model = save_high_gain_model(tmp_path / "model", config)
    image = np.random.default_rng(0).integers(0, 256, (70, 100, 3), np.uint8)
    estimator = crnet_jax.load(model)
    expected = jax.jit(estimator.apply)(estimator.variables, image)
    assert expected.scores[0] > 0
    assert_outputs_close(export_and_run(model, tmp_path / file_name, image=image), expected)
    if file_name.endswith(".onnx"):
        op_types = {node.op_type for node in onnx.load(tmp_path / file_name).graph.node}
        assert "Conv" in op_types and not op_types & {"Loop", "If", "Scan"}
