"""`crnet train` in one process: validation, resuming, invalid input and stored runs."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import crnet_jax
from crnet_jax.io.model_io import read_provenance
from crnet_jax.structures.known_skeletons import COCO
from crnet_jax.structures.poses import Poses
from experiments.api import load_recipe
from input_pipeline.evaluators.coco import CocoEvaluator
from input_pipeline.evaluators.registry import create_evaluator
from tests.helpers.runs import (
    copy_format_1_run,
    get_six_step_flags,
    get_small_run_command,
    read_logged_images,
    read_logged_scalars,
    read_weight_bytes,
)
from tests.helpers.support import read_coco, run_crnet, write_dataset


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """The annotation file of 10 images with five keypoints, which are not COCO's."""
    return write_dataset(tmp_path_factory.mktemp("paws"), image_count=10)


def run_train(data, workdir, *flags):
    return run_crnet("train", "coco_w32", *get_six_step_flags(data, workdir, *flags))


def run_small_train(data, workdir, *flags):
    """Train a network that compiles faster than that of `run_train`."""
    return run_crnet(*get_small_run_command(data, workdir, "--steps", 6, *flags))


@pytest.fixture(scope="module")
def uninterrupted_run(data, tmp_path_factory):
    """The workdir and the `Result` of a finished run."""
    workdir = tmp_path_factory.mktemp("uninterrupted")
    return workdir, run_train(data, workdir)


@pytest.fixture(scope="module")
def finished_workdir(uninterrupted_run):
    return uninterrupted_run[0]


def test_run_holds_out_validation_images_and_tolerates_no_predictions(uninterrupted_run):
    workdir, result = uninterrupted_run
    assert result.json == {
        "step": 6,
        "model": str(workdir / "best"),
        "validation_ap": 0,
        "unreadable_images": [],
    }
    assert "training on 9 images" in result.stderr and "no poses were predicted" in result.stderr
    assert len(json.loads((workdir / "held_out.json").read_text())) == 1
    scalars = read_logged_scalars(workdir)
    assert {"train/pull", "train/push", "train/images_per_second", "validation/AP"} <= set(scalars)
    assert "validation/poses_0" in read_logged_images(workdir).keys() - scalars.keys()


def test_validation_logs_an_image_with_the_predicted_poses(data, tmp_path, monkeypatch):
    def predict_ground_truth(_estimator, dataset, *_):
        (image,) = dataset.images
        poses = Poses(image.keypoints[..., :2], np.ones((2, 5)), np.ones(2))
        return create_evaluator(dataset).create_results([poses], 1)

    monkeypatch.setattr("experiments.api.training_task.predict_dataset", predict_ground_truth)
    assert run_small_train(data, tmp_path, "--every.validate", 3).json["step"] == 6

    images_by_step = read_logged_images(tmp_path)["validation/poses_0"]
    assert list(images_by_step) == [3, 6] and images_by_step[6].shape == (384, 512, 3)
    (image_id,) = json.loads((tmp_path / "held_out.json").read_text())
    keypoints = read_coco(data).images[image_id - 1].keypoints[..., :2].reshape(-1, 2)
    columns, rows = np.round((keypoints + 0.5) * 512 / 80 - 0.5).astype(int).T
    # The source pixels are in [100, 150), and every keypoint's color has a channel of 255.
    is_drawn = images_by_step[6].max(axis=-1) > 190
    assert is_drawn[rows, columns].all() and is_drawn.mean() < 0.05


def test_custom_skeleton_works_in_eval_and_predict(finished_workdir, data, tmp_path):
    report = run_crnet("eval", finished_workdir, "--data", data, "--threshold", 0).json
    assert report["predictions"] > 0
    flags = "--out", tmp_path, "--threshold", 0
    assert run_crnet("predict", finished_workdir, data.parent, *flags).json["poses"] > 0
    assert len(json.loads((tmp_path / "poses.json").read_text())[0]["keypoints"]) == 15


def test_resumed_run_is_bit_identical(finished_workdir, data, tmp_path):
    assert run_train(data, tmp_path, "--stop-at", 3).json["step"] == 3
    assert read_weight_bytes(tmp_path) != read_weight_bytes(finished_workdir)
    assert "resuming from step 3" in run_train(data, tmp_path).stderr
    assert read_weight_bytes(tmp_path) == read_weight_bytes(finished_workdir)


def test_corrupt_images_are_reported_once_and_training_continues(finished_workdir, data, tmp_path):
    data_directory = shutil.copytree(data.parent, tmp_path / "data")
    workdir = tmp_path / "run"
    (held_out_id,) = json.loads((finished_workdir / "held_out.json").read_text())
    corrupt_paths = [data_directory / f"{i % 10}.png" for i in (held_out_id - 1, held_out_id)]
    for path in corrupt_paths:  # a truncated JPEG has a valid header, so the initial check passes
        Image.open(path).convert("RGB").save(path, "JPEG")
        path.write_bytes(path.read_bytes()[:-200])
    result = run_small_train(data_directory / data.name, workdir, "--every.validate", 6)
    messages = (workdir / "unreadable_images.txt").read_text().splitlines()
    assert result.json["step"] == 6 and result.json["unreadable_images"] == messages
    assert sorted(line.partition(":")[0] for line in messages) == sorted(map(str, corrupt_paths))
    assert all(result.stderr.count(line) == 1 for line in messages)


