"""The commands on top-down models, mostly with the stored CLGS for the synthetic figures."""

import json
import shutil
import sys

import numpy as np
import pytest
from PIL import Image

import crnet_jax
from crnet_jax.io.model_io import read_config
from input_pipeline.formats.registry import open_dataset
from input_pipeline.synthetic.stick_figures import get_annotation_path, write_split
from tests.helpers.support import ROOT, run_crnet, write_dataset, write_json_file


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """A directory of synthetic figures. Seed 2 is that of the stored model's test split."""
    directory = tmp_path_factory.mktemp("figures")
    write_split(directory, "test", 40, seed=2)
    return directory


def run_eval(model, data, *flags):
    return run_crnet("eval", model, "--data", data, "--split", "test", *flags)


@pytest.fixture
def detections_path(data, tmp_path):
    """A file with each ground-truth box, and a shifted duplicate with a lower score."""
    entries = []
    for annotation in json.loads(get_annotation_path(data, "test").read_text())["annotations"]:
        x, y, width, height = annotation["bbox"]
        for score, shift in [(0.9, 0), (0.8, 0.5)]:
            entry = {"image_id": annotation["image_id"], "category_id": 1, "score": score}
            entries.append(entry | {"bbox": [x + shift, y, width, height]})
    return write_json_file(tmp_path / "detections.json", entries)


@pytest.fixture(scope="module")
def ground_truth_report(top_down_model, data):
    """The report of `crnet eval` with the ground-truth boxes."""
    return run_eval(top_down_model, data).json


@pytest.fixture(scope="module")
def finetuned_run(top_down_model, tmp_path_factory):
    """The workdir, annotation file and `Result` of one step on another skeleton."""
    paws_data = write_dataset(tmp_path_factory.mktemp("paws"))
    workdir = tmp_path_factory.mktemp("finetuned")
    flags = "--data", paws_data, "--workdir", workdir, "--init", top_down_model, "--steps", 1
    return workdir, paws_data, run_crnet("train", "finetune_topdown", *flags, "--batch-size", 2)


def test_eval_defaults_to_ground_truth_boxes(ground_truth_report):
    assert ground_truth_report["AP"] >= 0.6
    assert ground_truth_report["boxes"] == "ground-truth boxes"


def test_detections_are_rescored_and_suppressed(
    top_down_model, data, ground_truth_report, detections_path, tmp_path
):
    results_path = tmp_path / "results.json"
    report = run_eval(top_down_model, data, "--boxes", detections_path, "--out", results_path).json
    assert report["boxes"] == f"the boxes of {detections_path}"
    assert report["AP"] == pytest.approx(ground_truth_report["AP"], abs=0.05)
    instance_count = ground_truth_report["predictions"]
    assert instance_count <= report["predictions"] < 1.4 * instance_count
    without_nms = run_eval(top_down_model, data, "--boxes", detections_path, "--nms-threshold", 1)
    assert without_nms.json["predictions"] == len(json.loads(detections_path.read_text()))

    flags = "--annotations", data, "--split", "test", "--predictions", results_path
    assert run_crnet("score", *flags).json["AP"] == report["AP"]
    run_eval(top_down_model, data, "--out", detections_path).assert_fails_with("not a results file")


def test_unlabelled_images_require_boxes(top_down_model, data, detections_path, tmp_path):
    content = json.loads(get_annotation_path(data, "test").read_text())
    image_list = write_json_file(tmp_path / "info.json", {"images": content["images"]})
    command = "eval", top_down_model, "--data", image_list, "--images", data / "test"
    command += "--out", tmp_path / "results"
    run_crnet(*command).assert_fails_with("--boxes FILE or --detector NAME")
    report = run_crnet(*command, "--boxes", detections_path).json
    assert report["predictions"] >= len(content["annotations"])


def test_predict_matches_the_estimator(top_down_model, data, tmp_path):
    image = open_dataset(data, "test").images[0]
    box_path = get_annotation_path(data, "test")
    flags = "--boxes", box_path, "--out", tmp_path
    report = run_crnet("predict", top_down_model, image.file, *flags).json
    assert report["boxes"] == f"the boxes of {box_path}" and len(list(tmp_path.glob("*.jpg"))) == 1

    poses = crnet_jax.load(top_down_model)(image.file, boxes=image.boxes, box_format="xywh")
    entries = json.loads((tmp_path / "poses.json").read_text())
    keypoints = np.reshape([entry["keypoints"] for entry in entries], (len(image.boxes), -1, 3))
    np.testing.assert_allclose(keypoints[..., :2], poses.keypoints, atol=0.01)
    assert [entry["source_bbox"] for entry in entries] == image.boxes[poses.box_indices].tolist()


