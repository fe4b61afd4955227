"""What a run records of its data: training overlap, boxes, categories and instance counts."""

import json
from dataclasses import replace

import pytest

from crnet_jax.io.model_io import read_config, read_provenance
from experiments.api import InstanceHeatmapRecipe, load_recipe, train
from experiments.api.training import prepare_run
from tests.helpers.runs import copy_format_1_run, get_small_run_command
from tests.helpers.support import (
    TINY_BACKBONE,
    TINY_RESNET_FLAGS,
    run_crnet,
    write_dataset,
    write_json_file,
)


def train_one_step(data, workdir, *flags):
    return run_crnet(*get_small_run_command(data, workdir, "--steps", 1, *flags))


def count_training_overlap(model, data):
    return run_crnet("eval", model, "--data", data).json["training_overlap"]


def test_training_images_are_counted_and_never_held_out(tmp_path):
    data = write_dataset(tmp_path / "data", image_count=20)
    validation_data = write_dataset(tmp_path / "other", seed=1)
    workdir, warm_workdir = tmp_path / "run", tmp_path / "warm"
    assert train_one_step(data, workdir, "--val-data", validation_data, "--every.validate", 1).json
    result = run_crnet("eval", workdir, "--data", data)
    assert result.json["training_overlap"] == 20 and "20 of these 20 images" in result.stderr
    result = run_crnet("eval", workdir, "--data", data, "--split", "held-out")
    assert result.status == 1 and "has no held-out images" in result.stderr
    assert count_training_overlap(workdir / "last", validation_data) == 0

    assert train_one_step(validation_data, warm_workdir, "--init", workdir).json
    assert run_crnet("data", "prepare", data, "--out", tmp_path / "prepared").json
    assert count_training_overlap(warm_workdir, tmp_path / "prepared") == 20


def test_held_out_images_stay_the_same_when_images_are_added(tmp_path):
    first_data = write_dataset(tmp_path / "a", image_count=20, seed=0)
    second_data = write_dataset(tmp_path / "b", image_count=20, seed=1)
    workdir = tmp_path / "run"
    assert train_one_step(first_data, workdir, "--data", second_data, "--every.validate", 1).json
    assert count_training_overlap(workdir, second_data) == 18
    write_dataset(tmp_path / "a", image_count=60, seed=0)
    report = run_crnet("eval", workdir, "--data", first_data, "--split", "held-out").json
    assert (report["images"], report["training_overlap"]) == (2, 0)


def test_all_trained_categories_get_poses_and_changed_boxes_are_rejected(tmp_path):
    def add_category(content):
        content["categories"].append(content["categories"][0] | {"id": 2})
        for annotation in content["annotations"][::2]:
            annotation["category_id"] = 2

    data = write_dataset(tmp_path / "data", modify_content=add_category)
    workdir = tmp_path / "run"
    command = "train", "coco_simple_baseline_r18", "--workdir", workdir, *TINY_RESNET_FLAGS
    command += "--init", "none", "--input-size", 64, "--val-data", "none"
    command += "--batch-size", 2, "--stop-at", 1
    assert run_crnet(*command, "--data", data).json
    content = json.loads(data.read_text())
    detections = [a | {"file_name": f"{a['image_id'] - 1}.png"} for a in content["annotations"]]
    for box_path in (data, write_json_file(tmp_path / "boxes.json", detections)):
        flags = "--boxes", box_path, "--out", tmp_path / "out"
        assert run_crnet("predict", workdir, data.parent, *flags).json["poses"] == 8

    content["annotations"][0]["bbox"] = [0, 0, 80, 60]
    result = run_crnet(*command, "--data", write_json_file(data.with_name("changed.json"), content))
    assert result.status == 1 and "boxes_and_masks was" in result.stderr


def test_instance_caps_default_to_the_largest_count(tmp_path):
    def add_instances(content):
        content["annotations"] += [content["annotations"][0] | {"id": 20 + i} for i in range(33)]

    data = write_dataset(tmp_path / "data", modify_content=add_instances)
    assert train_one_step(data, tmp_path / "run").json
    settings = json.loads((tmp_path / "run" / "run.json").read_text())["settings"]
    assert settings["targets"]["max_people"] == 35
    assert read_config(tmp_path / "run" / "last").decoder.max_people == 35
    result = train_one_step(data, tmp_path / "capped", "--max-instances", 3)
    assert "will predict at most 3" in result.stderr


