"""The heatmap loss mask, which excludes crowds and unlabelled instances."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from crnet_jax import geometry
from crnet_jax.config import HEATMAP_STRIDE
from crnet_jax.errors import InputError, check_input
from crnet_jax.geometry import Shape
from crnet_jax.io.images import warp_image

_MIN_POLYGON_LENGTH = 6  # x and y of three vertices


def create_loss_mask(
    regions: Sequence[Any], image_shape: Shape, matrix: np.ndarray, sample_shape: Shape
) -> np.ndarray:
    """Return a sample's loss mask.

    Padding counts as background, because the network's input also has padding at inference.

    Args:
        regions: the COCO segmentations to exclude, each polygons or RLE.
        image_shape: the height and width of the image that `regions` refer to.
        matrix: (3, 3), from the image's pixels to the sample's.
        sample_shape: the sample's height H and width W.

    Returns:
        (H/4, W/4) bool, False inside `regions`.

    Raises:
        InputError: if a segmentation is invalid.
    """
    mask_shape = sample_shape[0] // HEATMAP_STRIDE, sample_shape[1] // HEATMAP_STRIDE
    if not regions:
        return np.ones(mask_shape, bool)
    to_cells = geometry.create_resize_matrix(1 / HEATMAP_STRIDE, 1 / HEATMAP_STRIDE) @ matrix
    return warp_image(255 * rasterize_regions(regions, image_shape), to_cells, mask_shape) < 128


def rasterize_regions(regions: Sequence[Any], shape: Shape) -> np.ndarray:
    """Return the union of the COCO segmentations `regions`, as uint8 zeros and ones of `shape`.

    Raises:
        InputError: if a segmentation is invalid.
    """
    from pycocotools import mask as coco_mask

    try:
        rles = [rle for region in regions for rle in _encode_region(region, shape)]
        if not rles:
            return np.zeros(shape, np.uint8)
        return np.ascontiguousarray(coco_mask.decode(coco_mask.merge(rles)))
    except (ValueError, TypeError, KeyError, OverflowError) as error:
        raise InputError(
            f"the segmentation of a crowd or an unlabelled instance is invalid: {error}"
        ) from error


def _encode_region(region: Any, shape: Shape) -> list[dict[str, Any]]:
    """Validate a segmentation, and return it as compressed RLEs.

    pycocotools does not validate its input, and can hang or run out of memory on an invalid one.
    """
    from pycocotools import mask as coco_mask

    if isinstance(region, dict):
        check_input(
            tuple(region["size"]) == shape,
            f"the RLE size must be the image's {list(shape)}, got {region['size']}",
        )
        if isinstance(region["counts"], list):
            pixel_count, run_length_sum = shape[0] * shape[1], sum(region["counts"])
            check_input(
                run_length_sum == pixel_count,
                f"the RLE counts must sum to {pixel_count} pixels, got {run_length_sum}",
            )
            return [coco_mask.frPyObjects(region, *shape)]
        return [coco_mask.encode(coco_mask.decode(region))]  # decoding validates the run lengths
    check_input(
        isinstance(region, list),
        f"expected a list of polygons or an RLE object, got {type(region).__name__}",
    )
    max_coordinate = 2 * max(shape)
    raw_polygons = region if isinstance(region[0], list) else [region]
    polygons = [
        np.nan_to_num(np.array(polygon, float)).clip(-max_coordinate, max_coordinate).tolist()
        for polygon in raw_polygons
        if len(polygon) >= _MIN_POLYGON_LENGTH
    ]
    return coco_mask.frPyObjects(polygons, *shape) if polygons else []
