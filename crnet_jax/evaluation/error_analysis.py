"""Classifies keypoint errors, after the taxonomy of Ronchi and Perona (ICCV 2017)."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from crnet_jax.evaluation.oks import compute_keypoint_similarity, estimate_areas
from crnet_jax.evaluation.pixel_error import compute_instance_sizes, match_instances
from crnet_jax.structures.annotations import AnnotatedImage
from crnet_jax.structures.skeleton import Skeleton

# Thresholds on the keypoint similarity, which is the term that OKS averages.
GOOD_SIMILARITY = 0.85
JITTER_SIMILARITY = 0.5

UNLABELLED = -1
"""The error type of a keypoint that has no ground truth."""


class KeypointErrorType(IntEnum):
    """The outcome for a labelled keypoint. The first that applies is assigned."""

    GOOD = 0
    """The similarity is at least `GOOD_SIMILARITY`."""
    JITTER = 1
    """The similarity is at least `JITTER_SIMILARITY`."""
    LEFT_RIGHT_SWAP = 2
    """The similarity to the instance's opposite keypoint is at least `JITTER_SIMILARITY`."""
    WRONG_INSTANCE = 3
    """Likewise for the same or the opposite keypoint of another instance."""
    MISS = 4
    """The instance has a matched prediction, and none of the above applies."""
    MISSED_INSTANCE = 5
    """The instance has no matched prediction."""


class ErrorAnalysis(NamedTuple):
    """The errors of P predictions on the N scored instances of an image."""

    error_types: np.ndarray
    """(N, K): a `KeypointErrorType`, or `UNLABELLED`."""
    oks: np.ndarray
    """(N,): 0 for a missed instance."""
    sizes: np.ndarray
    """(N,): the longer side of each box, in pixels."""
    matched_instances: np.ndarray
    """(P,): the index in [0, N) of each prediction's instance, or -1."""


def classify_errors(
    image: AnnotatedImage,
    instance_indices: np.ndarray,
    predictions: np.ndarray,
    skeleton: Skeleton,
    default_size: float = 1,
) -> ErrorAnalysis:
    """Match predictions to an image's instances, and classify the error of each keypoint.

    Args:
        image: the ground truth.
        instance_indices: (N,), the labelled instances of `image` that are scored.
        predictions: (P, K, 2) keypoints in image coordinates.
        skeleton: provides the OKS sigmas and the left-right pairs.
        default_size: the size in pixels of an instance whose box is a point.
    """
    ground_truth = image.keypoints[instance_indices]
    is_labelled = ground_truth[..., 2] > 0
    sizes = compute_instance_sizes(image, default_size)[instance_indices]
    areas = np.where(image.areas > 0, image.areas, estimate_areas(np.full(2, default_size)))
    identity_order = np.arange(len(skeleton))
    flipped_order = np.array(skeleton.mirror) if skeleton.mirror else identity_order

    def compute_similarity(keypoints: np.ndarray, order: np.ndarray) -> np.ndarray:
        """Return (M, K): keypoint k's similarity to keypoint `order[k]` of all M instances."""
        labels = image.keypoints[:, order]
        distances = np.linalg.norm(labels[..., :2] - keypoints, axis=-1)
        sigmas = np.array(skeleton.sigmas)[order]
        return compute_keypoint_similarity(distances, areas, sigmas) * (labels[..., 2] > 0)

    error_types = np.full(is_labelled.shape, KeypointErrorType.MISSED_INSTANCE)
    oks = np.zeros(len(instance_indices))
    matched_instances = np.full(len(predictions), -1)
    matches = match_instances(ground_truth, sizes, predictions)
    for scored_index, prediction_index in zip(*matches, strict=True):
        instance_index = instance_indices[scored_index]
        similarity = compute_similarity(predictions[prediction_index], identity_order)
        flipped_similarity = compute_similarity(predictions[prediction_index], flipped_order)
        other_similarity = np.delete(
            np.maximum(similarity, flipped_similarity), instance_index, axis=0
        ).max(axis=0, initial=0)
        conditions = {
            KeypointErrorType.GOOD: similarity[instance_index] >= GOOD_SIMILARITY,
            KeypointErrorType.JITTER: similarity[instance_index] >= JITTER_SIMILARITY,
            KeypointErrorType.LEFT_RIGHT_SWAP: (
                flipped_similarity[instance_index] >= JITTER_SIMILARITY
            ),
            KeypointErrorType.WRONG_INSTANCE: other_similarity >= JITTER_SIMILARITY,
        }
        error_types[scored_index] = np.select(
            list(conditions.values()), list(conditions), KeypointErrorType.MISS
        )
        oks[scored_index] = similarity[instance_index][is_labelled[scored_index]].mean()
        matched_instances[prediction_index] = scored_index
    error_types = np.where(is_labelled, error_types, UNLABELLED)
    return ErrorAnalysis(error_types, oks, sizes, matched_instances)
