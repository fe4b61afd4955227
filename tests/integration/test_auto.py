"""The recipe `auto`, and the settings that it introduces to every recipe."""

import json

import numpy as np
import pytest

from crnet_jax.errors import InputError
from crnet_jax.io.images import read_image_shape
from crnet_jax.io.model_io import read_provenance
from experiments.api import load_recipe
from experiments.api.training import prepare_run
from tests.helpers.runs import get_small_run_command, read_logged_scalars, read_weight_bytes
from tests.helpers.support import TINY_RESNET_FLAGS, run_crnet, write_dataset, write_json_file


def write_labels(directory, extent, image_size=(640, 480), max_degrees=180, counts=(1,)):
    """Write labels, without images, of straight animals that are `extent` pixels long."""
    rng = np.random.default_rng(0)
    width, height = image_size
    images, annotations = [], []
    for image_id in range(40):
        name = f"{image_id}.png"
        images.append({"id": image_id, "file_name": name, "width": width, "height": height})
        for _ in range(counts[image_id % len(counts)]):
            angle = np.radians(rng.uniform(-max_degrees, max_degrees))
            offset = extent / 2 * np.array([np.cos(angle), np.sin(angle)])
            points = np.array(image_size) / 2 + [offset, -offset]
            keypoints = np.column_stack([points, [2, 2]]).ravel().tolist()
            annotations.append({"image_id": image_id, "keypoints": keypoints})
    categories = [{"id": 1, "keypoints": ["head", "tail"]}]
    content = {"images": images, "annotations": annotations, "categories": categories}
    return write_json_file(directory / "labels.json", content)


def derive_recipe(data, overrides=None):
    return prepare_run(load_recipe("auto", overrides), data, None, val_data="none")[0]


@pytest.mark.parametrize(
    ("extent", "image_size", "input_size", "crop_size"),
    [
        (100, (640, 480), 480, 128),  # the images' own resolution
        (30, (640, 480), 768, 96),  # upsampled to an extent of 48
        (5, (640, 480), 960, 96),  # upsampled at most twice
        (0, (640, 480), 480, 96),  # points have no extent
        (900, (3840, 2160), 512, 256),  # downsampled to fit a crop
        (30, (8000, 6000), 4096, 96),  # the largest input size
    ],
)
def test_sizes_follow_the_instances_extent(tmp_path, extent, image_size, input_size, crop_size):
    recipe = derive_recipe(write_labels(tmp_path, extent, image_size))
    assert (recipe.input_size, recipe.augmentation.crop_size) == (input_size, crop_size)


@pytest.mark.parametrize(
    ("extent", "max_degrees", "rotation"), [(400, 5, 15), (400, 180, 180), (100, 5, 180)]
)
def test_rotation_is_limited_only_for_large_aligned_instances(
    tmp_path, extent, max_degrees, rotation
):
    recipe = derive_recipe(write_labels(tmp_path, extent, max_degrees=max_degrees))
    assert recipe.augmentation.rotation == rotation


@pytest.mark.parametrize(
    ("counts", "known_count"), [((2,), 2), ((3,) * 9 + (2,), 3), ((1, 2, 3), None)]
)
def test_instance_count_is_known_only_if_most_images_have_it(tmp_path, counts, known_count):
    recipe = derive_recipe(write_labels(tmp_path, 100, counts=counts))
    assert recipe.decoder.known_instance_count == known_count


def test_overrides_take_precedence_and_the_crop_follows_the_input_size(tmp_path):
    overrides = {"input_size": 960, "steps": 7, "decoder.max_people": 4}
    recipe = derive_recipe(write_labels(tmp_path, 110, counts=(1, 2)), overrides)
    assert (recipe.input_size, recipe.augmentation.crop_size) == (960, 256)
    assert (recipe.steps, recipe.max_minutes, recipe.decoder.known_instance_count) == (7, None, 4)


def test_unreadable_image_without_a_size_is_left_out_of_the_statistics(tmp_path):
    path = write_labels(tmp_path, 100)
    content = json.loads(path.read_text())
    del content["images"][0]["width"], content["images"][0]["height"]
    assert derive_recipe(write_json_file(path, content)).input_size == 480

    for image in content["images"][1:]:
        del image["width"], image["height"]
    with pytest.raises(InputError, match=r"no labelled image is readable, such as .*0\.png"):
        derive_recipe(write_json_file(path, content))


def test_data_show_draws_samples_with_the_derived_settings(tmp_path):
    data = write_dataset(tmp_path / "data")
    result = run_crnet("data", "show", data, "--recipe", "auto", "--out", tmp_path, "--count", 1)
    (path,) = result.json["files"]
    assert read_image_shape(path)[0] == derive_recipe(data).augmentation.crop_size


def test_run_fits_its_time_limit_and_resumes_with_its_stored_choices(tmp_path, monkeypatch):
    data, workdir = write_dataset(tmp_path / "data", image_count=10), tmp_path / "run"
    command = "train", "auto", "--data", data, "--workdir", workdir, "--init", "none"
    command += (*TINY_RESNET_FLAGS, "--batch-size", 2)
    monkeypatch.setattr("experiments.api.training.measure_step_seconds", lambda task: 300)
    result = run_crnet(*command, "--stop-at", 1)
    assert result.json["step"] == 1
    for choice in ("--input-size 96", "--augmentation.rotation 180", "--steps 3:"):
        assert choice in result.stderr

    monkeypatch.setattr("experiments.api.training.measure_step_seconds", lambda task: 1)
    monkeypatch.setattr("experiments.api.auto_settings._MAX_UPSAMPLING", 1)
    assert run_crnet(*command).json["step"] == 3
    assert json.loads((workdir / "run.json").read_text())["settings"]["input_size"] == 96
    run_crnet(*command, "--input-size", 64).assert_fails_with("input_size was 96 and is now 64")


def test_timing_the_step_leaves_the_weights_unchanged(tmp_path):
    data = write_dataset(tmp_path / "data")
    for name, flags in {"plain": (), "timed": ("--max-minutes", 60)}.items():
        result = run_crnet(*get_small_run_command(data, tmp_path / name, "--steps", 2, *flags))
        assert result.json["step"] == 2
    assert "a step takes" in result.stderr
    assert read_weight_bytes(tmp_path / "timed") == read_weight_bytes(tmp_path / "plain")


def test_errors_are_logged_and_select_the_best_model(tmp_path):
    def enlarge_boxes(content):  # so that an untrained model's poses are matched
        for annotation in content["annotations"]:
            annotation["bbox"] = [0, 0, 200, 200]

    data = write_dataset(tmp_path / "data", image_count=10, modify_content=enlarge_boxes)
    workdir = tmp_path / "run"
    flags = "--steps", 4, "--every.validate", 1, "--decoder.threshold", 0
    flags += "--best-metric", "rmse"
    assert run_crnet(*get_small_run_command(data, workdir, *flags)).json["step"] == 4
    scalars = read_logged_scalars(workdir)
    errors = scalars["validation/pixel_error"]
    assert len(set(errors.values())) > 1
    assert errors[read_provenance(workdir / "best").step] == min(errors.values())
    assert {"validation/missed_instances", "validation/keypoints_below_cutoff"} <= scalars.keys()