def test_missing_image_requires_allow_unreadable(data, tmp_path):
    data_directory = shutil.copytree(data.parent, tmp_path / "data")
    (data_directory / "3.png").unlink()
    arguments = data_directory / data.name, tmp_path / "run"
    run_small_train(*arguments).assert_fails_with("3.png", "--allow-unreadable")
    report = run_small_train(*arguments, "--allow-unreadable").json
    assert report["unreadable_images"] == [f"{data_directory / '3.png'}: No such file or directory"]


def test_eval_selects_the_held_out_split(finished_workdir, data):
    command = "eval", finished_workdir, "--data", data
    assert run_crnet(*command, "--split", "held-out").json["images"] == 1
    assert run_crnet(*command).json["images"] == 10


def test_finished_run_is_reported_and_changed_settings_are_rejected(
    finished_workdir, data, tmp_path
):
    original_weights = read_weight_bytes(finished_workdir)
    assert "is finished" in run_train(data, finished_workdir, "--every.log", 7).stderr
    result = run_train(data, finished_workdir, "--loss.alpha", 0.5)
    result.assert_fails_with("loss.alpha was 0.9 and is now 0.5")
    result = run_train(write_dataset(tmp_path, image_count=11), finished_workdir)
    result.assert_fails_with("data was 9 images")
    run_train(data, finished_workdir / "best").assert_fails_with("not a training run")
    assert read_weight_bytes(finished_workdir) == original_weights


def test_run_killed_before_its_export_exports_on_resume(finished_workdir, data, tmp_path):
    ignore_models = shutil.ignore_patterns("best", "last")
    workdir = shutil.copytree(finished_workdir, tmp_path / "run", ignore=ignore_models)
    assert run_train(data, workdir).json["model"] == str(workdir / "best")
    assert read_weight_bytes(workdir) == read_weight_bytes(finished_workdir)


def test_best_model_is_kept_across_a_resume(data, tmp_path, monkeypatch):
    scores = ({"AP": ap, "AP50": ap} for ap in (0.2, 0.5, 0.3))
    monkeypatch.setattr(CocoEvaluator, "compute_scores", lambda *_: next(scores))
    assert run_small_train(data, tmp_path, "--every.validate", 2, "--stop-at", 4).json["step"] == 4
    assert run_small_train(data, tmp_path, "--every.validate", 2).json["validation_ap"] == 0.5
    assert [read_provenance(tmp_path / name).step for name in ("best", "last")] == [4, 6]


@pytest.mark.parametrize(
    ("change", "flags", "fragments"),
    [
        (lambda c: c["images"][2].update(file_name="gone.png"), [], ["gone.png", "No such file"]),
        (lambda c: c["images"][2].update(width=60, height=80), [], ["2.png", "EXIF"]),
        (lambda c: c["categories"][0].update(sigmas=[0.1] * 4), [], ["sigmas must be 5"]),
        (lambda c: c["annotations"].clear(), [], ["no labelled keypoints"]),
        (None, ["--input-size", 270], ["nearest is 256"]),
        (None, ["--stepz", 3], ["--stepz", "nrecognized"]),
        (None, ["--loss.alpha", 2], ["alpha must"]),
    ],
)
def test_invalid_input_is_rejected_before_the_workdir_is_created(
    tmp_path, change, flags, fragments
):
    data = write_dataset(tmp_path, modify_content=change)
    run_train(data, tmp_path / "run", *flags).assert_fails_with(*fragments)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("overrides", "peaks_from", "subpixel"),
    [
        ({}, "coarse", "refined"),
        ({"loss.alpha": 0}, "refined", "refined"),
        ({"loss.alpha": 1}, "coarse", "dark"),
        ({"network.refined": False}, "coarse", "dark"),
    ],
)
def test_decoder_reads_only_supervised_heatmaps(overrides, peaks_from, subpixel):
    decoder = load_recipe("coco_w32", overrides).create_model_config(COCO).decoder
    assert (decoder.peaks_from, decoder.subpixel) == (peaks_from, subpixel)


def test_network_without_optional_parts_trains_and_unpaired_names_disable_flips(tmp_path):
    data = write_dataset(tmp_path, names=["1", "2", "3"])
    flags = get_six_step_flags(data, tmp_path / "run", "--network.no-tags")
    result = run_crnet("train", "coco_hrnet_w32", *flags)
    assert result.json["step"] == 6 and "not flipped" in result.stderr


def test_format_1_workdir_loads_and_resumes(tmp_path):
    command = copy_format_1_run(tmp_path)
    expected = json.loads((tmp_path / "expected.json").read_text())
    image = np.sin(np.arange(32 * 32 * 3, dtype=np.float32)).reshape(1, 32, 32, 3)

    def compute_output_norms():
        outputs = crnet_jax.load(tmp_path / "run" / "last", precision="float32").forward(image)
        return [float(np.linalg.norm(maps)) for maps in (*outputs.heatmaps, outputs.tags)]

    assert compute_output_norms() == pytest.approx(expected["norms_at_step_2"], rel=1e-4)
    assert "resuming from step 2" in run_crnet(*command).stderr
    assert compute_output_norms() == pytest.approx(expected["norms_at_step_3"], rel=1e-3)


def test_setting_absent_from_a_stored_run_must_keep_its_default(tmp_path):
    result = run_crnet(*copy_format_1_run(tmp_path), "--optimizer.decay", "linear")
    result.assert_fails_with("optimizer.decay was drops and is now linear")


def test_format_1_checkpoint_with_a_checksum_is_restored(tmp_path):
    command = copy_format_1_run(tmp_path)
    (tmp_path / "with_checksum" / "3").rename(tmp_path / "run" / "checkpoints" / "3")
    result = run_crnet(*command)
    assert result.json["step"] == 3 and "resuming from step 3" in result.stderr
