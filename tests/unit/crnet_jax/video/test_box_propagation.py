"""The frames are arrays whose first pixel holds their index, and the networks are exact stubs."""

import numpy as np
import pytest

from crnet_jax.structures.poses import Poses
from crnet_jax.video.box_propagation import predict_with_propagated_boxes

POSE = np.array([[0, 0], [20, 10], [10, 60]])
BOX = np.array([-3, -10, 25, 64])


def run_frames(get_positions, frame_count, detection_interval=10, box_bias=0):
    """Return each frame's poses, and the indices of the frames that the detector ran on."""
    detected_indices = []

    def get_boxes(image):
        positions = np.reshape(get_positions(int(image[0, 0, 0])), (-1, 2))
        return positions, np.tile(positions, 2) + BOX

    def detect_boxes(image):
        detected_indices.append(image[0, 0, 0])
        _, boxes = get_boxes(image)
        return np.column_stack([boxes, np.full(len(boxes), 0.9)])

    def predict_poses(image, boxes):
        """Find the nearest instance, with a low score if it is not within 30 pixels of the box."""
        positions, true_boxes = get_boxes(image)
        keypoints, scores = np.zeros((len(boxes), 3, 2)), np.full(len(boxes), 0.1)
        for index, box in enumerate(boxes):
            for position, true_box in zip(positions, true_boxes, strict=True):
                if np.abs(true_box - box[:4]).max() < 30:
                    offset = box_bias * (box[:2] - true_box[:2])
                    keypoints[index], scores[index] = POSE + position + offset, 1
        keypoint_scores = np.tile(scores[:, None], 3)
        indices = np.arange(len(boxes))
        poses = Poses(keypoints, keypoint_scores, scores * boxes[:, 4], boxes[:, :4], indices)
        return poses.select(indices[::-1])

    images = (np.full((200, 400, 3), index, np.uint8) for index in range(frame_count))
    results = predict_with_propagated_boxes(images, detect_boxes, predict_poses, detection_interval)
    return list(results), detected_indices


def test_boxes_follow_the_poses_between_detections():
    results, detected_indices = run_frames(lambda index: [(20 + 5 * index, 20), (300, 120)], 25)
    assert detected_indices == [0, 2, 6, 14, 24]
    # Frame 9 has the true box of frame 8, and the score of the detection.
    assert sorted(results[9].boxes.tolist()) == [[57, 10, 85, 84], [297, 110, 325, 184]]
    assert results[9].scores.tolist() == [0.9, 0.9]


@pytest.mark.parametrize("jump", [20, 200])
def test_jump_runs_the_detector_on_the_same_frame(jump):
    results, detected_indices = run_frames(lambda index: [(20 + jump * (index >= 4), 20)], 8)
    assert detected_indices == [0, 2, 4, 6]
    assert results[4].boxes[0, 0] == 17 + jump


def test_detector_runs_on_every_frame_without_an_instance():
    results, detected_indices = run_frames(lambda index: [(20, 20)] * (2 <= index < 5), 7)
    assert detected_indices == [0, 1, 2, 4, 5, 6]
    assert list(map(len, results)) == [0, 0, 1, 1, 1, 0, 0]


def test_new_instance_appears_at_the_next_detection():
    results, _ = run_frames(lambda index: [(20, 20), (200, 20)][: 1 + (index >= 4)], 8)
    assert list(map(len, results)) == [1, 1, 1, 1, 1, 1, 2, 2]


def test_model_that_follows_its_box_gets_the_detector_on_most_frames():
    _, detected_indices = run_frames(lambda index: [(20 + 3 * index, 20)], 22, box_bias=0.8)
    assert detected_indices == [0, *range(2, 11), *range(12, 21)]
