"""`crnet score` on COCO results files."""

import json
import math

import pytest

from tests.helpers.support import run_crnet, write_dataset, write_json_file


def run_score(annotations, predictions, *flags):
    return run_crnet("score", "--annotations", annotations, "--predictions", predictions, *flags)


def create_perfect_results(path):
    annotations = json.loads(path.read_text())["annotations"]
    names = ("image_id", "category_id", "keypoints")
    return [{name: annotation[name] for name in names} | {"score": 1} for annotation in annotations]


@pytest.mark.parametrize(
    ("annotations", "predictions", "expected"),
    [
        (
            "faster_coco_eval/gt_dataset.json",
            "faster_coco_eval/dt_dataset.json",
            [0.504884, 0.722772, 0.633663, 0.466337, 0.750495, 0.518182],
        ),
        (
            "xtcocoapi/example_coco_val.json",
            "xtcocoapi/example_coco_preds.json",
            [0.860890, 0.993145, 0.910891],
        ),
        (
            "crowdpose/example_crowdpose_val.json",
            "crowdpose/example_crowdpose_preds.json",
            [0.787722],
        ),
    ],
)
def test_scores_match_published_values(real_data, annotations, predictions, expected):
    report = run_score(
        real_data / "predictions" / annotations, real_data / "predictions" / predictions
    ).json
    scores = [report[name] for name in ("AP", "AP50", "AP75", "APm", "APl", "AR")]
    assert scores[: len(expected)] == pytest.approx(expected, abs=1e-6)


def test_ground_truth_scores_one_and_empty_results_score_zero(tmp_path):
    annotations = write_dataset(tmp_path)
    predictions = write_json_file(
        tmp_path / "predictions.json", create_perfect_results(annotations)
    )
    report = run_score(annotations, predictions).json
    assert report["AP"] == pytest.approx(1) and report["APl"] is None
    result = run_score(annotations, write_json_file(predictions, []))
    assert result.json["AP"] == 0 and "no poses" in result.stderr


@pytest.mark.parametrize(("flags", "sigma"), [([], 0.07), (["--sigmas", 0.2], 0.2)])
def test_per_keypoint_metrics_match_closed_forms(tmp_path, flags, sigma):
    annotations = write_dataset(tmp_path)
    results = create_perfect_results(annotations)[1:][::-1]  # omits one of the eight instances
    for result in results:
        result["keypoints"][3] += 1.4  # within the PCK threshold, 5% of a 30-pixel box
        result["keypoints"][6] += 3
        result["keypoints"][7] += 4
    results.append(results[-1] | {"keypoints": [500, 500, 1] * 5, "score": 2})
    predictions = write_json_file(tmp_path / "predictions.json", results)
    rows = run_score(annotations, predictions, *flags).json["per_keypoint"]
    for row, error, pck in zip(rows, [0, 1.4, 5, 0, 0], [1, 1, 0, 1, 1], strict=True):
        similarity = math.exp(-(error**2) / (2 * 500 * (2 * sigma) ** 2))
        assert row["labelled"] == 8 and row["pixel_error"] == pytest.approx(error)
        assert [row["OKS"], row["PCK"]] == pytest.approx([similarity * 7 / 8, pck * 7 / 8])
    result = run_score(annotations, predictions, "--sigmas", 0.1, 0.1)
    result.assert_fails_with("sigmas must be 5 positive finite values")


def test_matching_is_by_category_only_if_predictions_have_several(tmp_path):
    def add_second_category(content):
        content["categories"].append(content["categories"][0] | {"id": 2})
        for annotation in content["annotations"][::2]:
            annotation["category_id"] = 2

    annotations = write_dataset(tmp_path, modify_content=add_second_category)
    for category_map, expected_ap in [({1: 1, 2: 2}, 1), ({1: 2, 2: 1}, 0), ({1: 1, 2: 1}, 1)]:
        results = [
            entry | {"category_id": category_map[entry["category_id"]]}
            for entry in create_perfect_results(annotations)
        ]
        predictions = write_json_file(tmp_path / "predictions.json", results)
        assert run_score(annotations, predictions).json["AP"] == pytest.approx(expected_ap)


@pytest.mark.parametrize(
    ("invalid_fields", "cause"),
    [
        ({"image_id": 99}, "image 99"),
        ({"file_name": "other.jpg"}, "other.jpg"),
        ({"keypoints": [1, 2, 3]}, "not 15"),
        ({"score": float("nan")}, "NaN"),
        ({"score": "high"}, "score"),
    ],
)
def test_invalid_prediction_error_names_file_and_cause(tmp_path, invalid_fields, cause):
    annotations = write_dataset(tmp_path)
    entry = create_perfect_results(annotations)[0] | invalid_fields
    predictions = write_json_file(tmp_path / "predictions.json", [entry])
    run_score(annotations, predictions).assert_fails_with("predictions.json", cause)
