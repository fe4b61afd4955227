"""Assembles a format's instance arrays into annotated images."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from crnet_jax.errors import check_input
from crnet_jax.evaluation.oks import estimate_areas
from crnet_jax.geometry import Shape
from crnet_jax.io.images import ImageFile
from crnet_jax.structures.annotations import AnnotatedImage, Group, ImageId

# The plausible range of a labelled instance's area, relative to its box.
_MIN_AREA_PER_BOX_AREA = 1e-3
_MAX_AREA_PER_SQUARED_SIDE = 4


class ImageInfo(NamedTuple):
    """The fields of an `AnnotatedImage` other than its instances.

    Attributes:
        id: a number or a string that is unique in the split, such as the file name. Results
            files refer to it, and it is part of the dataset's fingerprint, so it should not
            depend on the dataset's location.
        file_name: the name relative to the image directory, with forward slashes. It appears in
            reports, and predictions are matched to images by it.
        file: the image's path as a `str` (not a `Path`), or a `StoredImage` that reads it from a
            container. `image_files.locate_images` resolves names to paths.
        shape: the (height, width) that the annotations assume, if they state it. An image with
            another size after EXIF rotation is then rejected.
        video: the id of the video that the image is a frame of. A held-out validation split keeps
            the frames of a video together.
        groups: MPII's groups of instances. If empty, the whole image is one sample.
        ignore_polygons: unlabelled regions, each as (x1, y1, x2, y2, ...) in pixels. They are
            masked in training and ignored in scoring.
    """

    id: ImageId
    file_name: str
    file: ImageFile
    shape: Shape | None = None
    video: str | None = None
    groups: tuple[Group, ...] = ()
    ignore_polygons: tuple[tuple[float, ...], ...] = ()


def create_annotated_images(
    image_infos: Sequence[ImageInfo],
    instance_counts: Sequence[int],
    keypoints: np.ndarray,
    boxes: np.ndarray | None = None,
    category_ids: np.ndarray | int = 1,
    areas: np.ndarray | float = np.nan,
    is_crowd: np.ndarray | bool = False,
    segmentations: Sequence[bytes | None] | None = None,
) -> tuple[AnnotatedImage, ...]:
    """Distribute a split's M instances over its images, and estimate missing boxes and areas.

    Instances are in image order: the first `instance_counts[0]` rows belong to the first image,
    and so on. Crowds and instances without a labelled keypoint are masked out of the loss.

    Args:
        image_infos: the images of the split.
        instance_counts: the number of instances in each image, which may be 0. They sum to M.
        keypoints: shape (M, K, 3): x and y in 0-based pixels, and a visibility flag that is above
            0 where the keypoint is labelled. A keypoint with NaN or infinity is set to zeros, in
            place, and so is unlabelled.
        boxes: shape (M, 4): x, y, width and height in pixels. A row with NaN is set to zeros, in
            place. A missing box, or one of at most one pixel, is replaced with the bounding box
            of the labelled keypoints.
        category_ids: shape (M,), or one id for all. `Dataset.category_ids` must list them.
        areas: shape (M,), or one value for all: the area for OKS, in square pixels. NaN or an
            implausible value is replaced with an estimate from the box.
        is_crowd: shape (M,), or one flag for all.
        segmentations: each instance's JSON-encoded COCO segmentation, or None. A masked instance
            without one is masked by its box.

    Returns:
        One image for each of `image_infos`, for `Dataset.images`.

    Raises:
        InputError: if the shapes of `keypoints` or `boxes` disagree with `instance_counts`.
    """
    total_count = sum(instance_counts)
    keypoints = np.asarray(keypoints, float)
    boxes = np.zeros((total_count, 4)) if boxes is None else np.asarray(boxes, float)
    check_input(
        len(instance_counts) == len(image_infos),
        f"instance_counts must have one value for each of the {len(image_infos)} images, "
        f"got {len(instance_counts)}",
    )
    check_input(
        keypoints.ndim == 3 and keypoints.shape[::2] == (total_count, 3),
        f"keypoints must have shape ({total_count}, K, 3), got {keypoints.shape}",
    )
    check_input(
        boxes.shape == (total_count, 4),
        f"boxes must have shape ({total_count}, 4), got {boxes.shape}",
    )

    keypoints[~np.isfinite(keypoints).all(axis=2)] = 0
    boxes[np.isnan(boxes).any(axis=1)] = 0
    boxes, areas = repair_scales(keypoints, boxes, np.full(total_count, areas, float))
    crowd_flags = np.full(total_count, is_crowd, bool)
    category_ids = np.full(total_count, category_ids)
    has_labels = (keypoints[..., 2] > 0).any(axis=1)
    is_masked = (crowd_flags | ~has_labels).tolist()

    def encode_region(row: int) -> bytes:
        if segmentations and (segmentation := segmentations[row]):
            return segmentation
        return _encode_box_polygon(boxes[row])

    images = []
    start = 0
    for image_info, instance_count in zip(image_infos, instance_counts, strict=True):
        stop = start + instance_count
        regions = [encode_region(row) for row in range(start, stop) if is_masked[row]]
        regions += [msgspec.json.encode([polygon]) for polygon in image_info.ignore_polygons]
        image = AnnotatedImage(
            **image_info._asdict(),
            keypoints=keypoints[start:stop],
            boxes=boxes[start:stop],
            areas=areas[start:stop],
            is_crowd=crowd_flags[start:stop],
            category_ids=category_ids[start:stop],
            packed_regions=tuple(regions),
        )
        images.append(image)
        start = stop
    return tuple(images)


def repair_scales(
    keypoints: np.ndarray, boxes: np.ndarray, areas: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Estimate missing and placeholder boxes and areas.

    A labelled instance's box of at most one pixel is replaced with the bounding box of its
    keypoints. Its area is a placeholder if it is at most 1, or implausible for the box.

    Args:
        keypoints: shape (M, K, 3).
        boxes: shape (M, 4): x, y, width and height.
        areas: shape (M,), with NaN where missing.

    Returns:
        Repaired copies of `boxes` and `areas`.
    """
    is_labelled = keypoints[..., 2] > 0
    has_labels = is_labelled.any(axis=1)
    has_box = boxes[:, 2:].max(axis=1) > 1
    boxes = boxes.copy()
    if (needs_box := has_labels & ~has_box).any():
        points = np.where(is_labelled[needs_box, :, None], keypoints[needs_box, :, :2], np.nan)
        top_left, bottom_right = np.nanmin(points, axis=1), np.nanmax(points, axis=1)
        boxes[needs_box] = np.hstack([top_left, bottom_right - top_left])
    sizes = boxes[:, 2:]
    is_too_small = areas <= np.maximum(1, _MIN_AREA_PER_BOX_AREA * sizes.prod(axis=1))
    is_too_large = has_box & (areas > _MAX_AREA_PER_SQUARED_SIDE * sizes.max(axis=1) ** 2)
    is_valid = np.isfinite(areas) & (areas > 0) & ~(has_labels & (is_too_small | is_too_large))
    return boxes, np.where(is_valid, areas, estimate_areas(sizes))


def _encode_box_polygon(box: np.ndarray) -> bytes:
    x, y, width, height = box.tolist()
    return msgspec.json.encode([[x, y, x + width, y, x + width, y + height, x, y + height]])
