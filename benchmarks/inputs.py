"""Seeded synthetic inputs, which are identical in every process."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from crnet_jax import geometry
from crnet_jax.io.files import write_json
from crnet_jax.io.images import write_image
from crnet_jax.structures.known_skeletons import COCO
from crnet_jax.threads import map_in_threads
from input_pipeline.synthetic.stick_figures import IMAGE_SIZE, generate_sample, get_annotation_path

KEYPOINT_COUNT = len(COCO)
FLIP_INDICES = [] if COCO.mirror is None else list(COCO.mirror)
MIXED_SHAPES = (480, 640), (427, 640), (640, 480), (612, 612), (720, 1280), (500, 333), (1200, 1600)

_SIGMA = 2  # in heatmap cells, as in HigherHRNet's training
_HIDDEN_FRACTION = 0.2
_HIDDEN_SCORE = 0.05
_MIN_VISIBLE_SCORE = 0.3


def generate_crowd_outputs(
    instance_count: int, input_size: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return ideal HigherHRNet outputs for an image of a crowd and for its horizontal flip.

    The instances are on a grid, 20% of the keypoints are hidden, and instance n has the tag
    3 (n + 1).

    Returns:
        The stride-4 heatmaps, the stride-2 heatmaps and the stride-4 tags, each (2, H, W, K).
    """
    rng = np.random.default_rng(instance_count)
    column_count = int(np.ceil(instance_count**0.5))
    grid_cells = np.stack(np.divmod(np.arange(instance_count), column_count), axis=-1)[:, None]
    cell_offsets = rng.uniform(0.2, 0.8, (instance_count, KEYPOINT_COUNT, 2))
    keypoints = (grid_cells + cell_offsets) * input_size / column_count
    # At a peak midway between two pixels, the peers would detect two instances.
    keypoints = keypoints // 2 * 2 + 0.9
    is_hidden = rng.random((instance_count, KEYPOINT_COUNT)) < _HIDDEN_FRACTION
    # The peers can split an instance if another one's first keypoint is later in grouping order.
    is_hidden[:, 0] = False
    scores = np.where(is_hidden, _HIDDEN_SCORE, np.linspace(0.9, 0.7, instance_count)[:, None])

    def render_gaussians(stride: int) -> np.ndarray:
        """Return the heatmaps of each instance, (N, H, W, K)."""
        offsets = np.arange(input_size // stride) - geometry.to_cells(keypoints, stride)[..., None]
        x, y = np.exp(-0.5 * (offsets / _SIGMA) ** 2).astype(np.float32).transpose(2, 0, 3, 1)
        return y[:, :, None] * x[:, None] * scores[:, None, None].astype(np.float32)

    def stack_views(maps: np.ndarray) -> np.ndarray:
        return np.stack([maps, maps[:, ::-1][..., FLIP_INDICES]]).astype(np.float32)

    instance_heatmaps = render_gaussians(stride=4)
    coarse = instance_heatmaps.max(axis=0)
    fine = render_gaussians(stride=2).max(axis=0)
    tags = np.where(coarse > 0.001, 3 * (instance_heatmaps.argmax(axis=0) + 1), 0)
    return stack_views(coarse), stack_views(fine), stack_views(tags)


def mask_hidden_keypoints(keypoints: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return `keypoints` (N, K, 2) with zeros where `scores` (N, K) are those of hidden ones."""
    return keypoints * (scores > _MIN_VISIBLE_SCORE)[..., None]


def write_synthetic_dataset(
    directory: Path, image_count: int, shapes: Sequence[geometry.Shape]
) -> list[Path]:
    """Write a COCO-style val split of stick figures, with noise like a photograph's.

    Args:
        directory: the dataset's root.
        image_count: the number of JPEG files.
        shapes: the heights and widths, which the images cycle through.

    Returns:
        The paths of the images.
    """

    def write_sample(index: int) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        rng = np.random.default_rng(index)
        height, width = shapes[index % len(shapes)]
        pixels, annotations = generate_sample(rng)
        noise = rng.integers(0, 2, pixels.shape, np.uint8) * (pixels < 240) * 12
        file_name = f"{index}.jpg"
        write_image(directory / "val" / file_name, cv2.resize(pixels + noise, (width, height)))
        scale = np.array([width, height]) / IMAGE_SIZE
        keypoint_scale = np.tile([*scale, 1], KEYPOINT_COUNT)
        for annotation in annotations:
            annotation["keypoints"] = (annotation["keypoints"] * keypoint_scale).tolist()
            annotation["bbox"] = (annotation["bbox"] * np.tile(scale, 2)).tolist()
            annotation["area"] *= float(scale.prod())
            annotation["image_id"] = index
        return {"id": index, "file_name": file_name, "width": width, "height": height}, annotations

    images, annotations_by_image = zip(
        *map_in_threads(write_sample, range(image_count)), strict=True
    )
    numbered_annotations = enumerate(chain.from_iterable(annotations_by_image), start=1)
    content = {
        "images": images,
        "annotations": [{"id": id_, **annotation} for id_, annotation in numbered_annotations],
        "categories": [{"id": 1, "name": "person", "keypoints": COCO.names}],
    }
    write_json(get_annotation_path(directory, "val"), content)
    return [directory / "val" / image["file_name"] for image in images]
