"""Top-down models: training to a score, resuming, several devices and the real detector."""

import json

import numpy as np
import pytest
from PIL import Image

from input_pipeline.synthetic.stick_figures import write_split
from tests.helpers.runs import read_weight_bytes
from tests.helpers.support import run_crnet, run_python, write_dataset


def test_narrow_clgs_learns_the_synthetic_figures(tmp_path):
    data, workdir = tmp_path / "figures", tmp_path / "run"
    for seed, (split, image_count) in enumerate({"train": 600, "val": 10, "test": 40}.items()):
        write_split(data, split, image_count, seed)
    result = run_crnet("train", "demo_clgs", "--data", data, "--workdir", workdir, "--steps", 400)
    assert result.json["step"] == 400 and "ground-truth boxes" in result.stderr
    report = run_crnet("eval", workdir, "--data", data, "--split", "test").json
    assert report["AP"] >= 0.6 and report["boxes"] == "ground-truth boxes"


def test_resumed_finetune_on_another_skeleton_is_bit_identical(top_down_model, tmp_path):
    data = write_dataset(tmp_path / "data")
    command = "train", "finetune_topdown", "--data", data, "--init", top_down_model, "--steps", 4
    assert run_crnet(*command, "--workdir", tmp_path / "uninterrupted").json["step"] == 4
    command += "--workdir", tmp_path / "resumed"
    assert run_crnet(*command, "--stop-at", 2).json["step"] == 2
    assert run_crnet(*command, "--workers", 1).json["step"] == 4
    assert read_weight_bytes(tmp_path / "resumed") == read_weight_bytes(tmp_path / "uninterrupted")


def test_score_is_independent_of_batch_size_and_device_count(top_down_model, tmp_path):
    write_split(tmp_path, "test", 40, seed=2)
    command = "eval", top_down_model, "--data", tmp_path, "--split", "test"
    expected = run_crnet(*command).json
    report = run_python(
        "-m", "experiments", *command, "--batch-size", 6, "--json", device_count=2
    ).json
    assert report["AP"] == pytest.approx(expected["AP"], abs=2e-3)
    assert report["predictions"] == expected["predictions"]


def test_real_detector_finds_the_people_in_a_photograph(top_down_model, real_data, hub, tmp_path):
    hub("facebook/detr-resnet-50")
    image_path = real_data / "coco" / "val2017" / "000000397133.jpg"
    one_row_path = tmp_path / "one_row.png"
    Image.new("RGB", (900, 1)).save(one_row_path)
    command = "predict", top_down_model, image_path
    report = run_crnet(*command, one_row_path, "--out", tmp_path, "--no-draw").json
    assert report["images"] == 2 and "facebook/detr-resnet-50" in report["boxes"]
    entries = json.loads((tmp_path / "poses.json").read_text())
    coco_boxes = [[0, 263, 62, 37], [389, 70, 109, 278]]
    np.testing.assert_allclose(sorted(e["source_bbox"] for e in entries), coco_boxes, atol=5)

    command += "--out", tmp_path
    run_crnet(*command, "--detector-label", "dragon").assert_fails_with("dragon", "zebra")
    run_crnet(*command, "--detector", tmp_path).assert_fails_with(tmp_path, "cannot be loaded")
