"""Reads predictions in the COCO keypoint results format."""

import math
from pathlib import Path
from typing import Any

import msgspec

from crnet_jax.errors import InputError, check_input
from crnet_jax.io.files import read_json
from crnet_jax.log import logger
from crnet_jax.structures.annotations import ImageId
from crnet_jax.structures.wholebody import count_body_keypoints
from input_pipeline.dataset import Dataset
from input_pipeline.formats.image_matching import ImageReference, match_images


class _Result(msgspec.Struct):
    image_id: ImageId
    keypoints: list[float]
    score: float
    category_id: int = 1
    bbox: list[float] | None = None
    file_name: str | None = None
    # COCO-WholeBody results have these in addition to the body keypoints.
    foot_kpts: list[float] = []
    face_kpts: list[float] = []
    lefthand_kpts: list[float] = []
    righthand_kpts: list[float] = []


def read_results(path: Path, ground_truth: Dataset) -> list[dict[str, Any]]:
    """Read a results file, and match its entries to the images of `ground_truth`.

    An entry with a `file_name` is matched by that name. `crnet predict` has no annotations to take
    ids from, so matching its output by id would assign predictions to the wrong images.

    Returns:
        The matched entries, with the image ids of `ground_truth`. Each has the keys `image_id`,
        `category_id`, `keypoints`, `score` and `bbox`.

    Raises:
        InputError: if an entry is invalid, or its image or category cannot be matched.
    """
    results = read_json(path, list[_Result])
    try:
        entries = _create_entries(results, ground_truth)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    if len(entries) < len(results):
        logger.warning(
            f"{path}: {len(results) - len(entries)} of {len(results)} entries are for images that "
            f"{ground_truth.source} does not label, and are not scored"
        )
    return entries


def _create_entries(results: list[_Result], ground_truth: Dataset) -> list[dict[str, Any]]:
    references = [ImageReference(result.image_id, result.file_name) for result in results]
    matches = match_images(references, list(map(ImageReference.from_image, ground_truth.images)))
    skeleton = ground_truth.get_labelled_skeleton()
    body_value_count = 3 * count_body_keypoints(skeleton)
    is_body_only = all(len(_concatenate_parts(result)) == body_value_count for result in results)
    value_count = body_value_count if is_body_only else 3 * len(skeleton)

    entries: list[dict[str, Any]] = []
    for index, (result, reference) in enumerate(zip(results, references, strict=True)):
        keypoints = result.keypoints
        if len(keypoints) != value_count:
            keypoints = _concatenate_parts(result)
        check_input(
            len(keypoints) == value_count,
            f"entry {index} has {len(keypoints)} keypoint values, not {value_count}",
        )
        check_input(
            math.isfinite(sum(keypoints) + result.score), f"entry {index} contains NaN or infinity"
        )
        box_length = len(result.bbox or [])
        check_input(
            box_length in (0, 4), f"entry {index} has a bbox of {box_length} numbers, not 4"
        )
        if reference in matches:
            entries.append(
                {
                    "image_id": ground_truth.images[matches[reference]].id,
                    "category_id": result.category_id,
                    "keypoints": keypoints,
                    "score": result.score,
                    "bbox": result.bbox,
                }
            )
        elif result.file_name:  # predictions may cover other splits too
            check_input(
                matches,
                f"entry {index} is for {result.file_name}, "
                f"which {ground_truth.source} does not list",
            )
        else:
            check_input(
                str(result.image_id) in ground_truth.excluded_image_ids,
                f"entry {index} is for image {result.image_id}, "
                f"which {ground_truth.source} does not list",
            )
    _check_categories({entry["category_id"] for entry in entries}, ground_truth)
    _check_pixel_coordinates(entries)
    return entries


def _concatenate_parts(result: _Result) -> list[float]:
    parts = result.foot_kpts + result.face_kpts + result.lefthand_kpts + result.righthand_kpts
    return result.keypoints + parts


def _check_categories(predicted_ids: set[int], ground_truth: Dataset) -> None:
    """Reject unknown ids. A single category is matched to every instance, so may have any id."""
    known_ids = {*ground_truth.category_ids, *ground_truth.declared_category_ids}
    check_input(
        len(predicted_ids) <= 1 or predicted_ids <= known_ids,
        f"has the category ids {sorted(predicted_ids)}, but {ground_truth.source} has "
        f"{sorted(known_ids)}; renumber them. In a YOLO dataset, class N is category N + 1",
    )


def _check_pixel_coordinates(entries: list[dict[str, Any]]) -> None:
    max_coordinate = 0.0
    for entry in entries:
        coordinates = entry["keypoints"][0::3] + entry["keypoints"][1::3]
        max_coordinate = max([max_coordinate, *map(abs, coordinates)])
    check_input(
        not 0 < max_coordinate <= 1,
        "keypoints must be in pixels, but all are fractions of the image size",
    )
