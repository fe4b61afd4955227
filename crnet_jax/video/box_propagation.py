"""Derives a frame's boxes from the previous frame's poses, so that the detector runs rarely."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from crnet_jax.structures.boxes import enclose_keypoints
from crnet_jax.structures.poses import Poses

DEFAULT_DETECTION_INTERVAL = 30

_INITIAL_INTERVAL = 2
_BACKOFF_FRAME_COUNT = 8  # without propagation, after it has failed at `_INITIAL_INTERVAL`
_MAX_DRIFT = 0.03  # the median distance between two poses, relative to the box's longer side
_MIN_SCORE_RATIO = 0.6  # of a pose's score to its score in the frame of its detection
_MAX_SIDE_SHIFT = 0.2  # from one frame to the next, relative to the box's longer side
_MIN_MARGIN = 0.05  # around the reliable keypoints, relative to the longer side of their box
_MIN_RELATIVE_SCORE = 0.25  # of a reliable keypoint, relative to the highest of its pose


def predict_with_propagated_boxes(
    images: Iterable[np.ndarray],
    detect_boxes: Callable[[np.ndarray], np.ndarray],
    predict_poses: Callable[[np.ndarray, np.ndarray], Poses],
    detection_interval: int,
) -> Iterator[Poses]:
    """Yield the poses of each of the consecutive frames `images`, without reading ahead.

    A frame gets the detector's boxes after an interval, if the previous frame had no pose, or if
    the propagated boxes lose an instance. A model that expects centered instances drifts without
    losing them. The interval therefore doubles only if both kinds of boxes give the same poses,
    and is halved otherwise.

    Args:
        images: each RGB uint8 of shape (H, W, 3).
        detect_boxes: maps an image to boxes (N, 5): left, top, right, bottom and score.
        predict_poses: maps an image and such boxes to poses, with their `box_indices`.
        detection_interval: the largest number of frames from one detection to the next, from 2.
    """
    propagator = None
    interval, next_detection_index, next_propagation_index = _INITIAL_INTERVAL, 0, 0
    for index, image in enumerate(images):
        propagated_poses = None
        if propagator is not None:
            propagated_poses = predict_poses(image, propagator.boxes)
            if not propagator.update_boxes(propagated_poses, image.shape):
                propagated_poses = None
            elif index < next_detection_index:
                yield propagated_poses
                continue

        boxes = detect_boxes(image)
        poses = predict_poses(image, boxes)
        if propagated_poses is not None and _has_all_poses(propagated_poses, poses):
            interval = min(2 * interval, detection_interval)
        elif propagator is not None:
            if interval == _INITIAL_INTERVAL:
                next_propagation_index = index + _BACKOFF_FRAME_COUNT
            interval = max(interval // 2, _INITIAL_INTERVAL)
        can_propagate = len(poses) and index >= next_propagation_index
        propagator = _BoxPropagator(poses, boxes) if can_propagate else None
        next_detection_index = index + interval
        yield poses


def _has_all_poses(propagated_poses: Poses, poses: Poses) -> bool:
    """Return whether each of `poses` is within `_MAX_DRIFT` of one of `propagated_poses`."""
    assert poses.boxes is not None
    distances = np.linalg.norm(poses.keypoints[:, None] - propagated_poses.keypoints, axis=-1)
    sides = (poses.boxes[:, 2:] - poses.boxes[:, :2]).max(axis=1)
    return bool((np.median(distances, axis=-1).min(axis=1) <= _MAX_DRIFT * sides).all())


class _BoxPropagator:
    """Keeps each box at the distance from its keypoints that it had when it was detected.

    A box also grows to contain all reliable keypoints, so one that cut its instance recovers.

    Args:
        poses: the poses in the frame of the detection.
        detected_boxes: (M, 5), which `poses.box_indices` refers to.

    Attributes:
        boxes: (N, 5), for the next frame. Each keeps its detection's score.
    """

    def __init__(self, poses: Poses, detected_boxes: np.ndarray) -> None:
        self.boxes = detected_boxes[poses.box_indices]
        self._is_anchor = _find_reliable_keypoints(poses)
        self._margins = self.boxes[:, :4] - enclose_keypoints(poses.keypoints, self._is_anchor)
        self._initial_scores = poses.scores

    def update_boxes(self, poses: Poses, image_shape: tuple[int, ...]) -> bool:
        """Move `boxes` to the `poses` found in them, and return whether all instances were found.

        An instance is lost if it has no pose, its score has fallen, or it has moved so far that
        its crop may have cut it.
        """
        if len(poses) < len(self.boxes):
            return False
        assert poses.box_indices is not None
        poses = poses.select(poses.box_indices.argsort())
        anchored = enclose_keypoints(poses.keypoints, self._is_anchor) + self._margins
        tight = enclose_keypoints(poses.keypoints, _find_reliable_keypoints(poses))
        min_margins = _MIN_MARGIN * (tight[:, 2:] - tight[:, :2]).max(axis=1, keepdims=True)
        top_left = np.minimum(anchored[:, :2], tight[:, :2] - min_margins)
        bottom_right = np.maximum(anchored[:, 2:], tight[:, 2:] + min_margins)
        corners = np.hstack([top_left, bottom_right]).clip(0, image_shape[1::-1] * 2)
        sizes = corners[:, 2:] - corners[:, :2]
        shifts = np.abs(corners - self.boxes[:, :4]).max(axis=1)
        self.boxes = np.column_stack([corners, self.boxes[:, 4]])
        return bool(
            (sizes > 0).all()
            and (shifts <= _MAX_SIDE_SHIFT * sizes.max(axis=1)).all()
            and (poses.scores >= _MIN_SCORE_RATIO * self._initial_scores).all()
        )


def _find_reliable_keypoints(poses: Poses) -> np.ndarray:
    """Return (N, K) bool, with at least one keypoint in each pose."""
    scores = poses.keypoint_scores
    return scores >= _MIN_RELATIVE_SCORE * scores.max(axis=1, keepdims=True)
