"""Extensions outside the checkout, each command in a new process."""

import json

import jax
import numpy as np
import pytest

from crnet_jax.io.images import read_image
from tests.helpers.extensions import copy_example, write_code_blocks
from tests.helpers.runs import read_weight_bytes
from tests.helpers.support import run_python, write_dataset


def run_command(directory, *arguments, **variables):
    return run_python("-m", "experiments", *arguments, "--json", cwd=directory, **variables)


@pytest.fixture(scope="module")
def example(tmp_path_factory, model):
    """The directory of a trained copy of the example, its data, and its training command."""
    directory = copy_example(tmp_path_factory.mktemp("example")).parent
    data = model / "figures" / "annotations" / "person_keypoints_val.json"
    flags = "--steps", 300, "--val-data", "none", "--loss.delta", 0.25
    command = "train", "recipe.py", "--data", data, *flags
    assert run_command(directory, *command, "--workdir", "run").json["step"] == 300
    return directory, data, command


def test_example_resumes_to_same_weights_with_loader_workers(example):
    directory, _, command = example
    command = *command, "--workdir", "resumed"
    assert run_command(directory, *command, "--stop-at", 290).json["step"] == 290
    run_command(directory, *command, "--loss.delta", 1).assert_fails_with("loss.delta was 0.25")
    assert run_command(directory, *command, "--workers", 1).json["step"] == 300
    assert read_weight_bytes(directory / "resumed") == read_weight_bytes(directory / "run")


def test_example_evaluates_predicts_and_exports(example, image_paths):
    directory, data, _ = example
    plugin = "--plugin", "recipe.py"
    assert run_command(directory, "eval", "run", "--data", data, *plugin).json["AP50"] > 0.5

    image = image_paths[0]
    flags = "--boxes", "whole-image", "--out", "out"
    assert run_command(directory, "predict", "run", image, *flags, *plugin).json["poses"] == 1
    (entry,) = json.loads((directory / "out" / "poses.json").read_text())

    pixels = read_image(image)
    height, width, _ = pixels.shape
    flags = "--out", "model.stablehlo", "--image-size", f"{width}x{height}"
    assert run_command(directory, "export", "run", *flags, *plugin).json["format"] == "stablehlo"
    exported = jax.export.deserialize(bytearray((directory / "model.stablehlo").read_bytes()))
    result = exported.call(pixels, np.array([[0, 0, width, height]], np.float32))
    expected = np.reshape(entry["keypoints"], (-1, 3))
    np.testing.assert_allclose(result["keypoint_scores"][0], expected[:, 2], atol=0.1)


def test_example_model_needs_its_plugin(example, tmp_path):
    directory, *_ = example
    run_command(directory, "info", "run").assert_fails_with("LayerNormBackbone", "--plugin")

    metadata = tmp_path / "my_lab-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: my_lab\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[crnet_jax.plugins]\nmy_lab = recipe\n")
    installed = run_command(directory, "info", "run", PYTHONPATH=tmp_path).json
    assert installed == run_command(directory, "info", "recipe").json


def test_documented_backbone_format_and_evaluator_train(tmp_path):
    markers = "PatchBackbone", "CsvFormat", "StrictEvaluator"
    path = write_code_blocks(tmp_path / "mine.py", "extending.md", *markers)
    recipe = """
from experiments.api import BottomUpRecipe
RECIPE = BottomUpRecipe(init="none", backbone=PatchBackbone(8), input_size=56, steps=2)
"""
    code = path.read_text().replace("images, skeleton)", 'images, skeleton, protocol="coco_ap75")')
    path.write_text(code + recipe)
    write_dataset(tmp_path, image_count=10)
    (tmp_path / "labels.csv").write_text("".join(f"{i}.png,10,20,40,{30 + i}\n" for i in range(10)))

    flags = (
        "--network.head-widths",
        4,
        4,
        4,
        "--network.no-refined",
        "--batch-size",
        2,
        "--workdir",
        "run",
    )
    result = run_command(tmp_path, "train", "mine.py", "--data", "labels.csv", *flags)
    assert result.json["step"] == 2
    assert "validation AP75" in result.stderr
