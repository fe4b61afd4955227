"""Metrics: COCO's AP, MPII's mAP and PCKh, pixel errors and error analysis."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np

DEFAULT_SCORE_CUTOFF = 0.6
"""The default minimum score of a keypoint in the errors above the cutoff, as in DeepLabCut."""

Scores = dict[str, float | None]
"""Scores in [0, 1] by name, the primary metric first. None: undefined on the dataset."""

type PrecisionCurves = dict[float, np.ndarray]
"""For each OKS threshold, (101,): the precision at the recalls 0, 0.01, ..., 1."""


def get_primary_metric(scores: Scores) -> float | None:
    """Return the first of `scores`, by which models are ranked."""
    return next(iter(scores.values()))
