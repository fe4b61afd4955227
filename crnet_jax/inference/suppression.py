"""Non-maximum suppression of the duplicate poses that overlapping boxes produce."""

from collections.abc import Sequence

import numpy as np

from crnet_jax.evaluation.oks import compute_oks


def apply_oks_nms(
    keypoints: np.ndarray,
    scores: np.ndarray,
    areas: np.ndarray,
    sigmas: Sequence[float],
    threshold: float,
    max_count: int,
) -> np.ndarray:
    """Select poses greedily by score, and suppress those too similar to a selected one.

    Args:
        keypoints: (N, K, 2): x and y.
        scores: (N,).
        areas: (N,): the area of each pose's crop in the image. The OKS of a pair uses their mean.
        sigmas: (K,): the OKS constant of each keypoint.
        threshold: the OKS with a selected pose above which a pose is suppressed.
        max_count: the maximum number of poses to select.

    Returns:
        The indices of the selected poses, in descending order of score.
    """
    remaining = np.argsort(-scores, kind="stable")
    selected: list[int] = []
    while len(remaining) and len(selected) < max_count:
        best, remaining = remaining[0], remaining[1:]
        selected.append(best)
        mean_areas = (areas[remaining] + areas[best]) / 2
        oks = compute_oks(keypoints[remaining], keypoints[best], mean_areas, sigmas)
        remaining = remaining[oks <= threshold]
    return np.array(selected, int)
