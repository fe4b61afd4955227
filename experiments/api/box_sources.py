"""Selects the input boxes of a top-down model, and describes their origin for reports."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from crnet_jax.errors import check_input
from crnet_jax.inference.estimator import Estimator
from crnet_jax.log import logger
from crnet_jax.structures.boxes import WHOLE_IMAGE
from input_pipeline.dataset import Dataset
from input_pipeline.evaluators.registry import create_evaluator
from input_pipeline.formats.box_files import BoxFileReader

GROUND_TRUTH = "ground-truth boxes"


class BoxSource(NamedTuple):
    """The boxes to pass to an estimator."""

    origin: str | None = None
    """A description for reports. None for a model that takes no boxes."""
    per_image: list[np.ndarray] | str | None = None
    """Each image's boxes, or `WHOLE_IMAGE`. None if the estimator needs none, or detects them."""


_WHOLE_IMAGE_BOXES = BoxSource("each whole image as its box", WHOLE_IMAGE)


def get_dataset_boxes(
    estimator: Estimator, dataset: Dataset, boxes: str | None = None, detect: bool = False
) -> BoxSource:
    """Return the boxes of each evaluation sample of `dataset`.

    Args:
        estimator: the model that takes the boxes.
        dataset: the split to predict on.
        boxes: a COCO detections file or `WHOLE_IMAGE`. None: the ground-truth boxes.
        detect: use the estimator's detector instead.

    Raises:
        InputError: if `boxes` is invalid or cannot be used, or if there are no ground-truth boxes.
    """
    if detect or not estimator.config.requires_boxes:
        return _get_estimator_boxes(estimator, boxes)
    samples = create_evaluator(dataset).samples
    if boxes == WHOLE_IMAGE:
        return _WHOLE_IMAGE_BOXES
    if boxes is not None:
        reader = BoxFileReader(Path(boxes), dataset.category_ids or [estimator.config.category_id])
        image_boxes = dict(zip(dataset.images, reader.get_image_boxes(dataset.images), strict=True))
        return _create_file_source(boxes, [image_boxes[sample.image] for sample in samples])
    check_input(
        dataset.instance_count,
        f"{dataset.source} has no labels to take boxes from; pass --boxes FILE or --detector NAME",
    )
    return BoxSource(GROUND_TRUTH, [sample.ground_truth_boxes for sample in samples])


def get_file_boxes(
    estimator: Estimator, paths: Sequence[Path], boxes: str | None = None, detect: bool = False
) -> BoxSource:
    """Return the boxes of each image file in `paths`.

    Args:
        estimator: the model that takes the boxes.
        paths: the images to predict on.
        boxes: a COCO detections file or `WHOLE_IMAGE`. None: the estimator's detector.
        detect: whether the user asked for a detector, which excludes `boxes`.

    Raises:
        InputError: if `boxes` is invalid or cannot be used.
    """
    config = estimator.config
    if detect or boxes is None or not config.requires_boxes:
        return _get_estimator_boxes(estimator, boxes)
    if boxes == WHOLE_IMAGE:
        return _WHOLE_IMAGE_BOXES
    # A model that does not list its categories takes all those that have its keypoints.
    skeleton = None if config.category_ids else config.skeleton
    reader = BoxFileReader(Path(boxes), config.category_ids or [config.category_id], skeleton)
    return _create_file_source(boxes, reader.get_file_boxes(paths))


def _create_file_source(file_name: str, per_image: list[np.ndarray]) -> BoxSource:
    if empty_image_count := sum(len(boxes) == 0 for boxes in per_image):
        logger.warning(f"{file_name} has no box for {empty_image_count} of {len(per_image)} images")
    return BoxSource(f"the boxes of {file_name}", per_image)


def _get_estimator_boxes(estimator: Estimator, boxes: str | None) -> BoxSource:
    """Return the source for an estimator that locates the instances itself."""
    if estimator.detector is None:
        check_input(
            boxes is None, f"a {estimator.config.system} model takes no --boxes, got {boxes}"
        )
        return BoxSource()
    check_input(
        boxes is None,
        f"boxes come from --boxes or from a detector, not from both; got {boxes} and "
        f"{estimator.detector}",
    )
    return BoxSource(f"the boxes of {estimator.detector}")
