"""Reads COCO keypoint annotation files. docs/data.md gives the rule for each optional field."""

import functools
import itertools
import math
import reprlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from crnet_jax.errors import InputError, check_input
from crnet_jax.io.files import read_json
from crnet_jax.structures.annotations import AnnotatedImage
from input_pipeline.dataset import Dataset, Problem
from input_pipeline.formats.base import DatasetFormat
from input_pipeline.formats.coco_categories import (
    find_keypoint_categories,
    find_unlabelled_instances,
)
from input_pipeline.formats.coco_layout import find_split_files
from input_pipeline.formats.coco_schema import (
    CocoAnnotation,
    CocoFile,
    CocoImage,
    compact_annotation,
)
from input_pipeline.formats.file_search import require_single_file
from input_pipeline.formats.image_files import locate_images
from input_pipeline.formats.instances import ImageInfo, create_annotated_images
from input_pipeline.formats.json_files import disable_garbage_collection
from input_pipeline.formats.registry import create_reader
from input_pipeline.formats.split_names import WHOLE_SPLIT


class CocoFormat(DatasetFormat):
    """A COCO keypoint annotation file, or a directory with one JSON file per split.

    Other JSON formats share that directory layout, so each file of a directory is read by the
    format that accepts it.
    """

    @classmethod
    def can_read(cls, path: Path) -> bool:
        """Accept any path, so that one in no known format is reported with its parse error."""
        return True

    def list_splits(self) -> list[str]:
        """Return the splits that a directory's file names imply. No file is parsed."""
        return list(self._files_by_split) if self.path.is_dir() else [WHOLE_SPLIT]

    def read_split(self, split: str) -> Dataset:
        """Parse the annotation file of `split`. Raise `InputError` if several files claim it."""
        if not self.path.is_dir():
            return self._read_file()
        file = require_single_file(self._files_by_split[split])
        reader = create_reader(file, self.image_directory, self.legacy)
        file_splits = reader.list_splits()
        file_split = split if split in file_splits else WHOLE_SPLIT
        check_input(
            file_split in file_splits,
            f"{file}: has the splits {', '.join(file_splits)}; pass it instead of its directory",
        )
        return reader.read_split(file_split)

    @functools.cached_property
    def _files_by_split(self) -> dict[str, list[Path]]:
        return find_split_files(self.path)

    def _read_file(self) -> Dataset:
        with disable_garbage_collection():
            content = read_json(self.path, CocoFile, compact_annotation)
            try:
                return _create_dataset(content, self.path, self.image_directory, self.legacy)
            except InputError as error:
                raise InputError(f"{self.path}: {error}") from error


