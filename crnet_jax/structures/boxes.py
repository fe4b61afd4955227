"""Bounding boxes of instances, and the crops around them that a top-down network takes as input.

Inside the library, a box is a row of left, top, right, bottom and score.
"""

from typing import Any, Literal

import numpy as np

from crnet_jax import geometry
from crnet_jax.config import CropPreprocessing
from crnet_jax.errors import InputError, check_input
from crnet_jax.geometry import Shape

BoxFormat = Literal["xyxy", "xywh"]

WHOLE_IMAGE = "whole-image"
"""The `boxes` value that selects one box covering each image or frame, whatever its shape."""

MAX_BOXES = 2000
"""The maximum number of boxes per image. Detectors return up to 300."""

_MAX_COORDINATE = 1e7  # pixels; float32 has no sub-pixel precision at this magnitude
_MAX_NORMALIZED_COORDINATE = 1.5  # above 1, because a box may extend past the image


def parse_boxes(raw_boxes: Any, box_format: BoxFormat = "xyxy") -> np.ndarray:
    """Validate a user's boxes, and convert them to the library's format.

    Args:
        raw_boxes: an array-like of shape (N, 4), (N, 5) with scores, or a single such row.
        box_format: "xyxy" for left, top, right and bottom, or "xywh" for COCO's format.

    Returns:
        (N, 5) left, top, right, bottom and score. The default score is 1.

    Raises:
        InputError: if `box_format` or the shape is invalid, there are more than `MAX_BOXES` boxes,
            or a box has a non-finite or huge value, a negative size, or a score outside [0, 1].
    """
    check_input(
        box_format in ("xyxy", "xywh"), f'box_format must be "xyxy" or "xywh", got {box_format!r}'
    )
    try:
        rows = np.atleast_2d(np.asarray(raw_boxes, float))
    except (TypeError, ValueError) as error:
        raise InputError(f"boxes must be rows of 4 or 5 numbers: {error}") from error
    if rows.size == 0:
        return np.empty((0, 5))
    check_input(
        rows.ndim == 2 and rows.shape[1] in (4, 5),
        f"boxes must have shape (N, 4), or (N, 5) with scores, got {np.shape(raw_boxes)}",
    )
    check_input(
        len(rows) <= MAX_BOXES,
        f"got {len(rows)} boxes, which exceeds the limit of {MAX_BOXES} per image",
    )

    def check_rows(is_valid: np.ndarray, requirement: str, hint: str = "") -> None:
        if not is_valid.all():
            index = is_valid.argmin()
            raise InputError(f"{requirement}, got {rows[index].tolist()} at index {index}{hint}")

    boxes = np.ones((len(rows), 5))
    boxes[:, : rows.shape[1]] = rows
    check_rows(
        (np.abs(boxes) < _MAX_COORDINATE).all(axis=1),
        f"boxes must be finite numbers with magnitude below {_MAX_COORDINATE:,.0f}",
    )
    if box_format == "xywh":
        boxes[:, 2:4] += boxes[:, :2]
    check_rows(
        (boxes[:, 2:4] >= boxes[:, :2]).all(axis=1),
        "a box has a negative width or height",
        hint='; for boxes in COCO format, pass box_format="xywh"' if box_format == "xyxy" else "",
    )
    check_rows((boxes[:, 4] >= 0) & (boxes[:, 4] <= 1), "the score of a box must be in [0, 1]")
    return boxes


def check_pixel_units(boxes: np.ndarray, image_shape: Shape) -> None:
    """Raise `InputError` if the (N, 5) `boxes` appear to be normalized by the image size.

    The check skips images with a side of 12 pixels or less, where such small boxes are plausible.
    """
    if len(boxes) == 0 or min(image_shape) <= 8 * _MAX_NORMALIZED_COORDINATE:
        return
    max_coordinate = np.abs(boxes[:, :4]).max()
    if 0 < max_coordinate <= _MAX_NORMALIZED_COORDINATE:
        raise InputError(
            "boxes must be in pixels, but they appear to be fractions of the image size: "
            f"the largest coordinate is {max_coordinate:g}"
        )


def intersects_image(boxes: np.ndarray, image_shape: Shape) -> np.ndarray:
    """Return an (N,) bool mask of the (N, 5) `boxes` that overlap an image of `image_shape`."""
    height, width = image_shape
    return (boxes[:, 2:4].min(axis=1) >= 0) & (boxes[:, 0] <= width) & (boxes[:, 1] <= height)


def enclose_keypoints(keypoints: np.ndarray, is_included: np.ndarray) -> np.ndarray:
    """Return the boxes (N, 4) around those of `keypoints` (N, K, 2) where `is_included` (N, K)."""
    top_left = keypoints.min(axis=1, where=is_included[..., None], initial=np.inf)
    bottom_right = keypoints.max(axis=1, where=is_included[..., None], initial=-np.inf)
    return np.hstack([top_left, bottom_right])


def compute_crop_matrix(
    box: np.ndarray,
    preprocessing: CropPreprocessing,
    scale: float = 1,
    degrees: float = 0,
    is_flipped: bool = False,
) -> np.ndarray:
    """Compute the transform from image coordinates to the coordinates of the crop around a box.

    Args:
        box: (4,) or (5,), starting with left, top, right and bottom.
        preprocessing: gives the shape of the crop and the margin around the box.
        scale: enlarges the cropped region about the center of the box.
        degrees: the clockwise rotation.
        is_flipped: whether to flip the crop horizontally.

    Returns:
        The (3, 3) transform.
    """
    center, zoom = compute_crop_center_and_zoom(box, preprocessing, scale)
    return geometry.create_similarity_matrix(
        center, preprocessing.input_shape, zoom, degrees, is_flipped
    )


def compute_crop_center_and_zoom(
    box: Any, preprocessing: CropPreprocessing, scale: float = 1
) -> tuple[Any, Any]:
    """Compute the center and zoom of the smallest crop that contains a box and its margin.

    Args:
        box: a (4,) or (5,) NumPy or JAX array, starting with left, top, right and bottom.
        preprocessing: gives the shape of the crop and the margin around the box.
        scale: enlarges the cropped region about the center of the box.

    Returns:
        The center in image coordinates, and the zoom in crop pixels per image pixel, both (2,).
    """
    center = (box[:2] + box[2:4]) / 2
    region_size = (box[2:4] - box[:2]).clip(min=1) * preprocessing.margin * scale
    zoom = (np.array(preprocessing.input_shape[::-1]) / region_size).min()
    return center, zoom * np.array(preprocessing.zoom_correction)
