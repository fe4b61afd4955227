"""Derives a COCO file's skeleton, and selects the categories that contain instances."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import msgspec
import numpy as np

from crnet_jax.errors import InputError
from crnet_jax.structures.known_skeletons import WHOLEBODY, create_skeleton_from_names
from crnet_jax.structures.skeleton import Skeleton, create_numbered_names
from crnet_jax.structures.wholebody import PARTS, append_parts
from input_pipeline.dataset import Problem
from input_pipeline.formats.coco_schema import CocoAnnotation, CocoCategory, CocoFile

# A box matches an instance if it contains this fraction of the instance's keypoints, and their
# extent is this fraction of the box's longer side.
_MIN_INSIDE_FRACTION = 0.8
_MIN_EXTENT_FRACTION = 0.3


class KeypointCategories(NamedTuple):
    """The categories of a COCO file whose annotations have keypoints."""

    skeleton: Skeleton | None
    """None if the file has no keypoints."""
    ids: tuple[int, ...]
    part_counts: dict[str, int]
    """The keypoint count of each COCO-WholeBody field that is appended to the skeleton."""
    problems: list[Problem]
    notes: list[str]


def find_keypoint_categories(content: CocoFile, read_parts: bool) -> KeypointCategories:
    """Find the categories with keypoints, and derive their common skeleton.

    Args:
        content: the annotation file.
        read_parts: append the keypoints of COCO-WholeBody's foot, face and hand fields.

    Raises:
        InputError: if the categories have different keypoints, or one has an invalid skeleton.
    """
    categories = {category.id: category for category in content.categories}
    keypoint_counts = _compute_modes(
        (annotation.category_id or 0, annotation.keypoints.size // 3)
        for annotation in content.annotations
        if isinstance(annotation.keypoints, np.ndarray)
    )
    if not keypoint_counts:
        keypoint_counts = {
            category.id: len(category.keypoints)
            for category in content.categories
            if category.keypoints
        }
    if not keypoint_counts:
        return KeypointCategories(None, (), {}, [], [])

    part_counts = {}
    includes_parts = max(keypoint_counts.values()) == len(WHOLEBODY)
    if read_parts and not includes_parts:
        part_counts = _count_part_keypoints(content.annotations)

    problems = []
    notes = []
    skeletons = {}
    for category_id, keypoint_count in sorted(keypoint_counts.items()):
        category = categories.get(category_id)
        if category is None:
            category, problem = _resolve_unlisted_category(
                category_id, keypoint_counts, content.categories
            )
            if problem:
                problems.append(problem)
        skeletons[category_id] = _create_skeleton(category, keypoint_count, part_counts)
        if category.skeleton and not skeletons[category_id].limbs:
            notes.append(
                f"the limbs of category {category_id} refer to unknown keypoints, and are not drawn"
            )

    (first_id, first_skeleton), *other_skeletons = skeletons.items()
    for category_id, skeleton in other_skeletons:
        if not first_skeleton.has_same_keypoints(skeleton.names):
            message = (
                f"categories {first_id} and {category_id} have different keypoints, but a model "
                "has one skeleton; put each category in a separate file"
            )
            raise InputError(". Also, ".join([message, *(item.message for item in problems)]))
        if (skeleton.sigmas, skeleton.mirror) != (first_skeleton.sigmas, first_skeleton.mirror):
            notes.append(
                f"category {category_id} uses the sigmas and flip_idx of category {first_id}"
            )
    return KeypointCategories(first_skeleton, tuple(skeletons), part_counts, problems, notes)


def _compute_modes[Key](pairs: Iterable[tuple[Key, int]]) -> dict[Key, int]:
    """Return the most frequent value of each key. The value that occurs first wins a tie."""
    modes: dict[Key, int] = {}
    for (key, value), _ in Counter(pairs).most_common():
        modes.setdefault(key, value)
    return modes


def _resolve_unlisted_category(
    category_id: int, keypoint_counts: dict[int, int], categories: Sequence[CocoCategory]
) -> tuple[CocoCategory, Problem | None]:
    """Return the category to use for a `category_id` that `categories` lacks, and the problem."""
    if not categories:
        return CocoCategory(category_id), None
    listed_ids = ", ".join(str(category.id) for category in categories)
    message = f"annotations have category_id {category_id}, but its categories are {listed_ids}"
    candidates = [category for category in categories if category.keypoints]
    if not candidates:
        return CocoCategory(category_id), Problem(message, is_fatal=False)
    name_lists = {tuple(category.keypoints or ()) for category in candidates}
    is_unused = not any(category.id in keypoint_counts for category in candidates)
    if is_unused and len(name_lists) == 1 and len(name_lists.pop()) == keypoint_counts[category_id]:
        message += f"; they are read with the keypoints of category {candidates[0].id}"
        return candidates[0], Problem(message, is_fatal=False)
    return CocoCategory(category_id), Problem(message)


def _count_part_keypoints(annotations: Sequence[CocoAnnotation]) -> dict[str, int]:
    counts = _compute_modes(
        (field, values.size // 3)
        for annotation in annotations
        for field, values in (annotation.parts or {}).items()
        if isinstance(values, np.ndarray)
    )
    return {field: counts[field] for field in PARTS if counts.get(field)}


def _create_skeleton(
    category: CocoCategory, body_count: int, part_counts: dict[str, int]
) -> Skeleton:
    """Create a skeleton. The names, sigmas and flip_idx may cover the body only, or parts too."""
    names = [str(name) for name in category.keypoints or create_numbered_names(body_count)]
    pairs = category.skeleton or []
    index_base = 0 if any(0 in pair for pair in pairs) else 1
    limbs = [(start - index_base, end - index_base) for start, end in pairs]
    if any(min(limb) < 0 or max(limb) >= len(names) for limb in limbs):
        limbs = []  # copied from another skeleton, as in CrowdPose
    if not part_counts or len(names) == body_count + sum(part_counts.values()):
        return create_skeleton_from_names(names, limbs, category.sigmas, category.flip_idx)

    sigmas = category.sigmas or []
    flip_indices = category.flip_idx or []
    body = create_skeleton_from_names(names, limbs, sigmas[:body_count], flip_indices[:body_count])
    skeleton = append_parts(body, part_counts)
    if len(flip_indices) > body_count:
        skeleton = replace(skeleton, mirror=tuple(flip_indices))
    return skeleton.with_sigmas(sigmas if len(sigmas) > body_count else None)


def find_unlabelled_instances(
    content: CocoFile, skeleton: Skeleton, keypoint_category_ids: Collection[int]
) -> tuple[list[CocoAnnotation], int]:
    """Find the boxes of other categories that are instances without keypoints.

    These are the unmatched boxes of a category that declares the same keypoints, or whose other
    boxes enclose the labelled instances. Label Studio exports an instance's box and keypoints as
    two annotations, and keeps the keypoints of only one instance per image.

    Args:
        content: the annotation file.
        skeleton: the skeleton of the keypoint categories.
        keypoint_category_ids: the categories whose annotations have keypoints.

    Returns:
        Those annotations, reassigned to the first keypoint category, and the number of
        annotations of unrelated categories.
    """
    other_annotations = [
        item for item in content.annotations if item.category_id not in keypoint_category_ids
    ]
    if not other_annotations:
        return [], 0
    boxes_by_image = defaultdict(list)
    for annotation in other_annotations:
        if len(annotation.bbox or ()) == 4:
            boxes_by_image[str(annotation.image_id)].append(annotation)
    keypoints_by_image = defaultdict(list)
    for annotation in content.annotations:
        values = annotation.keypoints
        if isinstance(values, np.ndarray) and values.size % 3 == 0 and (values[2::3] > 0).any():
            keypoints_by_image[str(annotation.image_id)].append(values.reshape(-1, 3))

    unmatched_boxes = []
    match_counts = Counter[int | None]()
    max_match_counts = Counter[int | None]()
    for image_id, boxes in boxes_by_image.items():
        instances = keypoints_by_image.get(image_id, [])
        matched_rows = _match_boxes(np.array([box.bbox for box in boxes]), instances)
        unmatched_boxes += [box for row, box in enumerate(boxes) if row not in matched_rows]
        match_counts.update(boxes[row].category_id for row in matched_rows)
        for category_id, box_count in Counter(box.category_id for box in boxes).items():
            max_match_counts[category_id] += min(box_count, len(instances))

    # A box of an unrelated category, such as a bed, encloses an instance only occasionally.
    related_ids = {
        category_id
        for category_id, match_count in match_counts.items()
        if 2 * match_count >= max_match_counts[category_id]
    }
    instance_count = sum(map(len, keypoints_by_image.values()))
    if 2 * sum(match_counts[category_id] for category_id in related_ids) < instance_count:
        related_ids = set()
    related_ids |= {item.id for item in content.categories if item.has_keypoints_of(skeleton)}
    first_id = min(keypoint_category_ids)
    unlabelled_instances = [
        msgspec.structs.replace(box, category_id=first_id, keypoints=None)
        for box in unmatched_boxes
        if box.category_id in related_ids
    ]
    unrelated_count = sum(item.category_id not in related_ids for item in other_annotations)
    return unlabelled_instances, unrelated_count


def _match_boxes(boxes: np.ndarray, instances: Sequence[np.ndarray]) -> set[int]:
    """Return the rows of `boxes` (B, 4: x, y, width, height) that enclose an instance (K, 3)."""
    from scipy.optimize import linear_sum_assignment  # slow to import, and rarely needed

    scores = np.zeros((len(boxes), len(instances)))
    sizes = boxes[:, 2:]
    centers = boxes[:, :2] + sizes / 2
    for column, keypoints in enumerate(instances):
        points = keypoints[keypoints[:, 2] > 0, :2]
        is_inside = (np.abs(points - centers[:, None]) <= 0.55 * sizes[:, None] + 1).all(axis=2)
        inside_fractions = is_inside.mean(axis=1)
        extent_fractions = np.ptp(points, axis=0).max() / sizes.max(axis=1).clip(min=1)
        is_match = inside_fractions >= _MIN_INSIDE_FRACTION
        is_match &= (extent_fractions >= _MIN_EXTENT_FRACTION) | (len(points) < 3)
        scores[:, column] = np.where(is_match, inside_fractions + extent_fractions, 0)
    pairs = zip(*linear_sum_assignment(scores, maximize=True), strict=True)
    return {row for row, column in pairs if scores[row, column] > 0}