def _create_dataset(
    content: CocoFile, path: Path, image_directory: Path | None, legacy: bool
) -> Dataset:
    _fill_category_ids(content)
    skeleton, category_ids, part_counts, problems, notes = find_keypoint_categories(
        content, read_parts=not legacy
    )
    problems += _find_duplicates(content)
    annotations = [item for item in content.annotations if item.category_id in category_ids]
    if skeleton and not legacy:
        unlabelled, unrelated_count = find_unlabelled_instances(content, skeleton, category_ids)
        annotations += unlabelled
        if unlabelled:
            message = (
                f"{len(unlabelled)} boxes have no keypoints, such as "
                f"{_describe_annotation(unlabelled[0])}; they are masked in training and ignored "
                "in scoring"
            )
            problems.append(Problem(message, is_fatal=False))
        if unrelated_count:
            notes.append(
                f"{unrelated_count} annotations of categories without keypoints are unused"
            )

    keypoint_count = len(skeleton) if skeleton else 0
    field_counts = {"keypoints": keypoint_count - sum(part_counts.values()), **part_counts}
    annotations_by_image, annotation_problems = _group_by_image(
        annotations, content.images, field_counts
    )
    problems += annotation_problems

    excluded_ids: frozenset[str] = frozenset()
    if annotations and not legacy:  # a file without annotations lists images to predict on
        excluded_ids = frozenset(
            str(image.id) for image in content.images if image.is_labeled is False
        )
    if excluded_ids:
        notes.append(
            f"{len(excluded_ids)} images with is_labeled false are not trained on or scored"
        )
    entries = [image for image in content.images if str(image.id) not in excluded_ids]
    # `pop` gives the annotations of a duplicate image id to its first entry only.
    image_annotations = [annotations_by_image.pop(str(image.id), []) for image in entries]
    rows = list(itertools.chain.from_iterable(image_annotations))
    keypoints = _stack_keypoints(rows, field_counts)
    boxes = np.array([row.bbox or [np.nan] * 4 for row in rows], float).reshape(-1, 4)
    areas = np.array([row.area for row in rows], float)
    images = create_annotated_images(
        _create_image_infos(entries, path, image_directory),
        list(map(len, image_annotations)),
        keypoints,
        boxes,
        category_ids=np.array([row.category_id for row in rows], int),
        areas=areas,
        is_crowd=np.array([bool(row.iscrowd) for row in rows], bool),
        segmentations=[row.segmentation for row in rows],
    )
    if rows:
        problems += _find_scale_problems(rows, keypoints, boxes, areas, images)
    return Dataset(
        str(path),
        images,
        skeleton,
        category_ids,
        problems=tuple(Problem(f"{path}: {message}", is_fatal) for message, is_fatal in problems),
        notes=tuple(f"{path}: {note}" for note in notes),
        declared_category_ids=tuple(category.id for category in content.categories),
        excluded_image_ids=excluded_ids,
    )


def _group_by_image(
    annotations: Sequence[CocoAnnotation], images: Sequence[CocoImage], field_counts: dict[str, int]
) -> tuple[dict[str, list[CocoAnnotation]], list[Problem]]:
    """Return the valid annotations by image id, and a problem for each invalid one."""
    # Keys are strings because some tools write an id as a number in one list only.
    by_image: dict[str, list[CocoAnnotation]] = {str(image.id): [] for image in images}
    problems = []
    for annotation in annotations:
        error = _validate_annotation(annotation, field_counts)
        if error is None and str(annotation.image_id) not in by_image:
            error = "that image is not listed"
        if error is None:
            by_image[str(annotation.image_id)].append(annotation)
        else:
            problems.append(Problem(f"{_describe_annotation(annotation)}: {error}"))
    return by_image, problems


def _describe_annotation(annotation: CocoAnnotation) -> str:
    return f"annotation {annotation.id} of image {annotation.image_id}"


def _get_field(annotation: CocoAnnotation, field: str) -> Any:
    return annotation.keypoints if field == "keypoints" else (annotation.parts or {}).get(field)


def _stack_keypoints(rows: Sequence[CocoAnnotation], field_counts: dict[str, int]) -> np.ndarray:
    """Concatenate the fields' keypoints to shape (M, K, 3), with zeros for a missing field."""
    keypoint_count = sum(field_counts.values())
    keypoints = np.zeros((len(rows), 3 * keypoint_count))
    start = 0
    for field, count in field_counts.items():
        for index, row in enumerate(rows):
            if (values := _get_field(row, field)) is not None:
                keypoints[index, start : start + 3 * count] = values
        start += 3 * count
    return keypoints.reshape(len(rows), keypoint_count, 3)


