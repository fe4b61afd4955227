from dataclasses import replace

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from crnet_jax import InputError, geometry
from crnet_jax.methods.base import create_method
from crnet_jax.methods.gaussians import render_heatmaps
from crnet_jax.methods.topdown_heatmap.config import (
    TopDownHeatmapLossConfig,
    TopDownHeatmapTargetConfig,
)
from crnet_jax.models.interface import NetworkOutputs
from crnet_jax.structures.known_skeletons import COCO
from crnet_jax.structures.skeleton import derive_skeleton
from input_pipeline.transforms.augmentation import sample_crop_transform
from input_pipeline.transforms.config import TopDownAugmentationConfig
from input_pipeline.transforms.samples import create_transform, split_instances
from tests.helpers.support import create_tiny_top_down_config, read_coco, write_dataset

KEYPOINT_NAMES = ["nose", "left_paw", "right_paw"]
BOX = np.array([0.0, 0, 60, 80])


@pytest.fixture(scope="module")
def blob_dataset(tmp_path_factory):
    """One instance, whose three keypoints are a red, a green and a blue Gaussian blob."""
    directory = tmp_path_factory.mktemp("blobs")
    points = [[40, 20], [50.5, 36], [29, 38.25]]

    def replace_annotations(content):
        keypoints = [value for point in points for value in (*point, 2)]
        annotation = content["annotations"][0] | {"keypoints": keypoints, "bbox": [4, -4, 72, 72]}
        content["annotations"] = [annotation]

    path = write_dataset(
        directory, KEYPOINT_NAMES, image_count=1, modify_content=replace_annotations
    )
    rows, columns = np.mgrid[:60, :80][..., None]
    x, y = np.transpose(points)
    blobs = 255 * np.exp(-((columns - x) ** 2 + (rows - y) ** 2) / 8)
    Image.fromarray(blobs.round().astype(np.uint8)).save(directory / "0.png")
    return read_coco(path)


def compute_centroids(maps):
    """Return the x and y (C, 2) of the centroid of each channel of `maps` (H, W, C)."""
    rows, columns = np.mgrid[: maps.shape[0], : maps.shape[1]][..., None]
    moments = np.stack([(maps * columns).sum((0, 1)), (maps * rows).sum((0, 1))], axis=-1)
    return moments / maps.sum((0, 1))[:, None]


@pytest.mark.parametrize("udp", [False, True])
@given(seed=st.integers(0, 10**6))
def test_targets_align_with_image_under_any_augmentation(blob_dataset, udp, seed):
    config = create_tiny_top_down_config(blob_dataset.skeleton, input_size=128)
    method = create_method(replace(config, preprocessing=replace(config.preprocessing, udp=udp)))
    transform = create_transform(
        blob_dataset, method, TopDownAugmentationConfig(shift=0.05), TopDownHeatmapTargetConfig()
    )
    sample = transform(0, np.random.default_rng(seed)).sample
    image_points = compute_centroids(sample.image.astype(float))
    heatmaps = np.asarray(render_heatmaps(sample.targets.patches, (32, 24)))
    cells = compute_centroids(heatmaps)
    target_points = cells * [95 / 23, 127 / 31] if udp else geometry.to_pixels(cells, 4)

    is_flipped = np.linalg.det(image_points[1:] - image_points[0]) < 0
    expected = image_points[[0, 2, 1]] if is_flipped else image_points
    np.testing.assert_allclose(target_points, expected, atol=0.15)


def sample_crop_matrices(config, keypoints=None, sample_count=1500):
    rng = np.random.default_rng(0)
    model = create_tiny_top_down_config(COCO, input_size=256)
    if keypoints is None:
        keypoints = np.ones((17, 3))
    transforms = [
        sample_crop_transform(rng, BOX, keypoints, model, config) for _ in range(sample_count)
    ]
    return np.array([transform.matrix for transform in transforms])


