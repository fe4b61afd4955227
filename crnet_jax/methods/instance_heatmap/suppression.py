"""Non-maximum suppression of poses in JAX, with static shapes and no loop."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from crnet_jax.config import HEATMAP_STRIDE
from crnet_jax.models.interface import PoseArrays

_ITERATION_COUNT = 8
_MIN_RELATIVE_SCORE = 0.25  # of a keypoint that counts toward its pose's area
_MIN_SIDE = 2 * HEATMAP_STRIDE  # in pixels; it gives collinear keypoints a nonzero area


def select_distinct_poses(
    poses: PoseArrays, sigmas: Sequence[float], threshold: float, slot_count: int
) -> PoseArrays:
    """Return the best `slot_count` of one image's `poses` after greedy NMS, sorted by score.

    Each iteration settles one more pose in a chain of overlapping poses (Cluster-NMS, Zheng et al.,
    2021), so the result is exact for chains of up to `_ITERATION_COUNT` + 1 poses.

    Args:
        poses: in any order. Empty slots have a score of 0.
        sigmas: (K,), the OKS constant of each keypoint.
        threshold: the OKS with a selected pose above which a pose is suppressed.
        slot_count: the number of slots to return, if `poses` has as many.
    """
    poses = _select_top_poses(poses, len(poses.scores))
    ranks = jnp.arange(len(poses.scores))
    can_suppress = (ranks[:, None] < ranks) & (_compute_pairwise_oks(poses, sigmas) > threshold)
    is_kept = jnp.ones(len(ranks), bool)
    for _ in range(_ITERATION_COUNT):
        is_kept = ~(can_suppress & is_kept[:, None]).any(axis=0)
    return _select_top_poses(poses._replace(scores=poses.scores * is_kept), slot_count)


def _select_top_poses(poses: PoseArrays, count: int) -> PoseArrays:
    _, indices = jax.lax.top_k(poses.scores, min(count, len(poses.scores)))
    return jax.tree.map(lambda x: x[indices], poses)


def _compute_pairwise_oks(poses: PoseArrays, sigmas: Sequence[float]) -> jax.Array:
    """Return the (P, P) OKS of all pairs, in which a keypoint has the weight of its lower score.

    The position of a keypoint with a low score is arbitrary, and differs between duplicates.
    """
    points, scores = poses.keypoints, poses.keypoint_scores
    is_reliable = (scores >= _MIN_RELATIVE_SCORE * scores.max(axis=1, keepdims=True))[..., None]
    upper = jnp.where(is_reliable, points, -jnp.inf).max(axis=1)
    lower = jnp.where(is_reliable, points, jnp.inf).min(axis=1)
    widths, heights = jnp.maximum(upper - lower, _MIN_SIDE).T
    areas = widths * heights

    variances = jnp.square(2 * jnp.array(sigmas)) * (areas[:, None] + areas)[..., None] / 2
    similarities = jnp.exp(-jnp.square(points[:, None] - points).sum(axis=-1) / (2 * variances))
    weights = jnp.minimum(scores[:, None], scores)
    return (weights * similarities).sum(axis=-1) / (weights.sum(axis=-1) + 1e-12)