def _find_scale_problems(
    rows: Sequence[CocoAnnotation],
    keypoints: np.ndarray,
    boxes: np.ndarray,
    areas: np.ndarray,
    images: Sequence[AnnotatedImage],
) -> list[Problem]:
    """Report normalized keypoints, and `boxes` (M, 4) or `areas` (M,) replaced in `images`."""
    points = np.abs(keypoints[keypoints[..., 2] > 0, :2])
    if len(points) > 2 and 0 < points.max() <= 1:
        return [Problem("keypoints must be in pixels, but all are fractions of the image size")]
    final_sizes = np.concatenate([image.boxes[:, 2:] for image in images]).max(axis=1)
    final_areas = np.concatenate([image.areas for image in images])
    replacements = {
        "a bbox of at most one pixel, so the bounding box of their keypoints is used": (
            boxes.any(axis=1) & (boxes[:, 2:].max(axis=1) <= 1) & (final_sizes > 1)
        ),
        "an area that is implausible for their bbox, so it is estimated from the box": (
            (areas > 0) & (areas != final_areas)
        ),
    }
    problems = []
    for description, is_replaced in replacements.items():
        if is_replaced.any():
            example = _describe_annotation(rows[is_replaced.argmax()])
            message = f"{is_replaced.sum()} annotations have {description}; the first is {example}"
            problems.append(Problem(message, is_fatal=False))
    return problems


def _create_image_infos(
    entries: list[CocoImage], path: Path, image_directory: Path | None
) -> list[ImageInfo]:
    files = locate_images([entry.file_name for entry in entries], path, image_directory)
    image_infos = []
    for entry, (name, file) in zip(entries, files, strict=True):
        shape = (entry.height, entry.width) if entry.height and entry.width else None
        video_id = entry.vid_id if entry.video_id is None else entry.video_id
        video = None if video_id is None else str(video_id)
        polygons = _read_ignore_polygons(entry)
        image_infos.append(ImageInfo(entry.id, name, file, shape, video, ignore_polygons=polygons))
    return image_infos


def _read_ignore_polygons(image: CocoImage) -> tuple[tuple[float, ...], ...]:
    xs: list[Any] = image.ignore_regions_x or []
    ys: list[Any] = image.ignore_regions_y or []
    if xs and not isinstance(xs[0], list):  # MATLAB writes a single polygon without nesting
        xs, ys = [xs], [ys]
    try:
        polygons = [np.column_stack(pair).ravel() for pair in zip(xs, ys, strict=True)]
    except ValueError as error:
        raise InputError(
            f"image {image.id}: ignore_regions_x and ignore_regions_y differ in length"
        ) from error
    return tuple(tuple(polygon.tolist()) for polygon in polygons if len(polygon) >= 6)


def _find_duplicates(content: CocoFile) -> list[Problem]:
    """Report duplicates. Only a duplicate image id is fatal, as it makes annotations ambiguous."""
    annotation_ids = (item.id for item in content.annotations if item.id is not None)
    checks = [
        ("images have the id", (image.id for image in content.images), True),
        ("images have the file name", (image.file_name for image in content.images), False),
        ("annotations have the id", annotation_ids, False),
    ]
    problems = []
    for description, values, is_fatal in checks:
        for value, count in Counter(map(str, values)).items():
            if count > 1:
                problems.append(Problem(f"{count} {description} {value}", is_fatal))
    return problems


def _validate_annotation(annotation: CocoAnnotation, field_counts: dict[str, int]) -> str | None:
    """Return the error message for an invalid annotation, or None."""
    for field, count in field_counts.items():
        values = _get_field(annotation, field)
        if values is None:
            continue
        if not isinstance(values, np.ndarray):
            return f"its {field} field is not a list of numbers"
        if len(values) != 3 * count:
            return (
                f"has {len(values)} keypoint values in {field}, "
                f"but {count} keypoints require {3 * count}"
            )
    box = annotation.bbox
    if box and not (len(box) == 4 and math.isfinite(sum(box))):
        return f"its bbox must be 4 finite numbers (x, y, width, height), got {reprlib.repr(box)}"
    return None


def _fill_category_ids(content: CocoFile) -> None:
    for annotation in content.annotations:
        if annotation.category_id is None:
            check_input(
                len(content.categories) <= 1,
                f"annotation {annotation.id} has no category_id, and the file has "
                f"{len(content.categories)} categories",
            )
            annotation.category_id = content.categories[0].id if content.categories else 1
