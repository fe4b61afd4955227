import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from crnet_jax import Poses
from crnet_jax.inference.tiles import compute_tiling
from crnet_jax.structures.known_skeletons import COCO
from tests.helpers.support import create_tiny_config


def create_tile_poses(keypoints, tiling):
    """Return a perfect network's poses in each tile, with a score of 0 for keypoints outside it."""
    tile_poses = []
    for start in tiling.starts:
        points = keypoints - start * np.eye(2)[tiling.axis]
        positions = points[..., tiling.axis]
        scores = np.where((positions >= 0) & (positions < tiling.length), 0.9, 0)
        poses = Poses(points.clip(0, tiling.length), scores, scores.mean(axis=1))
        tile_poses.append(poses.select(poses.scores > 0))
    return tile_poses


@given(st.integers(210, 1500), st.booleans(), st.integers(0, 1000))
def test_each_instance_is_returned_once_with_all_keypoints(length, is_portrait, seed):
    rng = np.random.default_rng(seed)
    offsets = np.arange(rng.uniform(0, 50), length - 60, 70)
    keypoints = rng.uniform(0, 60, (len(offsets), len(COCO), 2)) + offsets[:, None, None] * [1, 0]
    keypoints = keypoints[..., ::-1] if is_portrait else keypoints
    tiling = compute_tiling((length, 100) if is_portrait else (100, length))
    poses = tiling.merge_poses(create_tile_poses(keypoints, tiling), create_tiny_config())
    order = np.argsort(poses.keypoints[:, 0, tiling.axis])
    np.testing.assert_allclose(poses.keypoints[order], keypoints, atol=1e-3)


def test_instance_longer_than_one_tile_is_merged():
    keypoints = np.linspace([5, 50], [395, 50], len(COCO))[None]
    tiling = compute_tiling((100, 400))
    poses = tiling.merge_poses(create_tile_poses(keypoints, tiling), create_tiny_config())
    np.testing.assert_allclose(poses.keypoints, keypoints, atol=1e-3)


def test_tile_count_at_aspect_ratio_limits():
    assert len(compute_tiling((100, 205)).starts) == 1
    with pytest.warns(UserWarning, match="longer than 128:1"):
        assert len(compute_tiling((1, 40000)).starts) == 127
