"""Predictions with known scores, on the irregular annotations that real datasets have."""

import json
import shutil

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from crnet_jax.io.model_io import Provenance, read_model, save_model
from experiments.cli import main
from input_pipeline.transforms.masks import rasterize_regions
from tests.helpers.exports import export_yolo
from tests.helpers.runs import get_small_run_command, read_logged_scalars
from tests.helpers.support import read_coco, run_crnet, write_dataset, write_json_file


def shift_keypoints(flat_keypoints, x_offset, y_offset):
    keypoints = np.reshape(flat_keypoints, (-1, 3)) + np.array([x_offset, y_offset, 0])
    return keypoints.ravel().tolist()


def create_predictions(path, offset=0.0):
    """Return the annotations at `path` as results, shifted right by `offset` pixels."""
    return [
        {
            "image_id": annotation["image_id"],
            "category_id": annotation["category_id"],
            "keypoints": shift_keypoints(annotation["keypoints"], offset, 0),
            "score": 0.9,
        }
        for annotation in json.loads(path.read_text())["annotations"]
    ]


def run_score(annotations, predictions, tmp_path, *flags):
    path = write_json_file(tmp_path / "predictions.json", predictions)
    return run_crnet("score", "--annotations", annotations, "--predictions", path, *flags)


def create_annotation_updater(**fields):
    def update_annotations(content):
        for annotation in content["annotations"]:
            annotation.update(fields)

    return update_annotations


def test_detection_cap_rises_to_the_instance_count_and_agrees_with_pycocotools(tmp_path):
    def add_instances(content):
        template = content["annotations"][0]
        for index in range(1, 29):
            keypoints = shift_keypoints(template["keypoints"], 0, 50 * index)
            content["annotations"].append(template | {"id": 100 + index, "keypoints": keypoints})
        create_annotation_updater(num_keypoints=5)(content)

    path = write_dataset(tmp_path, modify_content=add_instances)
    report = run_score(path, create_predictions(path), tmp_path).json
    assert (report["AP"], report["max_detections"]) == (pytest.approx(1), 30)

    report = run_score(path, create_predictions(path, offset=2)[3:], tmp_path).json
    ground_truth = COCO(path)
    evaluation = COCOeval(
        ground_truth, ground_truth.loadRes(str(tmp_path / "predictions.json")), "keypoints"
    )
    evaluation.params.maxDets = [30]
    evaluation.params.kpt_oks_sigmas = np.full(5, 0.07)
    evaluation.evaluate()
    evaluation.accumulate()
    assert report["AP"] == pytest.approx(evaluation.eval["precision"][:, :, 0, 0, 0].mean())
    assert 0 < report["AP"] < 0.9


@pytest.mark.parametrize("area", [1, 0.19, 80 * 60])
def test_placeholder_area_is_estimated_and_reported(tmp_path, area):
    path = write_dataset(tmp_path, modify_content=create_annotation_updater(area=area))
    assert read_coco(path).images[0].areas.tolist() == pytest.approx([0.53 * 900] * 2)
    assert run_score(path, create_predictions(path, 0.5), tmp_path).json["AP"] == pytest.approx(1)
    result = run_crnet("data", "check", path)
    assert "8 annotations have an area that is implausible" in result.stdout


@pytest.mark.parametrize("box", [None, [0, 0, 0, 0], [10, 10, 0, 30], [0.1, 0.1, 0.2, 0.5]])
def test_collinear_keypoints_take_their_scale_from_the_long_side(tmp_path, box):
    change = create_annotation_updater(keypoints=[10, 10, 2, 10, 40, 2], bbox=box, area=0)
    path = write_dataset(tmp_path, ["head", "tail"], modify_content=change)
    assert read_coco(path).images[0].areas[0] == pytest.approx(0.53 * 900)
    assert run_score(path, create_predictions(path, 0.1), tmp_path).json["AP"] == pytest.approx(1)


def test_single_points_have_pixel_errors_and_no_ap(tmp_path):
    path = write_dataset(
        tmp_path, ["center"], modify_content=create_annotation_updater(bbox=None, area=0)
    )
    report = run_score(path, create_predictions(path, 3)[1:], tmp_path).json
    assert report["AP"] is None and "no scale" in report["ap_unavailable"]
    assert (report["mean_pixel_error"], report["rmse"], report["missed_instances"]) == (3, 3, 1)


def test_a_single_point_among_scaled_instances_is_ignored_in_ap(tmp_path):
    def keep_one_keypoint(content):
        content["annotations"][0].update(keypoints=[9, 9, 2] + [0] * 12, bbox=None, area=None)

    path = write_dataset(tmp_path, modify_content=keep_one_keypoint)
    report = run_score(path, create_predictions(path, 0.1), tmp_path).json
    assert (report["AP"], report["instances_without_scale"]) == (pytest.approx(1), 1)


