import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from crnet_jax.inference.suppression import apply_oks_nms
from crnet_jax.methods.instance_heatmap.suppression import select_distinct_poses
from crnet_jax.models.interface import PoseArrays

SIGMAS = (0.05, 0.1, 0.08, 0.1)
SQUARE = np.array([[0, 0], [40, 0], [40, 40], [0, 40]], np.float32)

select_poses = jax.jit(select_distinct_poses, static_argnames=("sigmas", "slot_count"))


@given(st.integers(0, 1000), st.sampled_from([0.2, 0.5, 0.8, 1]))
def test_result_equals_sequential_greedy_nms(seed, threshold):
    rng = np.random.default_rng(seed)
    keypoints = SQUARE + rng.uniform(0, 25, (20, 1, 2)) + rng.normal(0, 1, (20, 4, 2))
    scores = rng.uniform(0.1, 1, 20).astype(np.float32)
    areas = np.ptp(keypoints, axis=1).prod(axis=1)
    expected = apply_oks_nms(keypoints, scores, areas, SIGMAS, threshold, max_count=10)

    poses = select_poses(PoseArrays(keypoints, np.ones((20, 4)), scores), SIGMAS, threshold, 10)
    np.testing.assert_array_equal(poses.scores, np.pad(scores[expected], (0, 10 - len(expected))))
    np.testing.assert_allclose(poses.keypoints[: len(expected)], keypoints[expected], atol=1e-4)


def test_duplicates_may_differ_in_keypoints_with_low_scores():
    keypoints = np.stack([SQUARE, SQUARE])
    keypoints[1, 2:] += 300
    keypoint_scores = np.array([[0.9, 0.9, 0.01, 0.01]] * 2)
    poses = select_poses(
        PoseArrays(keypoints, keypoint_scores, np.array([0.4, 0.5])), SIGMAS, 0.8, 2
    )
    np.testing.assert_array_equal(poses.scores, [0.5, 0])
