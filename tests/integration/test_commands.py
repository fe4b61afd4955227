"""The commands `info`, `data check` and `data show`."""

import shutil

import pytest
from PIL import Image

from tests.helpers.support import ROOT, TINY_FLAGS, run_crnet, write_dataset


@pytest.mark.parametrize(
    ("recipe", "paper_params", "tolerance"),
    [
        ("coco_w32", 30.2e6, 0.02),
        ("coco_w48", 68.5e6, 0.03),
        ("coco_hrnet_w32", 28.5e6, 0.002),
        ("coco_higherhrnet_w32", 28.6e6, 0.002),
        ("coco_higherhrnet_w48", 63.8e6, 0.002),
    ],
)
def test_parameter_count_matches_paper(recipe, paper_params, tolerance):
    assert run_crnet("info", recipe).json["params"] == pytest.approx(paper_params, rel=tolerance)


def test_multiply_adds_match_per_layer_count():
    report = run_crnet("info", "coco_hrnet_w32", *TINY_FLAGS).json
    macs_at_32 = 27 * 4
    stem = 36 * 4
    bottleneck = 4 * 4 + 36 * 4 + 2 * 4 * 16
    transition = 144 * 4
    macs_at_16 = stem + bottleneck + transition + 2 * 36 * 4 + 4 * 34
    macs_at_8 = 144 * 8 + 2 * 72 * 8 + 8 * 4
    expected_macs = 32**2 * macs_at_32 + 16**2 * macs_at_16 + 8**2 * macs_at_8
    assert report["gmacs"] == pytest.approx(expected_macs / 1e9)


def test_info_accepts_model(model):
    assert run_crnet("info", model).json == run_crnet("info", "demo").json
    run_crnet("info", model, "--steps", 3).assert_fails_with("only a recipe takes --steps 3")
    run_crnet("info", "coco_w33").assert_fails_with("neither a model nor a recipe", "coco_w32")


def test_info_shows_edit_to_recipe_file(tmp_path):
    path = tmp_path / "my_recipe.py"
    source = (ROOT / "experiments" / "demo.py").read_text()
    path.write_text(source.replace("width=24", "width=8"))
    report = run_crnet("info", path).json
    assert report == run_crnet("info", "demo", "--network.width", 8).json
    assert report["params"] < run_crnet("info", "demo").json["params"]


def test_ceiling_ap_drops_without_subpixel_decoding(tmp_path):
    command = ["data", "check", write_dataset(tmp_path), "--recipe", "coco_w32", "--input-size", 64]
    assert run_crnet(*command).json["ceiling_ap"] == pytest.approx(1)
    assert run_crnet(*command, "--decoder.subpixel", "none").json["ceiling_ap"] < 0.9


def test_data_check_reports_each_problem(tmp_path):
    def corrupt_annotations(content):
        content["images"][0].update(width=60, height=80)
        content["annotations"][6]["keypoints"][0] = 500
        content["annotations"][8]["keypoints"].pop()
        content["annotations"][10]["id"] = 12
        content["images"].append(content["images"][5] | {"file_name": "copy.png"})

    train = write_dataset(
        tmp_path / "train", image_count=6, modify_content=corrupt_annotations
    ).parent
    valid = write_dataset(tmp_path / "valid", seed=1).parent
    (train / "1.png").unlink()
    (train / "2.png").write_bytes((train / "2.png").read_bytes()[:-200])
    shutil.copy(train / "5.png", train / "copy.png")
    shutil.copy(train / "4.png", valid / "0.png")
    result = run_crnet("data", "check", tmp_path)
    report = result._replace(status=0).json
    assert result.status == 1 and report["sizes"]["median"] == 30
    expected = [
        ("labels.json", "2 images have the id 6"),
        ("labels.json", "annotation 9 of image 5", "14 keypoint values"),
        ("image 1", "0.png", "EXIF"),
        ("image 2", "1.png", "No such file"),
        ("image 3", "2.png", "truncated"),
        ("labels.json", "2 annotations have the id 12"),
        ("image 4", "3.png", "outside"),
        ("image 5", "train/4.png", "both splits", "valid/0.png"),
    ]
    for problem, fragments in zip(report["problems"], expected, strict=True):
        assert all(fragment in problem for fragment in fragments), problem


def test_data_show_draws_labels_and_both_targets(tmp_path):
    data = write_dataset(tmp_path)
    report = run_crnet(
        "data", "show", data, "--out", tmp_path, "--count", 2, "--input-size", 96
    ).json
    assert [Image.open(path).size for path in report["files"]] == [(3 * 96, 96)] * 2