def test_default_augmentation_matches_simple_baseline():
    matrices = sample_crop_matrices(TopDownAugmentationConfig())
    determinants = np.linalg.det(matrices)
    scales = 256 / np.sqrt(np.abs(determinants)) / (1.25 * 80)
    angles = np.abs(np.degrees(np.arctan2(matrices[:, 1, 0], matrices[:, 1, 1])))
    assert (determinants < 0).mean() == pytest.approx(0.5, abs=0.04)
    assert (scales.min(), scales.max()) == pytest.approx((0.7, 1.3))
    assert (np.abs(scales - 1) > 0.299).mean() == pytest.approx(0.317, abs=0.04)
    assert (angles > 0).mean() == pytest.approx(0.6, abs=0.04)
    assert angles.max() == pytest.approx(80)


def test_rotation_180_samples_angles_uniformly():
    matrices = sample_crop_matrices(TopDownAugmentationConfig(rotation=180))
    bin_counts, _ = np.histogram(np.arctan2(matrices[:, 1, 0], matrices[:, 1, 1]), 4)
    np.testing.assert_allclose(bin_counts / len(matrices), 0.25, atol=0.04)


def test_half_body_crop_centers_on_one_half_if_most_keypoints_are_labelled():
    def collect_center_y_values(keypoints):
        config = TopDownAugmentationConfig(half_body=1)
        inverses = np.linalg.inv(sample_crop_matrices(config, keypoints, sample_count=50))
        crop_center = np.array([95.5, 127.5])
        return {round(geometry.transform_points(matrix, crop_center)[1], 3) for matrix in inverses}

    keypoints = np.c_[np.full(17, 30), np.arange(17) * 5, np.ones(17)]
    assert collect_center_y_values(keypoints) == {25, 67.5}
    keypoints[:9, 2] = 0
    assert collect_center_y_values(keypoints) == {40}


def test_epoch_has_each_labelled_instance_once(tmp_path):
    def invalidate_three_instances(content):
        crowd, unlabelled, point = content["annotations"][:3]
        crowd["iscrowd"] = 1
        unlabelled["keypoints"] = [0] * 15
        point.update(bbox=[5, 5, 0, 0], keypoints=[5, 5, 2] + [0] * 12)

    dataset = read_coco(write_dataset(tmp_path, modify_content=invalidate_three_instances))
    instances = split_instances(dataset)
    assert [instance.id for instance in instances] == [2, 3, 3, 4, 4]
    assert all(len(instance.keypoints) == 1 for instance in instances)
    with pytest.raises(InputError, match="every box is a point"):
        split_instances(replace(dataset, images=(dataset.images[1].select_instance(0),)))


def compute_loss(heatmaps, keypoint_weights=()):
    """Return the loss for a keypoint inside the crop, an unlabelled one, and one far outside."""
    method = create_method(create_tiny_top_down_config(derive_skeleton(KEYPOINT_NAMES)))
    keypoints = np.array([[[30.3, 29.1, 1], [30, 30, 0], [300, 30, 2]]])
    targets = method.encode_targets(keypoints, (64, 64), None, TopDownHeatmapTargetConfig())
    assert targets.is_present.tolist() == [True, False, False]
    batch_targets = jax.tree.map(lambda x: x[None], targets)
    loss_config = TopDownHeatmapLossConfig(keypoint_weights)
    metrics = method.compute_loss(NetworkOutputs((heatmaps,)), batch_targets, loss_config)
    return float(metrics["loss"])


def test_loss_covers_only_labelled_keypoints_inside_crop():
    heatmaps = np.zeros((1, 16, 16, 3), np.float32)
    heatmaps[..., 1:] = 7
    squared_gaussian_integral = np.pi * 2**2
    loss = compute_loss(heatmaps)
    assert loss == pytest.approx(squared_gaussian_integral / (16 * 16 * 3), rel=1e-3)
    assert compute_loss(heatmaps, keypoint_weights=(1.5, 1, 1)) == pytest.approx(1.5 * loss)
    with pytest.raises(InputError, match=r"loss\.joint_weights needs 3 values.*got 2"):
        compute_loss(heatmaps, keypoint_weights=(1, 1))
