"""Benchmarks a recipe's loader, inference and training step, through the code of a real run."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.runner import Workload
from benchmarks.timing import BenchmarkResult, measure_mean_time
from crnet_jax import runtime
from crnet_jax.inference.estimator import Estimator
from crnet_jax.training.loop import TrainingTask
from crnet_jax.training.step import TrainState, TrainStep, create_train_state
from experiments.api.initialization import create_random_weights
from experiments.api.overrides import resolve_overrides
from experiments.api.recipe import Recipe
from experiments.api.training_task import (
    create_batch_layout,
    create_dataset_config,
    create_training_task,
)
from experiments.cli.arguments import parse_recipe
from input_pipeline.dataset import Dataset, read_pixels
from input_pipeline.formats.registry import open_dataset
from input_pipeline.splits import Splits


def load_recipe_with_flags(name: str, flags: Sequence[str]) -> Recipe:
    """Return the recipe `name` with the command-line `flags`, as `crnet train` would run it."""
    return resolve_overrides(parse_recipe(name, flags))


def get_batch_size(recipe: Recipe) -> int:
    """Return the recipe's batch size, by default 12 for each accelerator or 2 for each CPU."""
    if recipe.batch_size is not None:
        return recipe.batch_size
    return jax.device_count() * (12 if runtime.has_accelerator() else 2)


def benchmark_loader(
    recipe: Recipe, dataset: Dataset, min_seconds: float
) -> Iterator[BenchmarkResult]:
    """Yield the time to load one training batch, averaged over at least `min_seconds`."""
    task = _create_task(recipe, dataset)
    batch_size = task.layout.batch_size
    with closing(task.load_batches(0)) as batches:
        batch_bytes = sum(array.nbytes for array in jax.tree.leaves(next(batches)))
        name = f"loader, batch {batch_size}, {batch_bytes / batch_size / 1e6:.2f} MB per sample"
        yield measure_mean_time(name, lambda: next(batches), batch_size, min_seconds)


def benchmark_inference(
    recipe: Recipe, dataset: Dataset, min_seconds: float
) -> Iterator[BenchmarkResult]:
    """Yield the times of a forward pass, and of prediction on one file and on a list of files."""
    config = create_dataset_config(recipe, dataset)
    variables = create_random_weights(config, recipe.seed).variables
    estimator = Estimator(config, variables, precision=recipe.precision)

    height, width = config.preprocessing.input_shape
    inputs = jax.device_put(np.zeros((1, height, width, 3), np.float32))
    name = f"forward pass, {height}x{width}"
    yield measure_mean_time(name, lambda: estimator.forward(inputs), 1, min_seconds)

    image = next(image for image in dataset.images if len(image.labelled_keypoints))
    height, width, _ = read_pixels(image).shape
    boxes = None
    name = f"{width}x{height} file to poses"
    if config.requires_boxes:
        boxes = image.corners[image.is_labelled_instance]
        name = f"{width}x{height} file and {len(boxes)} boxes to poses"
    yield measure_mean_time(name, lambda: estimator(image.file, boxes), 1, min_seconds)

    image_count = 4 * estimator.batch_size
    files = [image.file] * image_count
    boxes_per_file = None if boxes is None else [boxes] * image_count
    name = f"{name}, a list of {image_count}"
    yield measure_mean_time(
        name, lambda: estimator(files, boxes_per_file), image_count, min_seconds
    )


def create_training_workload(
    recipe_name: str, recipe_flags: Sequence[str], data_path: str | Path
) -> Workload:
    """Return a workload that repeats a recipe's training step on the first batch of the data.

    It takes the recipe's name, because a worker cannot unpickle the classes of a recipe file.
    """
    runtime.enable_compilation_cache()
    recipe = load_recipe_with_flags(recipe_name, recipe_flags)
    task = _create_task(recipe, open_dataset(data_path, "train"))
    with closing(task.load_batches(0)) as batches:
        batch = next(batches)
    state = create_train_state(task.initial_variables, task.optimizer)
    return create_step_workload(task.create_train_step(runtime.create_data_mesh()), state, batch)


def create_step_workload(
    train_step: TrainStep, state: TrainState, batch: Any, metric_name: str = "loss"
) -> Workload:
    """Return a workload that updates `state` on the same `batch`, and returns `metric_name`."""
    mesh = runtime.create_data_mesh()
    state = runtime.replicate_arrays(state, mesh)
    batch = jax.device_put(batch, runtime.get_batch_sharding(mesh))
    compile_once = functools.cache(lambda: train_step.compile(state, batch))

    def run_step() -> jax.Array:
        nonlocal state
        compile_once()
        state, metrics = train_step(state, batch)
        return metrics[metric_name]

    return Workload(run_step, jax.block_until_ready)


def _create_task(recipe: Recipe, dataset: Dataset) -> TrainingTask:
    recipe = replace(recipe, batch_size=get_batch_size(recipe))
    weights = create_random_weights(create_dataset_config(recipe, dataset), recipe.seed)
    splits = Splits(dataset.select_annotated(), None)
    return create_training_task(recipe, weights, splits, create_batch_layout(recipe))
