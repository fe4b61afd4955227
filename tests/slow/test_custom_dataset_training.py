"""Training on other tools' exports and on skeletons that are not COCO's."""

import json
from dataclasses import replace

import numpy as np
import pytest

import crnet_jax
from crnet_jax.drawing import draw_poses
from crnet_jax.io.model_io import read_config
from tests.helpers.beetles import write_beetles
from tests.helpers.support import TINY_FLAGS, run_crnet


@pytest.mark.parametrize(
    ("dataset_name", "keypoint_count"),
    [
        ("formats/aic", 14),
        ("formats/ap10k", 17),
        ("formats/crowdpose", 14),
        ("formats/cvat/tiger_person_keypoints_default.json", 13),
        ("formats/datumaro", 3),
        ("mpii/mmpose", 16),
    ],
)
def test_real_export_works_in_every_command(real_data, tmp_path, dataset_name, keypoint_count):
    data, workdir = real_data / dataset_name, tmp_path / "run"
    assert run_crnet("data", "check", data).json["keypoints"] == keypoint_count
    flags = *TINY_FLAGS, "--steps", 1, "--network.no-refined", "--network.no-cfem"
    result = run_crnet("train", "finetune", "--data", data, "--workdir", workdir, *flags)
    assert result.json["step"] == 1
    report = run_crnet("eval", workdir, "--data", data).json
    if "AP" in report:
        assert len(report["per_keypoint"]) == keypoint_count
    else:
        assert "PCKh" in report
    image_directory = data if data.is_dir() else data.parent
    report = run_crnet("predict", workdir, image_directory, "--out", tmp_path / "out").json
    assert report["images"] >= 2


def test_small_model_overfits_the_zebras_and_draws_their_limbs(real_data, tmp_path):
    data = real_data / "formats" / "zebra"
    result = run_crnet(
        *("train", "overfit", "--data", data, "--val-data", data, "--workdir", tmp_path),
        *("--steps", 250, "--batch-size", 2, "--input-size", 160, "--network.width", 12),
        *("--network.no-refined", "--augmentation.shift", 0, "--max-instances", 1),
    )
    assert result.json["validation_ap"] > 0.9

    estimator = crnet_jax.load(tmp_path)
    poses = estimator(data / "810.jpg")
    image = draw_poses(np.zeros((160, 160, 3), np.uint8), poses, estimator.config.skeleton)
    content = json.loads((data / "test_zebra.json").read_text())
    ground_truth = np.reshape(content["annotations"][0]["keypoints"], (-1, 3))[:, :2]
    limbs = ground_truth[np.array(content["categories"][0]["skeleton"]) - 1]
    limb_points = np.linspace(limbs[:, 0], limbs[:, 1], 60).reshape(-1, 2)
    drawn_points = np.argwhere(image.any(axis=2))[:, ::-1]
    distances = np.linalg.norm(drawn_points[:, None] - limb_points, axis=-1)
    assert len(poses) == 1
    assert distances.min(axis=0).max() < 2  # every limb is drawn
    assert distances.min(axis=1).max() < 5  # nothing else is drawn


def test_finetune_takes_the_network_from_init_and_beats_random_initialization(model, tmp_path):
    write_beetles(tmp_path / "beetles", "train", 300, seed=0)
    write_beetles(tmp_path / "beetles", "valid", 50, seed=1)
    source_config = read_config(model / "best")
    expected_network = source_config.backbone, replace(source_config.head, refined=False)

    def run_finetune(name, *flags):
        result = run_crnet(
            *("train", "finetune", "--data", tmp_path / "beetles", "--workdir", tmp_path / name),
            *("--steps", 250, "--batch-size", 4, "--augmentation.rotation", 180),
            *("--network.no-refined", *flags),
        )
        return result.json["validation_ap"], read_config(tmp_path / name / "best")

    finetuned_ap, config = run_finetune("finetuned", "--init", model)
    assert (config.backbone, config.head) == expected_network
    assert config.preprocessing == source_config.preprocessing
    scratch_ap, config = run_finetune(
        *("scratch", "--init", "none", "--input-size", 128),
        *("--network.width", 24, "--network.stem-width", 12),
        *("--network.stage-modules", 1, 2, "--network.blocks", 1),
        *("--network.refined-width", 8, "--network.refined-blocks", 1),
    )
    assert (config.backbone, config.head) == expected_network
    assert finetuned_ap > scratch_ap
