"""Per-keypoint localization metrics: pixel error, PCK and mean similarity."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy  # loads `scipy.optimize`, which is slow to import, on first use

from crnet_jax.evaluation.oks import compute_keypoint_similarity
from crnet_jax.structures.annotations import AnnotatedImage
from crnet_jax.structures.skeleton import Skeleton

# Both are fractions of the longer side of the ground-truth box.
PCK_THRESHOLD = 0.05
_MAX_MATCH_DISTANCE = 0.5

# The exponent of each metric's power mean, and whether it excludes keypoints below the cutoff.
_ERROR_METRICS = {
    "mean_pixel_error": (1, False),
    "rmse": (2, False),
    "mean_pixel_error_above_cutoff": (1, True),
    "rmse_above_cutoff": (2, True),
}


class KeypointErrors(NamedTuple):
    """The errors of a dataset's N labelled instances, each matched to at most one prediction."""

    distances: np.ndarray  # (N, K) in pixels; infinite for an instance without a prediction
    scores: np.ndarray  # (N, K): those of the predicted keypoints; -inf without a prediction
    is_labelled: np.ndarray  # (N, K) bool
    areas: np.ndarray  # (N,); 0 for an instance without a scale
    sizes: np.ndarray  # (N,), as from `compute_instance_sizes`

    def summarize(self, score_cutoff: float) -> dict[str, float | int | None]:
        """Return the mean and RMS errors, each with the count of what it excludes.

        The first pair is over the matched instances, and the second over their keypoints with a
        score of `score_cutoff` or more.
        """
        is_confident = self.scores >= score_cutoff
        matched = self.distances[self.is_labelled & np.isfinite(self.distances)]
        confident = self.distances[self.is_labelled & is_confident]
        return {
            "mean_pixel_error": _compute_power_mean(matched, 1),
            "rmse": _compute_power_mean(matched, 2),
            "missed_instances": int(np.isinf(self.distances[:, 0]).sum()),
            "mean_pixel_error_above_cutoff": _compute_power_mean(confident, 1),
            "rmse_above_cutoff": _compute_power_mean(confident, 2),
            "keypoints_below_cutoff": int((self.is_labelled & ~is_confident).sum()),
        }

    def compute_penalized_error(self, metric: str, score_cutoff: float) -> float | None:
        """Return the error `metric` of `summarize`, over all labelled keypoints.

        A keypoint that `metric` excludes has at least the largest matching distance as its error.
        """
        exponent, has_cutoff = _ERROR_METRICS[metric]
        penalties = _MAX_MATCH_DISTANCE * self.sizes[:, None]
        distances = np.where(np.isfinite(self.distances), self.distances, penalties)
        if has_cutoff:
            distances = np.maximum(distances, penalties * (self.scores < score_cutoff))
        return _compute_power_mean(distances[self.is_labelled], exponent)

    def tabulate(self, skeleton: Skeleton) -> list[dict[str, Any]]:
        """Return each keypoint's mean OKS, PCK and pixel error, over the instances that label it.

        A missed instance counts as 0 in OKS and PCK, and has no error. One without a scale has
        only an error.
        """
        similarity = compute_keypoint_similarity(self.distances, self.areas, skeleton.sigmas)
        is_close = self.distances <= PCK_THRESHOLD * self.sizes[:, None]
        has_scale = self.is_labelled & (self.areas[:, None] > 0)
        has_error = self.is_labelled & np.isfinite(self.distances)

        def compute_mean(values: np.ndarray, mask: np.ndarray, index: int) -> float | None:
            selected = values[mask[:, index], index]
            return float(selected.mean()) if selected.size else None

        return [
            {
                "name": name,
                "labelled": int(self.is_labelled[:, index].sum()),
                "OKS": compute_mean(similarity, has_scale, index),
                "PCK": compute_mean(is_close, has_scale, index),
                "pixel_error": compute_mean(self.distances, has_error, index),
            }
            for index, name in enumerate(skeleton.names)
        ]


