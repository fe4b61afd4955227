"""`crnet predict` on images, with the stored bottom-up model."""

import json
import shutil

import numpy as np
from PIL import Image

import crnet_jax
from tests.helpers.support import run_crnet


def read_files(directory):
    """Return the content of every file under `directory`, by relative path."""
    paths = [path for path in directory.rglob("*") if path.is_file()]
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}


def test_outputs_overwrite_neither_each_other_nor_an_input(model, image_paths, tmp_path):
    names = ["a/cat photo.jpg", "a/cat photo.png", "b/cat photo.jpg", "b/[red].JPG"]
    for name, image_path in zip(names, image_paths, strict=False):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.open(image_path).save(tmp_path / name)
    (tmp_path / "a" / "._cat photo.jpg").write_text("a macOS resource fork")
    input_files = read_files(tmp_path)

    for _ in range(2):  # the second run must not read the first run's visualizations as inputs
        report = run_crnet("predict", model, tmp_path, tmp_path / names[0], "--out", tmp_path).json
        assert report["images"] == 4

    all_files = read_files(tmp_path)
    assert input_files.items() <= all_files.items()
    expected_outputs = {"poses.json", "poses.csv", *(f"{name}.poses.jpg" for name in names)}
    assert all_files.keys() - input_files.keys() == expected_outputs
    entries = json.loads(all_files["poses.json"])
    assert {entry["file_name"] for entry in entries} == {str(tmp_path / name) for name in names}
    assert len({entry["image_id"] for entry in entries}) == 4


def test_unreadable_file_is_reported_and_the_others_are_processed(model, image_paths, tmp_path):
    shutil.copy(image_paths[0], tmp_path / "valid.jpg")
    (tmp_path / "truncated.jpg").write_bytes(image_paths[0].read_bytes()[:900])
    result = run_crnet("predict", model, tmp_path, "--out", tmp_path / "out")
    assert result.status == 1
    assert f"could not read {tmp_path / 'truncated.jpg'}: " in result.stderr
    assert set(read_files(tmp_path / "out")) == {"valid.jpg.poses.jpg", "poses.json", "poses.csv"}


def test_image_without_instances_gives_an_empty_list(model, tmp_path):
    Image.new("RGB", (90, 90)).save(tmp_path / "black.png")
    assert run_crnet("predict", model, tmp_path, "--out", tmp_path / "out").json["poses"] == 0
    assert json.loads((tmp_path / "out" / "poses.json").read_text()) == []


def test_hard_link_target_and_unrelated_csv_are_not_overwritten(model, image_paths, tmp_path):
    image_path = shutil.copy(image_paths[0], tmp_path / "a.jpg")
    output_directory = tmp_path / "out"
    output_directory.mkdir()
    (output_directory / "a.jpg.poses.jpg").hardlink_to(image_path)
    (output_directory / "poses.csv").write_text("my,own,labels")
    command = "predict", model, image_path, "--out", output_directory
    run_crnet(*command).assert_fails_with("poses.csv", "exists")
    (output_directory / "poses.csv").unlink()
    assert run_crnet(*command).json["images"] == 1
    assert image_path.read_bytes() == image_paths[0].read_bytes()


def test_missing_inputs_are_rejected(model, tmp_path):
    result = run_crnet("predict", model, tmp_path / "typo.jpg", "--out", tmp_path)
    result.assert_fails_with("typo.jpg", "no such file")
    run_crnet("predict", model, tmp_path, "--out", tmp_path).assert_fails_with("no images")


def test_panorama_gives_the_instances_of_its_parts(model, image_paths):
    estimator = crnet_jax.load(model)
    images = [np.asarray(Image.open(path)) for path in image_paths[:10]]
    panorama = np.hstack(images)
    expected_count = sum((poses.scores > 0.3).sum() for poses in estimator(images))
    instance_count = (estimator(panorama).scores > 0.3).sum()
    assert expected_count > estimator.config.decoder.max_people
    assert 0.8 <= instance_count / expected_count <= 1.2
    assert len(crnet_jax.load(model, max_people=3)(panorama)) == 3


def test_reaching_max_people_is_reported_and_min_score_filters_poses(model, image_paths, tmp_path):
    command = "predict", model, *image_paths[:5], "--out", tmp_path
    result = run_crnet(*command, "--max-people", 1)
    assert result.json["reached_max_people"] == 5 and "raise --max-people" in result.stderr
    assert run_crnet(*command).json["reached_max_people"] == 0
    scores = [entry["score"] for entry in json.loads((tmp_path / "poses.json").read_text())]
    min_score = np.median(scores) + 1e-4
    expected_count = sum(score >= min_score for score in scores)
    assert 0 < expected_count < len(scores)
    assert run_crnet(*command, "--min-score", min_score).json["poses"] == expected_count
