import numpy as np

import crnet_jax
from crnet_jax.inference.bottom_up import compute_keypoint_boxes
from crnet_jax.structures.poses import Poses


def test_boxes_enclose_detected_keypoints():
    keypoints = np.array([[[10, 40], [30, 20], [90, 90]]] * 3, np.float32)
    scores = np.array([[0.9, 0.2, 0.05], [0.02, 0.08, 0.05], [0, 0, 0]])
    boxes = compute_keypoint_boxes(Poses(keypoints, scores, np.ones(3)), min_score=0.1)
    assert boxes.tolist() == [[10, 20, 30, 40], [30, 20, 90, 90], [10, 20, 90, 90]]


def test_estimator_gives_box_of_each_pose(model, image_paths):
    estimator = crnet_jax.load(model)
    poses = estimator(image_paths[0])
    assert poses.boxes.shape == (len(poses), 4) and poses.box_indices is None
    detected = poses.keypoints[0, poses.keypoint_scores[0] > 0.1]
    np.testing.assert_array_equal(poses.boxes[0], [*detected.min(axis=0), *detected.max(axis=0)])
    assert estimator(np.zeros((256, 256, 3), np.uint8)).boxes.shape == (0, 4)
