"""`crnet export` and `Estimator.apply`. tests/slow/test_bottom_up_export.py has more settings."""

from functools import partial

import jax
import numpy as np
import onnx
import pytest

import crnet_jax
from crnet_jax.io.images import read_image
from crnet_jax.structures.known_skeletons import COCO, create_skeleton_from_names
from experiments.api import InstanceHeatmapRecipe, load_recipe
from tests.helpers.exported_models import assert_outputs_close, export_and_run, save_high_gain_model
from tests.helpers.support import (
    PAWS,
    TINY_BACKBONE,
    create_tiny_config,
    create_tiny_top_down_config,
    run_crnet,
)


@pytest.mark.parametrize("file_name", ["model.stablehlo", "model.onnx"])
def test_bottom_up_export_matches_the_estimator(model, image_paths, tmp_path, file_name):
    image = np.ascontiguousarray(read_image(image_paths[2])[::2, ::2])  # the network's input size
    expected = crnet_jax.load(model)(image)
    outputs = export_and_run(model, tmp_path / file_name, image=image)
    assert (expected.scores > 0.4).sum() >= 2 and not outputs["keypoints"][len(expected) :].any()
    assert_outputs_close(outputs, expected, slot_count=len(expected))


@pytest.mark.parametrize("file_name", ["model.stablehlo", "model.onnx"])
def test_top_down_export_takes_boxes(tmp_path, file_name):
    config = create_tiny_top_down_config(create_skeleton_from_names(PAWS))
    model = save_high_gain_model(tmp_path / "model", config)
    image = np.random.default_rng(0).integers(0, 256, (90, 120, 3), np.uint8)
    boxes = np.float32([[10, 5, 60, 80], [70, 30, 130, 70]])
    flags = "--box-count", 2
    outputs = export_and_run(model, tmp_path / file_name, flags, image=image, boxes=boxes)
    estimator = crnet_jax.load(model)
    assert_outputs_close(outputs, jax.jit(estimator.apply)(estimator.variables, image, boxes))


@pytest.mark.parametrize("file_name", ["model.stablehlo", "model.onnx"])
def test_dynamic_batch_matches_the_estimator(model, image_paths, tmp_path, file_name):
    images = np.stack([read_image(path)[::2, ::2] for path in image_paths[:3]])
    outputs = export_and_run(model, tmp_path / file_name, ("--batch-size", "dynamic"), image=images)
    for index, expected in enumerate(crnet_jax.load(model)(list(images))):
        image_outputs = {name: values[index] for name, values in outputs.items()}
        assert np.count_nonzero(image_outputs["scores"]) == len(expected) > 0
        assert_outputs_close(image_outputs, expected, slot_count=len(expected))


@pytest.mark.parametrize("method", ["instance_heatmap", "topdown_heatmap"])
def test_onnx_with_dynamic_batch_matches_apply(tmp_path, method):
    rng = np.random.default_rng(0)
    inputs = {"image": rng.integers(0, 256, (3, 64, 96, 3), np.uint8)}
    if method == "instance_heatmap":
        recipe = InstanceHeatmapRecipe(backbone=TINY_BACKBONE, input_size=64)
        config = recipe.create_model_config(COCO).with_decoder(max_people=2, threshold=0)
    else:
        config = create_vit_config("coco_dinov2_s")
        inputs["boxes"] = rng.uniform([0, 0, 50, 40], [20, 20, 96, 64], (3, 1, 4)).astype("float32")
    model = save_high_gain_model(tmp_path / "model", config)
    outputs = export_and_run(model, tmp_path / "model.onnx", ("--batch-size", "dynamic"), **inputs)
    estimator = crnet_jax.load(model)
    for index, image_inputs in enumerate(zip(*inputs.values(), strict=True)):
        expected = jax.jit(estimator.apply)(estimator.variables, *image_inputs)
        scores = expected.keypoint_scores
        assert scores.max() > 0
        np.testing.assert_allclose(outputs["keypoint_scores"][index], scores, atol=1e-4)
        assert np.median(np.abs(outputs["keypoints"][index] - expected.keypoints)) < 0.01