def measure_keypoint_errors(
    images: Sequence[AnnotatedImage], results: Sequence[dict[str, Any]]
) -> KeypointErrors:
    """Match predictions to the labelled instances, and measure each keypoint's error.

    Args:
        images: the ground truth, with at least one labelled instance.
        results: a COCO results list.
    """
    predictions = defaultdict(list)
    for result in results:
        predictions[result["image_id"]].append(result["keypoints"])
    labels = np.concatenate([image.labelled_keypoints for image in images])
    default_size = compute_default_size(images)
    sizes = [
        compute_instance_sizes(image, default_size)[image.is_labelled_instance] for image in images
    ]
    matched_keypoints = np.concatenate(
        [
            _select_matched_keypoints(
                image.labelled_keypoints,
                image_sizes,
                np.reshape(predictions[image.id], (-1, *labels.shape[1:])),
            )
            for image, image_sizes in zip(images, sizes, strict=True)
        ]
    )
    return KeypointErrors(
        np.linalg.norm(labels[..., :2] - matched_keypoints[..., :2], axis=-1),
        matched_keypoints[..., 2],
        labels[..., 2] > 0,
        np.concatenate([image.areas[image.is_labelled_instance] for image in images]),
        np.concatenate(sizes),
    )


def compute_default_size(images: Sequence[AnnotatedImage]) -> float:
    """Return the size in pixels to assume for an instance whose box is a point.

    It is the median size of the other instances. If all are points, it is large enough for any two
    points of an image to match.
    """
    sides = np.concatenate(
        [image.boxes[image.is_labelled_instance, 2:].max(axis=1) for image in images]
    )
    if (sides > 1).any():
        return float(np.median(sides[sides > 1]))
    extents = (
        image.labelled_keypoints[..., :2].max((0, 1), initial=1)
        if image.shape is None
        else image.shape
        for image in images
    )
    return max(float(np.linalg.norm(extent)) for extent in extents) / _MAX_MATCH_DISTANCE


def compute_instance_sizes(image: AnnotatedImage, default_size: float) -> np.ndarray:
    """Return (N,): the longer side of each box, or `default_size` for a point."""
    sides = image.boxes[:, 2:].max(axis=1)
    return np.where(sides > 1, sides, default_size)


def match_instances(
    ground_truth: np.ndarray, sizes: np.ndarray, predictions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Match predictions to instances one to one, minimizing the normalized keypoint distance.

    A pair matches only if its mean keypoint distance is under half the instance's size.

    Args:
        ground_truth: (N, K, 3) x, y and visibility, with a labelled keypoint in every instance.
        sizes: (N,), as from `compute_instance_sizes`.
        predictions: (P, K, 2) or (P, K, 3), of which x and y are used.

    Returns:
        The instance indices and the prediction indices of the M matches, both (M,).
    """
    distances = np.linalg.norm(ground_truth[:, None, :, :2] - predictions[..., :2], axis=-1)
    is_labelled = ground_truth[:, None, :, 2] > 0
    costs = (distances * is_labelled).sum(axis=2) / is_labelled.sum(axis=2) / sizes[:, None]
    rows, columns = scipy.optimize.linear_sum_assignment(np.minimum(costs, _MAX_MATCH_DISTANCE))
    is_match = costs[rows, columns] < _MAX_MATCH_DISTANCE
    return rows[is_match], columns[is_match]


def _select_matched_keypoints(
    ground_truth: np.ndarray, sizes: np.ndarray, predictions: np.ndarray
) -> np.ndarray:
    """Return (N, K, 3): the prediction that each instance is matched to, or -inf for none."""
    rows, columns = match_instances(ground_truth, sizes, predictions)
    matched_keypoints = np.full(ground_truth.shape, -np.inf)
    matched_keypoints[rows] = predictions[columns]
    return matched_keypoints


def _compute_power_mean(values: np.ndarray, exponent: int) -> float | None:
    return float(np.mean(values**exponent) ** (1 / exponent)) if values.size else None
