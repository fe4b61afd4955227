"""Top-down inference from boxes to poses, with a stub network whose correct outputs are known."""

from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from crnet_jax import Estimator, InputError, geometry
from crnet_jax.config import CropPreprocessing
from crnet_jax.inference import pipeline
from crnet_jax.inference.top_down import Crops
from crnet_jax.io.images import warp_image, warp_region
from crnet_jax.methods.base import PoseMethod, create_method
from crnet_jax.methods.topdown_heatmap.config import (
    TopDownHeatmapConfig,
    TopDownHeatmapDecoderConfig,
    create_simple_baseline_config,
)
from crnet_jax.models.interface import NetworkOutputs, PoseArrays
from crnet_jax.structures.boxes import MAX_BOXES, compute_crop_matrix
from crnet_jax.structures.known_skeletons import create_skeleton_from_names
from tests.helpers.support import TINY_CLGS, TINY_TOP_DOWN_HEAD

# One keypoint per color channel. A flip maps each keypoint to itself.
RGB_SKELETON = replace(create_skeleton_from_names(["red", "green", "blue"]), mirror=(0, 1, 2))
NO_NORMALIZATION = {"mean": (0, 0, 0), "std": (1, 1, 1)}
KEYPOINTS = np.array([[100.3, 57.8], [148.6, 62.1], [103.2, 131.4]])
BOX = [90, 45, 160, 145]