def test_epochs_flag_replaces_the_steps_of_a_recipe(tmp_path):
    data = write_dataset(tmp_path, image_count=8)
    command = "train", "demo", "--data", data, "--val-data", "none", "--dry-run"
    assert run_crnet(*command, "--epochs", 3).json["steps"] == 3 * 8 // 4
    result = run_crnet(*command, "--epochs", 3, "--steps", 7)
    assert result.json["steps"] == 7 and "--epochs has no effect" in result.stderr


@pytest.mark.parametrize(
    ("recipe", "flags", "status"),
    [
        ("coco_w32_fast", ["--optimizer.drops", 0.5], 1),
        ("coco_hrnet_w32", ["--loss.alpha", 0.5], 0),
        ("coco_hrnet_w32", ["--decoder.peaks-from", "refined"], 0),
    ],
)
def test_flag_without_effect_is_reported(recipe, flags, status):
    result = run_crnet("info", recipe, *flags, "--network.stage-modules", 1)
    assert result.status == status and f"{flags[0]} has no effect" in result.stderr


def test_format_1_run_resumes_on_labels_with_wholebody_fields(tmp_path):
    """Format 1 runs ignored `foot_kpts`, which a new run reads as additional keypoints."""
    command = copy_format_1_run(tmp_path)
    data, workdir = tmp_path / "labels.json", tmp_path / "run"
    assert count_training_overlap(workdir, data) == 1
    content = json.loads(data.read_text())
    content["annotations"][0]["foot_kpts"] = [5, 5, 1] * 6
    write_json_file(data, content)
    result = run_crnet(*command)
    assert result.json["step"] == 3 and "resuming from step 2" in result.stderr
    assert len(run_crnet("eval", workdir, "--data", data).json["per_keypoint"]) == 3


def test_run_that_predates_the_position_loss_and_clipping_resumes_without_them(tmp_path):
    data, workdir = write_dataset(tmp_path / "data"), tmp_path / "run"
    recipe = InstanceHeatmapRecipe(
        backbone=TINY_BACKBONE, init="none", input_size=32, steps=3, batch_size=2
    )
    old_recipe = load_recipe(recipe, {"loss.position_weight": 0, "optimizer.clip_norm": None})
    train(old_recipe, data, workdir, val_data="none", stop_at=1)
    content = json.loads((workdir / "run.json").read_text())
    del content["settings"]["loss"]["position_weight"]
    write_json_file(workdir / "run.json", content)

    for stop_at in (2, 3):
        resolved, _ = prepare_run(recipe, data, workdir, "none")
        assert (resolved.loss.position_weight, resolved.optimizer.clip_norm) == (0, None)
        train(recipe, data, workdir, val_data="none", stop_at=stop_at)
    assert read_provenance(workdir / "last").step == 3


def test_run_keeps_previous_defaults_of_its_recipe(tmp_path):
    data, workdir = write_dataset(tmp_path / "data"), tmp_path / "run"
    old_recipe = InstanceHeatmapRecipe(
        backbone=TINY_BACKBONE, init="none", input_size=32, steps=2, batch_size=2
    )
    train(old_recipe, data, workdir, val_data="none", stop_at=1)
    previous_defaults = {"input_size": 32, "steps": 7}
    new_recipe = replace(old_recipe, input_size=64, steps=9, previous_defaults=previous_defaults)

    def get_resolved_settings(recipe, workdir):
        resolved, _ = prepare_run(recipe, data, workdir, val_data="none")
        return resolved.input_size, resolved.steps

    assert get_resolved_settings(new_recipe, tmp_path / "new") == (64, 9)
    assert get_resolved_settings(new_recipe, workdir) == (32, 9)
    assert get_resolved_settings(load_recipe(new_recipe, input_size=96), workdir) == (96, 9)
    train(load_recipe(new_recipe, steps=2), data, workdir, val_data="none")
    assert read_provenance(workdir / "last").step == 2


def test_only_a_top_down_run_on_animals_warns_that_it_needs_boxes(tmp_path):
    data = write_dataset(tmp_path / "data")
    flags = "--data", data, "--init", "none", "--steps", 1, "--batch-size", 2, "--val-data", "none"
    command = "train", "coco_quick", "--workdir", tmp_path / "top_down", *TINY_RESNET_FLAGS, *flags
    assert "will need boxes" in run_crnet(*command).stderr
    assert "will need boxes" not in train_one_step(data, tmp_path / "bottom_up").stderr
