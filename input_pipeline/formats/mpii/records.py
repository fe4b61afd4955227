"""The intermediate representation of all MPII annotation layouts, and its conversion.

MPII coordinates are 1-based, as in MATLAB. Those of a `Dataset` are 0-based.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from crnet_jax.errors import check_input
from crnet_jax.structures.annotations import Group
from crnet_jax.structures.known_skeletons import MPII
from input_pipeline.dataset import Dataset
from input_pipeline.formats.image_files import locate_images
from input_pipeline.formats.instances import ImageInfo, create_annotated_images
from input_pipeline.formats.mpii import matlab

COORDINATE_ORIGIN = 1
HEAD_SIZE_PER_DIAGONAL = 0.6  # relative to the diagonal of the head box

_HEIGHT_PER_SCALE = 200
_HEIGHT_PER_HEAD_SIZE = 8  # MPII derives every scale from the head box by this ratio
# The width and height of the mask over a person without keypoints, relative to their height.
_MASK_SIZE_PER_HEIGHT = np.array([0.8, 1.3])


class Person(NamedTuple):
    """An annotated person, in MPII coordinates. Unknown values are NaN."""

    keypoints: np.ndarray  # (16, 2)
    position: np.ndarray  # (2,)
    height: float
    head_size: float

    @property
    def is_localized(self) -> bool:
        """Whether the position and the height are known."""
        return bool(np.isfinite(self.position).all() and self.height > 0)

    @property
    def has_keypoints(self) -> bool:
        """Whether any keypoint is labelled."""
        return not np.isnan(self.keypoints).all()


class MpiiImageRecord(NamedTuple):
    """The annotations of one image."""

    name: str
    """Empty in a ground truth file that is only used for scoring."""
    people: list[Person]
    groups: list[tuple[list[int], int | None]]
    """Each group's indices into `people`, and its row in a results file, or None if unscored."""
    video: str | None = None


def create_person(
    keypoints: np.ndarray,
    position: Sequence[float],
    scale: float = np.nan,
    head_size: float = np.nan,
) -> Person:
    """Create a person. A missing `scale` or `head_size` is derived from the other.

    Args:
        keypoints: shape (16, 2), with NaN where unlabelled.
        position: the approximate center. If NaN or negative, the mean keypoint is used.
        scale: the height, in units of 200 pixels.
        head_size: the PCKh reference length, in pixels.
    """
    height = _HEIGHT_PER_SCALE * scale if scale > 0 else _HEIGHT_PER_HEAD_SIZE * head_size
    head_size = head_size if head_size > 0 else height / _HEIGHT_PER_HEAD_SIZE
    labelled_points = keypoints[~np.isnan(keypoints).any(axis=1)]
    if len(labelled_points) and not np.greater_equal(position, 0).all():
        return Person(keypoints, labelled_points.mean(axis=0), height, head_size)
    return Person(keypoints, np.array(position), height, head_size)


def parse_keypoints(annorect: np.void) -> np.ndarray:
    """Return the keypoints of an `annorect` struct. Visibility flags are not read.

    Returns:
        Shape (16, 3): x, y and score, with NaN where missing.

    Raises:
        InputError: if a keypoint id is out of range.
    """
    keypoints = np.full((len(MPII), 3), np.nan)
    # Reversed, so that the first point with a duplicate id wins.
    for point in reversed(matlab.list_structs(annorect, "annopoints", "point")):
        keypoint_id, *values = matlab.get_scalars(point, "id", "x", "y", "score")
        check_input(
            keypoint_id in range(len(MPII)),
            f"a keypoint id must be an integer in [0, 15], got {keypoint_id:g}",
        )
        keypoints[int(keypoint_id)] = values
    return keypoints


def parse_person(annorect: np.void) -> Person:
    """Return the person of an `annorect` struct, by default positioned below the head box."""
    x1, y1, x2, y2, scale = matlab.get_scalars(annorect, "x1", "y1", "x2", "y2", "scale")
    head_size = HEAD_SIZE_PER_DIAGONAL * float(np.hypot(x2 - x1, y2 - y1))
    positions = matlab.list_structs(annorect, "objpos")
    position = matlab.get_scalars(positions[0], "x", "y") if positions else [np.nan, np.nan]
    person = create_person(parse_keypoints(annorect)[:, :2], position, scale, head_size)
    if person.is_localized:
        return person
    return person._replace(position=np.array([(x1 + x2) / 2, y2 + 2 * head_size]))


def create_mpii_dataset(
    records: Sequence[MpiiImageRecord], protocol: str, path: Path, image_directory: Path | None
) -> Dataset:
    """Convert image records to a dataset.

    Args:
        records: the images. If any has no name, the dataset has no image files.
        protocol: the name of the evaluator, "mpii" or "mpii-single".
        path: the annotation file.
        image_directory: replaces the default image directories.

    Raises:
        InputError: if no member of a group has a position and a scale.
    """
    names = [record.name for record in records]
    files = locate_images(names, path, image_directory) if all(names) else [("", "")] * len(names)
    image_infos = []
    for number, (record, (name, file)) in enumerate(zip(records, files, strict=True), start=1):
        groups = _create_groups(record, path)
        image_infos.append(ImageInfo(name or number, name, file, video=record.video, groups=groups))
    people = [person for record in records for person in record.people]
    points = np.reshape([person.keypoints for person in people], (-1, len(MPII), 2))
    keypoints = np.dstack([points - COORDINATE_ORIGIN, np.full(points.shape[:2], 2.0)])
    boxes = np.reshape([_compute_mask_box(person) for person in people], (-1, 4))
    instance_counts = [len(record.people) for record in records]
    images = create_annotated_images(image_infos, instance_counts, keypoints, boxes)
    return Dataset(str(path), images, MPII, protocol=protocol)


def _create_groups(record: MpiiImageRecord, path: Path) -> tuple[Group, ...]:
    groups = []
    for members, row in record.groups:
        people = [record.people[member] for member in members]
        localized = [person for person in people if person.is_localized]
        image_label = record.name or f"entry {row}"
        check_input(localized, f"{path}: a group in {image_label} has no position or scale")
        positions = np.array([person.position for person in localized], float) - COORDINATE_ORIGIN
        bounds = (*positions.min(axis=0).tolist(), *positions.max(axis=0).tolist())
        height = float(np.mean([person.height for person in localized]))
        head_sizes = tuple(float(person.head_size) for person in people)
        groups.append(Group(tuple(members), head_sizes, bounds, height, row))
    return tuple(groups)


def _compute_mask_box(person: Person) -> np.ndarray:
    """Return the box (x, y, width, height) that masks a person without keypoints, or else NaN."""
    if person.has_keypoints:
        return np.full(4, np.nan)
    size = _MASK_SIZE_PER_HEIGHT * person.height
    return np.concatenate([person.position - COORDINATE_ORIGIN - size / 2, size])
