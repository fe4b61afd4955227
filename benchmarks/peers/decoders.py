"""Host decoders with HigherHRNet's algorithm: at the input's resolution, one instance at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch.nn import functional

from benchmarks.inputs import FLIP_INDICES
from crnet_jax.structures.known_skeletons import COCO

Decoder = Callable[[Any, Any], tuple[np.ndarray, np.ndarray]]
"""From heatmaps (K, H, W) and tags (T, K, H, W) to keypoints (N, K, 2) and scores (N, K)."""

_MAX_INSTANCES = 30
_SCORE_THRESHOLD = 0.1


def merge_views(coarse: Any, fine: Any, tags: Any) -> tuple[Any, Any]:
    """Return a `Decoder`'s inputs, from the outputs (2, K, H, W) of an image and its flip."""

    def upsample_maps(maps: Any) -> Any:
        return functional.interpolate(maps.float(), scale_factor=2, mode="bilinear")

    def align_views(views: Any) -> Any:
        return torch.stack([views[0], views[1].flip(-1)[FLIP_INDICES]])

    heatmaps = align_views(upsample_maps(coarse) + fine).sum(0, keepdim=True) / 4
    return upsample_maps(heatmaps)[0], upsample_maps(align_views(upsample_maps(tags)))


def decode_with_scipy(heatmaps: Any, tags: Any) -> tuple[np.ndarray, np.ndarray]:
    """Decode as a `Decoder`, without MMPose. The peaks are found on the tensors' device."""
    keypoint_count, _, width = heatmaps.shape
    peaks = heatmaps * (functional.max_pool2d(heatmaps, 5, 1, 2) == heatmaps)
    peak_scores, peak_cells = (x.cpu().numpy() for x in peaks.flatten(1).topk(_MAX_INSTANCES))
    heatmaps = heatmaps.flatten(1).cpu().numpy()
    tags = tags.flatten(2).cpu().numpy()

    instances: list[dict[int, int]] = []  # each maps a keypoint's index to its flat cell index

    def compute_mean_tag(instance: dict[int, int]) -> np.ndarray:
        return tags[:, list(instance), list(instance.values())].mean(axis=1)

    for keypoint in COCO.grouping_order:
        candidates = peak_cells[keypoint, peak_scores[keypoint] > _SCORE_THRESHOLD]
        mean_tags = np.reshape(list(map(compute_mean_tag, instances)), (-1, len(tags)))
        distances = np.linalg.norm(tags[:, keypoint, candidates].T[:, None] - mean_tags, axis=-1)
        costs = 100 * distances.round() - heatmaps[keypoint, candidates, None]
        matches = dict(zip(*linear_sum_assignment(costs), strict=True))
        for row, cell in enumerate(candidates):
            if row in matches and distances[row, matches[row]] < 1:
                instances[matches[row]][keypoint] = cell
            else:
                instances.append({keypoint: cell})

    cells = np.zeros((len(instances), keypoint_count), int)
    for index, instance in enumerate(instances):
        mean_tag = compute_mean_tag(instance)[:, None]
        for keypoint in range(keypoint_count):
            if keypoint not in instance:
                distances = np.linalg.norm(tags[:, keypoint] - mean_tag, axis=0)
                instance[keypoint] = (heatmaps[keypoint] - distances.round()).argmax()
            cells[index, keypoint] = instance[keypoint]
    return np.dstack([cells % width, cells // width]), heatmaps[np.arange(keypoint_count), cells]


def decode_with_mmpose(heatmaps: Any, tags: Any) -> tuple[np.ndarray, np.ndarray]:
    """Decode as a `Decoder`, with MMPose's `AssociativeEmbedding` codec."""
    from mmpose.codecs import AssociativeEmbedding

    _, height, width = heatmaps.shape
    codec = AssociativeEmbedding(
        (width, height),
        (width, height),
        decode_keypoint_order=list(COCO.grouping_order),
        decode_max_instances=_MAX_INSTANCES,
    )
    keypoints, scores, _ = codec.batch_decode(heatmaps[None], tags.flatten(0, 1)[None])
    return keypoints[0], scores[0]


DECODERS: dict[str, Decoder] = {"SciPy": decode_with_scipy, "MMPose": decode_with_mmpose}