def test_network_only_export_matches_forward(model, image_paths, tmp_path):
    images = np.stack([read_image(path)[::2, ::2] for path in image_paths[:2]])
    path, flags = tmp_path / "model.onnx", ("--network-only", "--batch-size", "dynamic")
    outputs = export_and_run(model, path, flags, image=images.astype(np.float32))
    estimator = crnet_jax.load(model)
    expected = estimator.forward(np.concatenate([estimator.preprocess(image) for image in images]))
    actual = (outputs["heatmaps"], outputs["fine_heatmaps"]), outputs["tags"]
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-4), actual, tuple(expected))
    op_types = {node.op_type for node in onnx.load(path).graph.node}
    assert not op_types & {"Loop", "TopK", "ScatterElements"}


def create_vit_config(recipe_name):
    network = {"width": 16, "depth": 2, "attention_heads": 2, "head_widths": (8, 8, 8)}
    network["frozen_blocks"] = 1
    return load_recipe(recipe_name, {"network": network}).create_model_config(COCO)


def assert_export_matches_apply(model, output_path):
    image = np.random.default_rng(0).integers(0, 256, (90, 120, 3), np.uint8)
    boxes = np.float32([[10, 5, 60, 80], [70, 30, 130, 70]])
    outputs = export_and_run(model, output_path, ("--box-count", 2), image=image, boxes=boxes)
    estimator = crnet_jax.load(model)
    expected = jax.jit(estimator.apply)(estimator.variables, image, boxes)
    assert 0 < np.median(expected.keypoint_scores) < 1
    # The Newton step of DARK amplifies the rounding errors of a random heatmap.
    np.testing.assert_allclose(outputs["keypoints"], expected.keypoints, atol=0.01)
    np.testing.assert_allclose(outputs["keypoint_scores"], expected.keypoint_scores, atol=1e-4)


@pytest.mark.parametrize("file_name", ["model.stablehlo", "model.onnx"])
@pytest.mark.parametrize("recipe_name", ["coco_dinov2_s", "coco_vitpose_b"])
def test_vit_export_matches_apply(tmp_path, recipe_name, file_name):
    model = save_high_gain_model(tmp_path / "model", create_vit_config(recipe_name))
    assert_export_matches_apply(model, tmp_path / file_name)


def test_weights_above_size_limit_need_onnx_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr("crnet_jax.export.formats.MAX_EMBEDDED_BYTES", 0)
    model = save_high_gain_model(tmp_path / "model", create_vit_config("coco_vitpose_b"))
    result = run_crnet("export", model, "--out", tmp_path / "model.stablehlo")
    result.assert_fails_with("MiB of weights", "ONNX")
    assert_export_matches_apply(model, tmp_path / "model.onnx")
    assert (tmp_path / "model.onnx.data").stat().st_size > 16 * 16 * 3 * 16 * 4  # the first kernel

    (tmp_path / "model.onnx").unlink()
    result = run_crnet("export", model, "--out", tmp_path / "model.onnx")
    result.assert_fails_with("model.onnx.data", "already exists")


def test_top_down_apply_crops_as_the_estimator_does(tmp_path):
    estimator = crnet_jax.load(save_high_gain_model(tmp_path, create_tiny_top_down_config()))
    image = np.random.default_rng(0).integers(0, 256, (120, 120, 3), np.uint8)
    boxes = [[59.5 - 19.2, 49.5 - 25.6, 59.5 + 19.2, 49.5 + 25.6]]  # a pixel-aligned crop
    outputs = jax.jit(estimator.apply)(estimator.variables, image, np.float32(boxes))
    expected = estimator(image, boxes)
    np.testing.assert_allclose(outputs.keypoints, expected.keypoints, atol=1e-3)
    np.testing.assert_allclose(outputs.scores, expected.scores, atol=1e-3)


def test_export_does_not_overwrite_another_file(tmp_path):
    model = save_high_gain_model(tmp_path, create_tiny_config())
    result = run_crnet("export", model, "--out", model / "model.safetensors", "--format", "onnx")
    result.assert_fails_with("model.safetensors", "exists")


def test_bottom_up_export_rejects_box_count(model, tmp_path):
    result = run_crnet("export", model, "--out", tmp_path / "model.onnx", "--box-count", 2)
    result.assert_fails_with("bottom-up", "boxes")