def test_training_on_single_points_selects_the_lowest_pixel_error(tmp_path):
    change = create_annotation_updater(bbox=None, area=0)
    path = write_dataset(tmp_path / "data", ["center"], image_count=10, modify_content=change)
    flags = "--steps", 4, "--every.validate", 1, "--decoder.threshold", 0
    assert run_crnet(*get_small_run_command(path, tmp_path / "run", *flags, "--stop-at", 1)).json
    best_directory = tmp_path / "run" / "best"
    legacy_provenance = Provenance(1, validation_ap=0)  # release 0.5 stored no pixel error
    save_model(best_directory, *read_model(best_directory), legacy_provenance)
    report = run_crnet(*get_small_run_command(path, tmp_path / "run", *flags)).json
    errors = read_logged_scalars(tmp_path / "run")["validation/pixel_error"]
    del errors[1]
    assert len(set(errors.values())) > 1 and report["validation_ap"] is None
    assert report["validation_pixel_error"] == pytest.approx(min(errors.values()))
    html_path = tmp_path / "report.html"
    report = run_crnet("eval", tmp_path / "run", "--data", path, "--report", html_path).json
    assert report["AP"] is None and "without a scale" in html_path.read_text()


@pytest.mark.parametrize("is_prepared", [False, True])
def test_posetrack_regions_and_unlabelled_frames_are_ignored(tmp_path, is_prepared):
    def mark_unlabelled(content):
        content["annotations"] = content["annotations"][1:6:2]
        for image in content["images"]:
            image.update(ignore_regions_x=[[0, 40, 40, 0]], ignore_regions_y=[[0, 0, 59, 59]])
        content["images"][3]["is_labeled"] = False

    predictions = create_predictions(write_dataset(tmp_path / "data"))
    path = write_dataset(tmp_path / "data", modify_content=mark_unlabelled)
    if is_prepared:
        assert run_crnet("data", "prepare", path, "--out", tmp_path / "prepared").json
        path = tmp_path / "prepared"
    report = run_score(path, predictions, tmp_path).json
    assert (report["AP"], report["images"]) == (pytest.approx(1), 3)
    mask = rasterize_regions(read_coco(path).images[0].unlabelled_regions, (60, 80))
    assert mask[5:55, 2:38].all() and not mask[:, 42:].any()
    false_positive = predictions[1] | {"keypoints": [70, 5, 1] * 5, "score": 1}
    assert run_score(path, [false_positive, *predictions], tmp_path).json["AP"] < 0.9


@pytest.mark.parametrize("convert_stem", [int, str])
def test_yolo_results_match_by_stem_and_need_known_categories(tmp_path, convert_stem):
    path = write_dataset(tmp_path / "coco")
    data = export_yolo(path, path.parent, tmp_path / "yolo", "val", names={0: "a", 1: "b"})
    entries = [
        entry | {"image_id": convert_stem(entry["image_id"] - 1)}
        for entry in create_predictions(path)
    ]
    assert run_score(data, entries, tmp_path).json["AP"] == pytest.approx(1)
    absent_class = entries[0] | {"category_id": 2}
    assert run_score(data, [*entries, absent_class], tmp_path).json["AP"] == pytest.approx(1)
    result = run_score(data, [*entries, entries[0] | {"category_id": 0}], tmp_path)
    assert result.status == 1 and "[0, 1]" in result.stderr and "[1, 2]" in result.stderr


@pytest.mark.parametrize("other_name", ["test", "day2"])
def test_same_file_name_in_another_directory_is_not_scored(tmp_path, other_name):
    names = "val", other_name
    paths = {name: write_dataset(tmp_path / name, seed=seed) for seed, name in enumerate(names)}

    def create_entries(name, prefix):
        return [
            entry | {"file_name": f"{prefix}/{entry['image_id'] - 1}.png"}
            for entry in create_predictions(paths[name])
        ]

    entries = create_entries(other_name, f"data/{other_name}")
    result = run_score(paths["val"], entries + create_entries("val", "data/val"), tmp_path)
    assert result.json["AP"] == pytest.approx(1) and "8 of 16 entries" in result.stderr
    assert "does not list" in run_score(paths["val"], entries, tmp_path).stderr
    copied_directory = shutil.copytree(tmp_path / "val", tmp_path / "copy")
    for prefix in (copied_directory, "/another/machine/photos"):
        report = run_score(paths["val"], create_entries("val", prefix), tmp_path).json
        assert report["AP"] == pytest.approx(1)


def test_json_and_text_reports_include_sigmas(tmp_path, capsys):
    path = write_dataset(tmp_path, list(map(str, range(1, 18))))
    assert run_score(path, create_predictions(path), tmp_path).json["sigmas"] == [0.07] * 17
    main.run(["score", "--annotations", str(path), "--predictions", f"{tmp_path}/predictions.json"])
    output = capsys.readouterr().out
    assert "OKS sigmas: 0.07 for every keypoint" in output and "best 20 detections" in output


def test_score_cutoff_excludes_and_counts_low_scoring_keypoints(tmp_path):
    path = write_dataset(tmp_path)
    predictions = create_predictions(path, 1)
    predictions[0]["keypoints"][0] += 8
    predictions[0]["keypoints"][2] = 0.7
    names = "mean_pixel_error_above_cutoff", "keypoints_below_cutoff"
    for flags, expected in [((), [1.2, 0]), (("--score-cutoff", 0.8), [1, 1])]:
        report = run_score(path, predictions, tmp_path, *flags).json
        assert [report[name] for name in names] == pytest.approx(expected)
    run_score(path, predictions, tmp_path, "--score-cutoff", 60).assert_fails_with("score_cutoff")
