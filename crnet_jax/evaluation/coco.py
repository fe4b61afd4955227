"""COCO keypoint AP, computed by pycocotools."""

import contextlib
import io
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

from crnet_jax.evaluation import PrecisionCurves, Scores
from crnet_jax.evaluation.oks import compute_oks
from crnet_jax.structures.annotations import AnnotatedImage
from crnet_jax.structures.skeleton import Skeleton

COCO_MAX_DETECTIONS = 20
_MIN_MATCH_OKS = 0.5

# The suffix of a metric's name -> its indices among pycocotools' OKS thresholds and area ranges.
_ALL_THRESHOLDS = slice(None)
_METRIC_INDICES = {
    "": (_ALL_THRESHOLDS, 0),
    "50": (0, 0),
    "75": (5, 0),
    "m": (_ALL_THRESHOLDS, 1),
    "l": (_ALL_THRESHOLDS, 2),
}


def get_max_detections(images: Sequence[AnnotatedImage]) -> int:
    """Return how many predictions are scored per image: 20, or the largest instance count."""
    return max([COCO_MAX_DETECTIONS, *(int(image.is_labelled_instance.sum()) for image in images)])


def is_scored_by_category(results: Sequence[dict[str, Any]]) -> bool:
    """Return whether the COCO results list `results` has more than one category."""
    return len({result["category_id"] for result in results}) > 1


def compute_coco_scores(
    images: Sequence[AnnotatedImage], results: Sequence[dict[str, Any]], skeleton: Skeleton
) -> Scores:
    """Return the scores of `compute_coco_scores_and_curves`, which takes the same arguments."""
    return compute_coco_scores_and_curves(images, results, skeleton)[0]


def compute_coco_scores_and_curves(
    images: Sequence[AnnotatedImage], results: Sequence[dict[str, Any]], skeleton: Skeleton
) -> tuple[Scores, PrecisionCurves]:
    """Compute COCO's keypoint AP and AR, and the precision-recall curves.

    Results with several categories are scored in each and averaged, as in COCO. Results with a
    single category are matched against every instance. Instances without a scale are ignored.

    Args:
        images: the ground truth, which must include every image that `results` names.
        results: a COCO results list.
        skeleton: provides the OKS sigmas.

    Returns:
        The scores `AP`, `AP50`, `AP75`, `APm`, `APl` and likewise for `AR`, and the curves. If no
        instance has a scale, every score is None and there are no curves.
    """
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    by_category = is_scored_by_category(results)
    # pycocotools needs ids of one type, and breaks ties between equal scores in their order.
    sorted_images = sorted(images, key=lambda image: (isinstance(image.id, str), image.id))
    image_indices = {image.id: index for index, image in enumerate(sorted_images)}
    results = [
        result
        for result in results
        if not _is_ignored(result, sorted_images[image_indices[result["image_id"]]], skeleton)
    ]
    areas = np.concatenate([np.empty(0), *(image.areas[image.has_scale] for image in images)])
    median_area = float(np.median(areas)) if len(areas) else 0

    def create_coco_index(entries: list[dict[str, Any]]) -> COCO:
        for entry_id, entry in enumerate(entries, start=1):  # to pycocotools, id 0 is "unmatched"
            entry["id"] = entry_id
            entry["image_id"] = image_indices[entry["image_id"]]
            entry["category_id"] = entry["category_id"] if by_category else 1
        category_ids = {entry["category_id"] for entry in entries} if entries else {1}
        coco = COCO()
        coco.dataset = {
            "images": [{"id": index} for index in image_indices.values()],
            "categories": [{"id": category_id} for category_id in category_ids],
            "annotations": entries,
        }
        coco.createIndex()
        return coco

    with contextlib.redirect_stdout(io.StringIO()):
        ground_truth = create_coco_index(
            [entry for image in sorted_images for entry in _create_annotations(image, median_area)]
        )
        predictions = create_coco_index(
            [{**result, "area": _compute_result_area(result)} for result in results]
        )
        evaluation = COCOeval(ground_truth, predictions, "keypoints")
        evaluation.params.kpt_oks_sigmas = np.array(skeleton.sigmas)
        evaluation.params.maxDets = [get_max_detections(images)]
        evaluation.evaluate()
        evaluation.accumulate()
    # `COCOeval.summarize` supports only maxDets=20.
    scores: Scores = {}
    for prefix, table in (("AP", "precision"), ("AR", "recall")):
        for suffix, (threshold_index, area_index) in _METRIC_INDICES.items():
            values = evaluation.eval[table][threshold_index, ..., area_index, 0]
            scores[prefix + suffix] = _compute_valid_mean(values)
    if scores["AP"] is None:
        return scores, {}
    # The slice is (threshold, recall, category), over all areas. -1: a category without instances.
    precision = np.ma.masked_less(evaluation.eval["precision"][..., 0, -1], 0).mean(axis=2)
    thresholds = evaluation.params.iouThrs.round(2).tolist()
    return scores, dict(zip(thresholds, precision.filled(0), strict=True))


def _compute_valid_mean(values: np.ndarray) -> float | None:
    valid = values[values > -1]
    return float(valid.mean()) if valid.size else None


def _is_ignored(result: dict[str, Any], image: AnnotatedImage, skeleton: Skeleton) -> bool:
    """Return whether a prediction is mostly in ignore regions, and matches no labelled instance."""
    if not image.ignore_polygons:
        return False
    keypoints = np.reshape(result["keypoints"], (-1, 3))
    polygons = [np.array(polygon, np.float32).reshape(-1, 2) for polygon in image.ignore_polygons]
    is_inside = [
        any(cv2.pointPolygonTest(polygon, point, False) >= 0 for polygon in polygons)
        for point in keypoints[:, :2].astype(float).tolist()
    ]
    if np.average(is_inside, weights=keypoints[:, 2].clip(min=1e-6)) < 0.5:
        return False
    labels = image.labelled_keypoints
    areas = image.areas[image.is_labelled_instance]
    oks = compute_oks(labels[..., :2], keypoints[:, :2], areas, skeleton.sigmas, labels[..., 2] > 0)
    return bool((oks < _MIN_MATCH_OKS).all())


def _create_annotations(image: AnnotatedImage, default_area: float) -> list[dict[str, Any]]:
    """Return the COCO annotations of `image`.

    An instance without a scale gets `default_area` and `num_keypoints` 0, so that pycocotools
    ignores both it and its matched prediction.
    """
    lacks_scale = image.is_labelled_instance & ~image.has_scale
    return [
        {
            "image_id": image.id,
            "category_id": int(image.category_ids[index]),
            "keypoints": keypoints.ravel(),
            "num_keypoints": 0 if lacks_scale[index] else int((keypoints[:, 2] > 0).sum()),
            "bbox": image.boxes[index],
            "area": default_area if lacks_scale[index] else image.areas[index],
            "iscrowd": int(image.is_crowd[index]),
        }
        for index, keypoints in enumerate(image.keypoints)
    ]


def _compute_result_area(result: dict[str, Any]) -> float:
    """Return the area of the box, or else of the keypoints' bounding box.

    This follows `COCO.loadRes`, which is not used because it fails on an empty list.
    """
    if box := result.get("bbox"):
        return box[2] * box[3]
    xs, ys = result["keypoints"][0::3], result["keypoints"][1::3]
    return (max(xs) - min(xs)) * (max(ys) - min(ys))
