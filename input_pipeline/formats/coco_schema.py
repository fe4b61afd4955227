"""The fields that are read from a COCO annotation file."""

import contextlib
import math
from typing import Any

import msgspec
import numpy as np

from crnet_jax.structures.annotations import ImageId
from crnet_jax.structures.skeleton import Skeleton
from crnet_jax.structures.wholebody import PARTS

# `compact_annotation` adds this key. The space avoids a collision with a key of the file.
_PARTS_KEY = "wholebody parts"


class CocoImage(msgspec.Struct, gc=False):
    """An entry of `images`."""

    id: ImageId
    file_name: str
    width: int | None = None
    height: int | None = None
    video_id: ImageId | None = None
    # PoseTrack's fields. Each inner list holds the coordinates of one polygon.
    vid_id: ImageId | None = None
    is_labeled: bool | None = None
    ignore_regions_x: list[list[float] | float] | None = None
    ignore_regions_y: list[list[float] | float] | None = None


class CocoCategory(msgspec.Struct):
    """An entry of `categories`."""

    id: int
    keypoints: list[str | int] | None = None
    skeleton: list[tuple[int, int]] | None = None
    sigmas: list[float] | None = None
    flip_idx: list[int] | None = None

    def has_keypoints_of(self, skeleton: Skeleton) -> bool:
        """Return whether the category declares the same keypoints as `skeleton`."""
        return skeleton.has_same_keypoints([str(name) for name in self.keypoints or ()])


class CocoAnnotation(msgspec.Struct, gc=False):
    """An entry of `annotations`, after `compact_annotation`."""

    image_id: ImageId
    id: ImageId | None = None
    category_id: int | None = None
    keypoints: Any = None  # a flat array, or the raw value if that is not a list of numbers
    parts: dict[str, Any] | None = msgspec.field(default=None, name=_PARTS_KEY)
    bbox: tuple[float, ...] | None = None
    area: float | None = None
    iscrowd: bool | float | None = None
    segmentation: Any = None  # JSON-encoded bytes


class CocoFile(msgspec.Struct):
    """The top-level object of an annotation file."""

    images: list[CocoImage]
    annotations: list[CocoAnnotation] = []
    categories: list[CocoCategory] = []


def compact_annotation(entry: dict[str, Any]) -> dict[str, Any]:
    """Convert an annotation's number lists to arrays and bytes, in place, and return it.

    This is the JSON parser's `object_hook`, because a large file's numbers would exhaust memory
    as Python objects. Objects other than annotations are returned unchanged.
    """
    if "image_id" not in entry:
        return entry
    is_labelled = False
    if isinstance(values := entry.get("keypoints"), list):
        entry["keypoints"] = _to_array(values) if values else None
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            is_labelled = math.isfinite(sum(values)) and max(values[2::3]) > 0
    if parts := {field: _to_array(entry.pop(field)) for field in PARTS if entry.get(field)}:
        entry[_PARTS_KEY] = parts
    # Only instances that are masked out of the loss need their segmentation.
    segmentation = entry.pop("segmentation", None)
    if segmentation and (entry.get("iscrowd") or not is_labelled):
        entry["segmentation"] = msgspec.json.encode(segmentation)
    return entry


def _to_array(values: Any) -> Any:
    """Return a flat float array, or `values` unchanged for validation to report."""
    try:
        return np.array(values, float).ravel()
    except TypeError, ValueError, OverflowError:
        return values
