"""MPII's metrics, as its evaluation toolkit defines them.

An absent keypoint is NaN, both in the ground truth and in predictions.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from crnet_jax.evaluation import Scores
from crnet_jax.structures.known_skeletons import MPII
from crnet_jax.structures.poses import Poses

PCKH_THRESHOLD = 0.5
"""The largest distance of a correct keypoint, in head sizes."""

# The columns of the standard results table. The pelvis and the thorax are not scored.
_PART_KEYPOINTS = {
    "head": [MPII.names.index("upper_neck"), MPII.names.index("head_top")],
    **{
        part: [MPII.names.index(f"left_{part}"), MPII.names.index(f"right_{part}")]
        for part in ("shoulder", "elbow", "wrist", "hip", "knee", "ankle")
    },
}
_SCORED_KEYPOINTS = [index for indices in _PART_KEYPOINTS.values() for index in indices]


class GroundTruth(NamedTuple):
    """The N people of one group."""

    keypoints: np.ndarray
    """(N, 16, 2), in pixels."""
    head_sizes: np.ndarray
    """(N,), in pixels."""

    @property
    def is_labelled(self) -> np.ndarray:
        """(N, 16) bool."""
        return ~np.isnan(self.keypoints[..., 0])

    def match_keypoints(self, predictions: np.ndarray) -> np.ndarray:
        """Return (P, N, 16) bool: which `predictions` (P, 16, 2) are correct for each person."""
        distances = np.linalg.norm(predictions[:, None] - self.keypoints, axis=-1)
        return distances / self.head_sizes[:, None] <= PCKH_THRESHOLD


def compute_multi_person_scores(
    ground_truths: Sequence[GroundTruth], predictions: Sequence[Poses]
) -> Scores:
    """Compute the AP of each keypoint, and average them.

    Args:
        ground_truths: the people of each group.
        predictions: the poses of each group, whose keypoints are ranked by `keypoint_scores`.

    Returns:
        `mAP`, then the AP of each body part.
    """
    is_correct = np.concatenate(
        [
            _match_predictions(ground_truth, poses.keypoints)
            for ground_truth, poses in zip(ground_truths, predictions, strict=True)
        ]
    )
    is_predicted = np.concatenate([~np.isnan(poses.keypoints[..., 0]) for poses in predictions])
    scores = np.concatenate([poses.keypoint_scores for poses in predictions])
    label_counts = np.concatenate([truth.is_labelled for truth in ground_truths]).sum(axis=0)
    keypoint_aps = np.array(
        [
            _compute_average_precision(
                scores[mask, index], is_correct[mask, index], label_counts[index]
            )
            for index, mask in enumerate(is_predicted.T)
        ]
    )
    return {"mAP": _compute_mean(keypoint_aps[_SCORED_KEYPOINTS]), **_average_by_part(keypoint_aps)}


def compute_single_person_scores(
    ground_truths: Sequence[GroundTruth], predictions: Sequence[Poses]
) -> Scores:
    """Compute PCKh, the fraction of labelled keypoints within `PCKH_THRESHOLD`.

    Args:
        ground_truths: one person each.
        predictions: one pose or none for each person.

    Returns:
        `PCKh` over all scored keypoints, then that of each body part.
    """
    is_correct = np.array(
        [
            ground_truth.match_keypoints(poses.keypoints[:1]).any(axis=(0, 1))
            for ground_truth, poses in zip(ground_truths, predictions, strict=True)
        ]
    )
    is_labelled = [ground_truth.is_labelled[0] for ground_truth in ground_truths]
    hits = np.where(is_labelled, is_correct, np.nan)
    keypoint_pckhs = np.array([_compute_mean(column) for column in hits.T], float)
    return {"PCKh": _compute_mean(hits[:, _SCORED_KEYPOINTS]), **_average_by_part(keypoint_pckhs)}


def _match_predictions(ground_truth: GroundTruth, predictions: np.ndarray) -> np.ndarray:
    """Return (P, 16) bool: the correct keypoints of those `predictions` that match a person.

    Each prediction is a candidate only for the person with whom it has the highest PCKh, and each
    person is matched to their best candidate. Ties go to the lowest index, scores are not used,
    and an unmatched candidate is not reassigned.
    """
    is_correct = np.zeros(predictions.shape[:2], bool)
    if len(predictions) and len(ground_truth.keypoints):
        matches = ground_truth.match_keypoints(predictions)
        label_counts = np.maximum(ground_truth.is_labelled[:, _SCORED_KEYPOINTS].sum(axis=1), 1)
        pckh = matches[..., _SCORED_KEYPOINTS].sum(axis=2) / label_counts
        is_candidate = np.arange(len(label_counts)) == pckh.argmax(axis=1)[:, None]
        pckh = np.where(is_candidate, pckh, 0)
        person_indices = np.flatnonzero(pckh.max(axis=0) > 0)
        prediction_indices = pckh.argmax(axis=0)[person_indices]
        is_correct[prediction_indices] = matches[prediction_indices, person_indices]
    return is_correct


def _compute_average_precision(
    scores: np.ndarray, is_correct: np.ndarray, label_count: int
) -> float:
    """Return the all-point interpolated AP, or NaN if `label_count` is 0."""
    is_correct = is_correct[np.argsort(-scores, kind="stable")]
    precision = is_correct.cumsum() / np.arange(1, len(is_correct) + 1)
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    return envelope[is_correct].sum() / label_count if label_count else np.nan


def _average_by_part(keypoint_values: np.ndarray) -> Scores:
    return {
        part: _compute_mean(keypoint_values[indices]) for part, indices in _PART_KEYPOINTS.items()
    }


def _compute_mean(values: np.ndarray) -> float | None:
    """Return the mean of the values that are not NaN, or None if there are none."""
    valid_values = values[~np.isnan(values)]
    return float(valid_values.mean()) if valid_values.size else None
