import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask as coco_mask

from crnet_jax import InputError, geometry
from crnet_jax.methods.base import create_method
from crnet_jax.methods.gaussians import render_heatmaps
from crnet_jax.structures.known_skeletons import COCO
from experiments.api import load_recipe
from input_pipeline.transforms.augmentation import sample_image_transform
from input_pipeline.transforms.config import BottomUpAugmentationConfig
from input_pipeline.transforms.masks import create_loss_mask
from tests.helpers.support import read_coco, write_dataset

SHAPE = (64, 96)
HEATMAP_SHAPE = (16, 24)


def encode_targets(keypoints, **target_settings):
    """Return CRNet's targets, at the strides 4 and 1, with these fields of a recipe's `targets`."""
    overrides = {f"targets.{name}": value for name, value in target_settings.items()}
    recipe = load_recipe("coco_w32", overrides)
    method = create_method(recipe.create_model_config(COCO))
    return method.encode_targets(keypoints, SHAPE, np.ones(HEATMAP_SHAPE, bool), recipe.targets)


@given(st.integers(0, 4), st.sampled_from([1, 2]), st.integers(0, 1000))
def test_rendered_patches_equal_dense_gaussians(instance_count, sigma, seed):
    rng = np.random.default_rng(seed)
    points = rng.uniform(-8, 100, (instance_count, 3, 2))
    keypoints = np.dstack([points, rng.integers(0, 3, (instance_count, 3))])
    x, y, flag = keypoints.transpose(2, 0, 1)
    is_present = (flag > 0) & (x >= -0.5) & (x < 95.5) & (y >= -0.5) & (y < 63.5)

    targets = encode_targets(keypoints, sigma=sigma)

    for patches, stride in zip(targets.patches, (4, 1), strict=True):
        shape = SHAPE[0] // stride, SHAPE[1] // stride
        rows, columns = ((np.indices(shape) + 0.5) * stride - 0.5)[..., None, None]
        squared_distances = (columns - x) ** 2 + (rows - y) ** 2
        gaussians = is_present * np.exp(-squared_distances / (2 * (sigma * stride) ** 2))
        expected = gaussians.max(axis=2, initial=0)
        np.testing.assert_allclose(render_heatmaps(patches, shape), expected, atol=6e-3)
    expected_cells = ((y + 0.5) // 4 * 24 + (x + 0.5) // 4)[is_present]
    assert sorted(targets.keypoint_cells[targets.keypoint_cells >= 0]) == sorted(expected_cells)


def test_instances_beyond_max_people_are_masked_instead_of_background():
    positions = np.array([(6 + 13 * (i % 7), 6 + 12 * (i // 7)) for i in range(35)], float)
    keypoints = np.dstack([positions[:, None] + [[0, 0], [2, 3]], np.ones((35, 2))])
    capped = encode_targets(keypoints)
    uncapped = encode_targets(keypoints, max_people=35)
    assert (capped.keypoint_cells >= 0).any(axis=1).sum() == 30
    assert 0.5 < capped.loss_mask.mean() < 1
    np.testing.assert_array_equal(
        render_heatmaps(capped.patches[0], HEATMAP_SHAPE)[capped.loss_mask],
        render_heatmaps(uncapped.patches[0], HEATMAP_SHAPE)[capped.loss_mask],
    )


def list_box_segmentations():
    """Return one rectangle as no segmentation, as polygons, and as both types of RLE."""
    pixels = np.zeros((60, 80), np.uint8, order="F")
    pixels[8:24, 16:48] = 1
    run_lengths = [16 * 60 + 8, *[16, 44] * 31, 16, 36 + 32 * 60]
    compressed = coco_mask.encode(pixels)["counts"].decode()
    polygon = [16, 8, 48, 8, 48, 24, 16, 24]
    rles = [{"size": [60, 80], "counts": counts} for counts in (run_lengths, compressed)]
    return [None, [polygon], [polygon, [1, 1, 2, 2]], *rles]


@pytest.mark.parametrize("segmentation", list_box_segmentations())
@pytest.mark.parametrize("is_crowd", [True, False])
def test_crowds_and_unlabelled_instances_are_masked(tmp_path, segmentation, is_crowd):
    def add_annotation(content):
        region = {"bbox": [16, 8, 32, 16], "segmentation": segmentation}
        content["annotations"].append({"image_id": 1, "iscrowd": is_crowd, **region})

    regions = (
        read_coco(write_dataset(tmp_path, modify_content=add_annotation))
        .images[0]
        .unlabelled_regions
    )
    shape = 60, 80
    center = geometry.get_center(shape)
    flip_matrix = geometry.create_similarity_matrix(center, shape, 1, is_flipped=True)

    expected = np.ones((15, 20), bool)
    expected[2:6, 8:16] = False
    np.testing.assert_array_equal(create_loss_mask(regions, shape, flip_matrix, shape), expected)


@pytest.mark.parametrize(
    ("region", "cause"),
    [
        ({"size": [8, 8], "counts": [99]}, "must sum to 64 pixels, got 99"),
        ({"size": [4, 4], "counts": [16]}, r"must be the image's \[8, 8\], got \[4, 4\]"),
        ({"size": [8, 8]}, "counts"),
        ("text", "got str"),
        (5, "got int"),
    ],
)
def test_invalid_segmentation_is_rejected(region, cause):
    with pytest.raises(InputError, match=f"segmentation .* is invalid: .*{cause}"):
        create_loss_mask([region], (8, 8), np.eye(3), (8, 8))


def test_augmentation_covers_paper_ranges_and_flip_swaps_left_and_right():
    rng = np.random.default_rng(0)
    config = BottomUpAugmentationConfig()
    transforms = [sample_image_transform(rng, (480, 640), 512, config, (1, 0)) for _ in range(2000)]
    matrices = np.array([transform.matrix for transform in transforms])
    scales = 512 / 480 / np.hypot(matrices[:, 1, 0], matrices[:, 1, 1])
    angles = np.degrees(np.arctan2(matrices[:, 1, 0], matrices[:, 1, 1]))
    np.testing.assert_allclose([scales.min(), scales.max()], [0.75, 1.5], atol=0.01)
    np.testing.assert_allclose([angles.min(), angles.max()], [-30, 30], atol=0.3)
    assert 900 < (np.linalg.det(matrices) < 0).sum() < 1100

    # A person who faces the camera has the left hand at the greater x, in a flipped image too.
    hands = np.array([[[400, 240, 2], [200, 240, 2]]], float)
    for transform in transforms:
        left_x, right_x = transform.transform_keypoints(hands)[0, :, 0]
        assert left_x > right_x


def test_image_is_never_flipped_without_left_right_pairs():
    rng = np.random.default_rng(0)
    config = BottomUpAugmentationConfig()
    transforms = [sample_image_transform(rng, (48, 64), 32, config, None) for _ in range(50)]
    assert all(np.linalg.det(transform.matrix) > 0 for transform in transforms)


def test_crops_have_the_test_scale_and_show_an_instance_or_any_region():
    config = BottomUpAugmentationConfig(rotation=0, scale=(1, 1), shift=0, crop_size=64)
    keypoints = np.array([[[580, 20, 2], [620, 60, 2], [0, 0, 0]]], float)
    rng = np.random.default_rng(0)
    centered_count = 0
    for _ in range(200):
        transform = sample_image_transform(rng, (480, 640), 240, config, None, keypoints=keypoints)
        np.testing.assert_allclose(transform.matrix[:2, :2], np.eye(2) / 2, atol=1e-9)
        points = transform.transform_keypoints(keypoints)[0, :2, :2]
        if np.allclose(points, [[21.5, 21.5], [41.5, 41.5]]):
            centered_count += 1
        else:
            corners = np.array([[0, 0], [63, 63]])
            image_corners = geometry.transform_points(np.linalg.inv(transform.matrix), corners)
            assert geometry.is_inside(image_corners, (480, 640)).all()
    assert 140 < centered_count < 180