def test_whole_image_boxes_skip_an_unreadable_image(top_down_model, tmp_path):
    Image.new("RGB", (30, 40)).save(tmp_path / "a.png")
    (tmp_path / "b.png").write_text("not an image")
    flags = "--boxes", "whole-image", "--out", tmp_path / "out"
    result = run_crnet("predict", top_down_model, tmp_path, *flags)
    assert result.status == 1 and "b.png: not an image" in result.stderr
    (entry,) = json.loads((tmp_path / "out" / "poses.json").read_text())
    assert entry["source_bbox"] == [0, 0, 30, 40]


def test_predict_without_the_detector_extra_suggests_box_sources(
    top_down_model, data, tmp_path, monkeypatch
):
    monkeypatch.setitem(sys.modules, "transformers", None)
    (tmp_path / "config.json").write_text('{"model_type": "yolos"}')
    flags = "--detector", tmp_path, "--out", tmp_path / "out"
    result = run_crnet("predict", top_down_model, data / "test", *flags)
    result.assert_fails_with("model_type is 'yolos'", ".[detector]", "--boxes")


def test_top_down_model_rejects_bottom_up_settings(top_down_model, data, detections_path, tmp_path):
    result = run_eval(top_down_model, data, "--scales", 1, 2)
    result.assert_fails_with("'scales' is not a decoder setting")
    result = run_eval(top_down_model, data, "--boxes", detections_path, "--detector", "x")
    result.assert_fails_with("not from both")
    paths = "--data", write_dataset(tmp_path / "paws"), "--workdir", tmp_path / "run"
    result = run_crnet("train", "finetune", *paths, "--init", top_down_model)
    result.assert_fails_with("is a top-down model", "finetune_topdown")


def test_bottom_up_model_rejects_boxes(model, data, detections_path):
    run_eval(model, data, "--boxes", detections_path).assert_fails_with("takes no --boxes")
    run_eval(model, data, "--detector", "x").assert_fails_with("takes no detector")
    with pytest.raises(crnet_jax.InputError, match="takes no boxes"):
        crnet_jax.load(model)(np.zeros((9, 9, 3), np.uint8), boxes=[])


def test_finetune_on_another_skeleton_reinitializes_only_the_head(finetuned_run):
    workdir, _, result = finetuned_run
    assert result.json["step"] == 1 and "newly initialized: stride-4 head\n" in result.stderr
    assert read_config(workdir / "last").preprocessing.input_shape == (64, 64)


def test_bottom_up_recipe_rejects_a_top_down_workdir(finetuned_run):
    workdir, paws_data, _ = finetuned_run
    flags = "--data", paws_data, "--workdir", workdir
    run_crnet("train", "finetune", *flags).assert_fails_with("other settings")


def test_non_human_skeleton_requires_boxes_or_a_detector_label(finetuned_run, tmp_path):
    workdir, paws_data, _ = finetuned_run
    result = run_crnet("predict", workdir, paws_data.parent, "--out", tmp_path)
    result.assert_fails_with("--detector-label", "--boxes")


def test_recipe_targets_decode_to_the_labels(real_data, tmp_path):
    flags = real_data / "coco", "--recipe", "coco_clgs", "--split", "val"
    assert json.loads(run_crnet("data", "check", *flags).stdout)["ceiling_ap"] >= 0.98
    (path,) = run_crnet("data", "show", *flags, "--count", 1, "--out", tmp_path).json["files"]
    assert Image.open(path).size == (2 * 192, 256)


@pytest.mark.parametrize("name", ["bottom_up", "clgs", "top_down_hrnet"])
def test_format_2_model_directories_load(name, tmp_path):
    directory = shutil.copytree(ROOT / "tests" / "formats" / "v2", tmp_path / "v2")
    expected = json.loads((directory / "expected.json").read_text())[name]
    image = np.sin(np.arange(32 * 32 * 3, dtype=np.float32)).reshape(1, 32, 32, 3)
    estimator = crnet_jax.load(directory / name, precision="float32")
    assert estimator.config.describe_test_settings() == expected["test"]
    norm = np.linalg.norm(estimator.forward(image).heatmaps[0])
    assert norm == pytest.approx(expected["norm"], rel=1e-4)
