"""`crnet eval` with the stored bottom-up model."""

import json
from pathlib import Path

import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tests.helpers.eval_datasets import write_mixed_shape_dataset
from tests.helpers.support import run_crnet, write_dataset, write_json_file


@pytest.fixture
def data(model, tmp_path):
    return write_mixed_shape_dataset(model / "figures", tmp_path)


@pytest.fixture(scope="module")
def reference_eval(model, tmp_path_factory):
    """The annotation file, results file and report of `crnet eval` on an unmodified `data`."""
    directory = tmp_path_factory.mktemp("eval")
    data = write_mixed_shape_dataset(model / "figures", directory)
    results_path = directory / "results.json"
    return data, results_path, run_crnet("eval", model, "--data", data, "--out", results_path).json


@pytest.fixture(scope="module")
def expected_ap(reference_eval):
    return reference_eval[2]["AP"]


def test_eval_agrees_with_pycocotools(reference_eval):
    data, results_path, report = reference_eval
    ground_truth = COCO(data)
    evaluation = COCOeval(ground_truth, ground_truth.loadRes(str(results_path)), "keypoints")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    assert report["AP"] > 0.3
    names = ["AP", "AP50", "AP75", "APm", "APl", "AR"]
    scores = [-1 if report[name] is None else report[name] for name in names]
    assert scores == pytest.approx(evaluation.stats[:6])


def test_image_list_gives_a_test_dev_results_file(model, data, tmp_path):
    images = [
        image | {"id": 1000 - image["id"]} for image in json.loads(data.read_text())["images"]
    ]
    categories = [{"id": 1, "name": "person"}, {"id": 2, "name": "bicycle"}]
    image_list = write_json_file(
        tmp_path / "image_info.json", {"images": images, "categories": categories}
    )

    report = run_crnet("eval", model, "--data", image_list).json

    assert "AP" not in report
    results = json.loads(Path(report["results_file"]).read_text())
    assert {entry["image_id"] for entry in results} == {996, 997, 998, 999, 1000}
    for entry in results:
        assert set(entry) == {"image_id", "category_id", "keypoints", "score"}
        assert entry["category_id"] == 1 and len(entry["keypoints"]) == 51
    assert len(COCO(image_list).loadRes(results).anns) == len(results)


def test_string_image_ids_and_duplicate_annotation_ids_keep_the_score(model, data, expected_ap):
    content = json.loads(data.read_text())
    for image in content["images"]:
        image["id"] = f"frame {image['id']}"
    for annotation in content["annotations"]:
        annotation.update(image_id=f"frame {annotation['image_id']}", id=0)
    write_json_file(data, content)
    assert run_crnet("eval", model, "--data", data).json["AP"] == expected_ap


def test_predict_then_score_equals_eval(model, data, expected_ap, tmp_path):
    assert run_crnet("predict", model, data.parent, "--out", tmp_path / "out").status == 0
    flags = "--annotations", data, "--predictions", tmp_path / "out" / "poses.json"
    assert run_crnet("score", *flags).json["AP"] == expected_ap


def test_eval_rejects_another_skeleton(model, tmp_path):
    result = run_crnet("eval", model, "--data", write_dataset(tmp_path))
    result.assert_fails_with("has the keypoints", "left_paw")


def test_eval_does_not_overwrite_annotations(model, data):
    original_content = data.read_bytes()
    run_crnet("eval", model, "--data", data, "--out", data).assert_fails_with("not a results file")
    assert data.read_bytes() == original_content