@dataclass(frozen=True)
class PoolingNetwork:
    """Returns the crop's color channels at stride 4 as heatmaps.

    A cell is the mean of its pixels or, for a config with a peak offset, its top-left pixel, which
    is Simple Baseline's convention.
    """

    method: PoseMethod
    dtype: object

    def apply(self, variables, images):
        batch_size, height, width, _ = images.shape
        cells = images.reshape(batch_size, height // 4, 4, width // 4, 4, 3)
        if any(self.method.config.heatmaps.offset):
            return NetworkOutputs((cells[:, :, 0, :, 0],))
        return NetworkOutputs((cells.mean((2, 4)),))


@pytest.fixture(autouse=True)
def pooling_network(monkeypatch):
    monkeypatch.setattr(pipeline, "PoseNetwork", PoolingNetwork)


def create_config(crop_shape=(128, 96), **decoder_settings):
    height, width = crop_shape
    config = TopDownHeatmapConfig(
        backbone=TINY_CLGS,
        head=TINY_TOP_DOWN_HEAD,
        skeleton=RGB_SKELETON,
        preprocessing=CropPreprocessing(height, input_width=width, **NO_NORMALIZATION),
        decoder=TopDownHeatmapDecoderConfig(subpixel="dark"),
    )
    return config.with_decoder(**decoder_settings)


def create_estimator(crop_shape=(128, 96), batch_size=None, **decoder_settings):
    return Estimator(create_config(crop_shape, **decoder_settings), {}, batch_size)


def render_image(*instances):
    """Return a (200, 400, 3) image with a Gaussian at each keypoint, in that keypoint's channel."""
    y, x = np.mgrid[:200, :400][..., None]
    gaussians = [
        np.exp(-((x - points[:, 0]) ** 2 + (y - points[:, 1]) ** 2) / (2 * 5**2))
        for points in instances
    ]
    return np.round(255 * np.max(gaussians, axis=0)).astype(np.uint8)


def shift_keypoints(x_offset):
    return KEYPOINTS + np.array([x_offset, 0])


@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize("crop_shape", [(128, 96), (96, 128)])
def test_keypoints_are_in_image_coordinates(crop_shape, flip):
    poses = create_estimator(crop_shape, flip=flip)(render_image(KEYPOINTS), boxes=[BOX])
    np.testing.assert_allclose(poses.keypoints, [KEYPOINTS], atol=0.1)
    np.testing.assert_array_equal(poses.boxes, [BOX])


def test_quarter_offset_error_is_within_quarter_cell():
    poses = create_estimator(subpixel="quarter")(render_image(KEYPOINTS), boxes=[BOX])
    cell_size = 4 * 1.25 * 100 / 128
    assert 0.1 < np.abs(poses.keypoints - KEYPOINTS).max() <= cell_size / 4 + 0.05


@pytest.mark.parametrize("flip", [False, True])
def test_imported_config_applies_peak_offset_and_channel_order(flip):
    preprocessing = CropPreprocessing(128, input_width=96, channel_order="bgr", **NO_NORMALIZATION)
    config = create_simple_baseline_config(TINY_CLGS, TINY_TOP_DOWN_HEAD, preprocessing)
    config = replace(config, skeleton=RGB_SKELETON).with_decoder(subpixel="dark", flip=flip)
    poses = Estimator(config, {})(render_image(KEYPOINTS), [BOX])
    np.testing.assert_allclose(poses.keypoints, [KEYPOINTS[::-1]], atol=0.1)


def test_crops_of_different_images_share_batches(monkeypatch):
    batch_sizes = []
    dispatch_batch = Estimator._dispatch_batch

    def record_batch_size(estimator, batch):
        batch_sizes.append(len(batch.pixels))
        return dispatch_batch(estimator, batch)

    monkeypatch.setattr(Estimator, "_dispatch_batch", record_batch_size)
    offsets_by_image = [[0, 200], [], [100], [200, 0, 100], [], [7]]
    images, boxes = [], []
    for offsets in offsets_by_image:
        outside_keypoints = KEYPOINTS - 500  # `render_image` requires at least one instance
        images.append(render_image(outside_keypoints, *map(shift_keypoints, offsets)))
        boxes.append([np.add(BOX, [offset, 0, offset, 0]) for offset in offsets])

    predictions = create_estimator(batch_size=3)(images, boxes=boxes)

    assert batch_sizes == [3, 3, 3]
    for poses, offsets in zip(predictions, offsets_by_image, strict=True):
        assert sorted(poses.box_indices) == list(range(len(offsets)))
        expected = [shift_keypoints(offsets[index]) for index in poses.box_indices]
        np.testing.assert_allclose(poses.keypoints, np.reshape(expected, (-1, 3, 2)), atol=0.1)


def test_duplicate_pose_is_suppressed_and_poses_are_sorted_by_score():
    image = render_image(KEYPOINTS, shift_keypoints(200))
    boxes = [[*BOX, 0.5], [290, 45, 360, 145, 0.7], [88, 44, 163, 146, 0.9], [900, 0, 990, 90, 1]]
    poses = create_estimator()(image, boxes)
    assert poses.box_indices.tolist() == [2, 1]
    np.testing.assert_allclose(poses.scores, poses.keypoint_scores.mean(1) * [0.9, 0.7], rtol=1e-5)
    assert create_estimator(nms_threshold=1)(image, boxes).box_indices.tolist() == [2, 1, 0]
    assert create_estimator(box_threshold=0.8)(image, boxes).box_indices.tolist() == [2]
    assert create_estimator(max_people=1)(image, boxes).box_indices.tolist() == [2]


def test_box_formats_and_degenerate_boxes_are_accepted():
    image = render_image(KEYPOINTS)
    estimator = create_estimator()
    expected = estimator(image, [BOX]).keypoints
    np.testing.assert_array_equal(estimator(image, BOX).keypoints, expected)
    np.testing.assert_array_equal(estimator(image, [[90, 45, 70, 100]], "xywh").keypoints, expected)
    empty_poses = estimator(image, [])
    assert empty_poses.keypoints.shape == (0, 3, 2)
    assert empty_poses.to_coco(1) == []
    for box in ([50, 50, 50, 50], [-9e6, -9e6, 9e6, 9e6]):
        assert np.isfinite(estimator(image, [box]).keypoints).all()
    assert len(estimator(image[:1, :1], [[0, 0, 1, 1]])) == 1


@pytest.mark.parametrize(
    ("boxes", "message"),
    [
        ([[90, 45, 70, 100]], "xywh"),
        ([[1, 2, 3]], "shape"),
        ([BOX, [1, 2]], "rows of 4 or 5"),
        ([[0, 0, np.nan, 5]], "finite"),
        ([[*BOX, 97]], r"score of a box must be in \[0, 1\]"),
        ([[0.2, 0.2, 0.4, 0.7]], "in pixels"),
        ([BOX] * (MAX_BOXES + 1), "limit"),
    ],
)
def test_invalid_boxes_are_rejected(boxes, message):
    with pytest.raises(InputError, match=message):
        create_estimator()(render_image(KEYPOINTS), boxes)


@pytest.mark.parametrize(
    ("entry_count", "detail"), [(1, "length of boxes is only 1"), (3, "length of images is only 2")]
)
def test_boxes_need_one_entry_per_image(entry_count, detail):
    with pytest.raises(InputError, match=f"one entry for each image, but the {detail}"):
        create_estimator()([render_image(KEYPOINTS)] * 2, [[BOX]] * entry_count)


def test_pose_score_is_box_score_times_mean_of_keypoint_scores_above_threshold():
    config = create_config(joint_threshold=0.2, nms_threshold=1)
    keypoint_scores = jnp.array([[0.9, 0.5, 0.1], [0.2, 0.1, 0.0]])
    heatmaps = jnp.zeros((2, 32, 24, 3)).at[:, 5, 5].set(keypoint_scores)
    results = create_method(config).decode(NetworkOutputs((heatmaps,)), jnp.array([[128, 96]] * 2))
    crops = Crops.from_boxes(np.array([[*BOX, 0.5], [*BOX, 1]]), (200, 400), config)
    poses = crops.to_poses([PoseArrays(*arrays) for arrays in zip(*results, strict=True)])
    np.testing.assert_allclose(poses.scores, [0.35, 0])


@given(
    x=st.floats(-50, 300), y=st.floats(-50, 300), width=st.floats(2, 400), height=st.floats(2, 400)
)
def test_crop_contains_box_with_margin_and_preserves_aspect_ratio(x, y, width, height):
    box = np.array([x, y, x + width, y + height])
    matrix = compute_crop_matrix(box, CropPreprocessing())
    corners = geometry.transform_points(matrix, box.reshape(2, 2))
    box_size = corners[1] - corners[0]
    np.testing.assert_allclose(corners.mean(axis=0), [95.5, 127.5])
    assert max(box_size / [192, 256]) == pytest.approx(1 / 1.25)
    assert box_size[0] / box_size[1] == pytest.approx(width / height)


@given(st.floats(-40, 440), st.floats(-40, 240), st.floats(0.55, 6), st.floats(-180, 180))
def test_warp_region_matches_warp_image(x, y, zoom, degrees):
    image = np.random.default_rng(0).integers(0, 256, (200, 400, 3), np.uint8)
    matrix = geometry.create_similarity_matrix(np.array([x, y]), (64, 48), zoom, degrees)
    actual = warp_region(image, matrix, (64, 48)).astype(int)
    expected = warp_image(image, matrix, (64, 48))
    assert np.abs(actual - expected).max() <= 16  # OpenCV may round positions to 1/32 of a pixel
