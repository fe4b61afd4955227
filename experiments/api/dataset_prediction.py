"""Runs a model on the evaluation samples of a dataset."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from crnet_jax import distributed
from crnet_jax.errors import InputError
from crnet_jax.inference.estimator import Estimator
from crnet_jax.progress import track_progress
from crnet_jax.structures.poses import Poses
from crnet_jax.threads import map_in_threads
from experiments.api.box_sources import BoxSource, get_dataset_boxes
from input_pipeline.dataset import Dataset
from input_pipeline.evaluators.registry import create_evaluator


def predict_dataset(
    estimator: Estimator,
    dataset: Dataset,
    on_unreadable: Callable[[str], None] | None = None,
    boxes: BoxSource | None = None,
) -> list[Any]:
    """Return the results for the dataset's evaluator on the primary process, and [] elsewhere.

    Each process predicts on its own shard of the samples.

    Args:
        estimator: the model.
        dataset: the images.
        on_unreadable: gets the error message of each unreadable image, whose instances then count
            as missed. Without it, the error is raised.
        boxes: for a top-down model; by default, the ground truth's.
    """
    evaluator = create_evaluator(dataset)
    config = estimator.config
    samples = evaluator.samples
    errors: dict[int, str] = {}

    def read_sample(index: int) -> np.ndarray:
        try:
            return samples[index].read_pixels(config)
        except InputError as error:
            if on_unreadable is None:
                raise
            errors[index] = str(error)
            return np.zeros((1, 1, 3), np.uint8)

    if boxes is None:
        boxes = get_dataset_boxes(estimator, dataset)
    sample_boxes: Any = boxes.per_image
    if isinstance(sample_boxes, list):
        sample_boxes = distributed.get_local_shard(sample_boxes)
    indices = distributed.get_local_shard(range(len(samples)))
    stream = estimator.stream(map_in_threads(read_sample, indices), boxes=sample_boxes)
    predictions = {
        indices[position]: replace(poses, scene=None)
        for position, poses in track_progress(stream, "image", len(indices))
    }
    for index, message in errors.items():
        predictions[index] = predictions[index].select(np.empty(0, int))
        if on_unreadable:
            on_unreadable(message)

    for shard in distributed.gather_to_primary(predictions, dict[int, Poses]):
        predictions |= shard
    if not distributed.is_primary_process():
        return []
    poses = [
        sample.to_image_coordinates(predictions[i], config) for i, sample in enumerate(samples)
    ]
    return evaluator.create_results(poses, config.category_id)
