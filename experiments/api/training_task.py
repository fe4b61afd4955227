"""Builds the training loop's task from a recipe and its data."""

import functools
import math
from collections.abc import Callable, Generator
from typing import Any

import jax

from crnet_jax import distributed, runtime
from crnet_jax.config import ModelConfig
from crnet_jax.errors import check_input
from crnet_jax.inference.estimator import Estimator
from crnet_jax.log import logger
from crnet_jax.methods.base import create_method
from crnet_jax.models.interface import Variables
from crnet_jax.models.network import build_network
from crnet_jax.training.batch_layout import BatchLayout
from crnet_jax.training.loop import TrainingTask
from crnet_jax.training.loss import NetworkLoss
from crnet_jax.training.optimizers import create_optimizer
from crnet_jax.training.sample import Sample
from crnet_jax.training.schedule import create_schedule
from crnet_jax.training.workdir import ValidationResult
from experiments.api.dataset_prediction import predict_dataset
from experiments.api.initialization import InitialWeights, WarmStart
from experiments.api.recipe import Recipe
from experiments.api.unreadable_images import UnreadableImages
from experiments.reporting.reports import NO_POSES
from experiments.reporting.validation_images import draw_validation_images
from input_pipeline import loader
from input_pipeline.dataset import Dataset
from input_pipeline.evaluators.base import Evaluator
from input_pipeline.evaluators.registry import create_evaluator
from input_pipeline.splits import Splits
from input_pipeline.transforms.base import SampleTransform
from input_pipeline.transforms.samples import create_transform


def create_dataset_config(recipe: Recipe, dataset: Dataset) -> ModelConfig:
    """Return the config of the model that `recipe` trains on `dataset`."""
    return recipe.create_model_config(dataset.get_labelled_skeleton(), dataset.category_ids)


def create_recipe_transform(recipe: Recipe, dataset: Dataset) -> SampleTransform:
    """Return the transform that creates the training samples of `recipe` from `dataset`."""
    method = create_method(create_dataset_config(recipe, dataset))
    return create_transform(dataset, method, recipe.augmentation, recipe.targets)


def create_batch_layout(
    recipe: Recipe,
    stored_settings: dict[str, Any] | None = None,
    host_count: int | None = None,
    device_count: int | None = None,
) -> BatchLayout:
    """Return how each batch is divided, by default among the available devices.

    A resumed run keeps the batch size of its `stored_settings`.

    Raises:
        InputError: if the batch size is not divisible by the devices and micro-batches.
    """
    device_count = device_count or jax.device_count()
    host_count = host_count or distributed.get_process_count()
    default_batch_size = runtime.round_up_to_multiple(
        recipe.optimizer.reference_batch, device_count * recipe.accumulate
    )
    if stored_settings:
        default_batch_size = stored_settings["batch_size"]
    batch_size = recipe.batch_size or default_batch_size
    layout = BatchLayout(batch_size, host_count, device_count, recipe.accumulate)
    layout.check_divisibility(is_batch_size_fixed=bool(stored_settings))
    return layout


def create_training_task(
    recipe: Recipe,
    weights: InitialWeights,
    splits: Splits,
    layout: BatchLayout,
    worker_count: int | None = None,
    unreadable: UnreadableImages | None = None,
) -> TrainingTask:
    """Return the task of training `recipe` on `splits`, starting from `weights`.

    `worker_count` is the number of loader processes, by default `get_default_worker_count`.
    Unreadable images are recorded in `unreadable`, or else only logged.
    """
    transform = create_recipe_transform(recipe, splits.train)
    config = transform.method.config
    batch_size = layout.batch_size
    step_count = recipe.steps or math.ceil(recipe.epochs * len(transform.images) / batch_size)
    on_unreadable: Callable[[str], None] = logger.warning if unreadable is None else unreadable
    if worker_count is None:
        worker_count = loader.get_default_worker_count(layout.host_batch_size, recipe.input_size)

    def load_batches(step: int) -> Generator[Sample]:
        shard = runtime.get_batch_shard_index(), layout.hosts
        return loader.load_batches(
            transform, batch_size, recipe.seed, step, worker_count, on_unreadable, *shard
        )

    validate = None
    if splits.validation:
        check_input(
            recipe.best_metric == "score" or create_evaluator(splits.validation).measure_errors([]),
            f"{splits.validation.source}: its {splits.validation.protocol} protocol has no pixel "
            f"errors, so best_metric must be score, got {recipe.best_metric}",
        )
        candidates = list_decoder_candidates(config, weights.warm_start)
        validate = functools.partial(
            _validate_variables, recipe, candidates, splits.validation, layout, on_unreadable
        )
    network = build_network(config, runtime.get_compute_dtype(recipe.precision), recipe.remat)
    is_warm_start = weights.warm_start is not None
    return TrainingTask(
        initial_variables=weights.variables,
        loss=NetworkLoss(network, recipe.loss),
        optimizer=create_optimizer(recipe.optimizer, recipe.backbone),
        schedule=create_schedule(recipe.optimizer, step_count, batch_size, is_warm_start),
        step_count=step_count,
        layout=layout,
        seed=recipe.seed,
        load_batches=load_batches,
        validate=validate,
        after_save=unreadable.write if unreadable else lambda: None,
        settings=recipe.to_settings(),
    )


def list_decoder_candidates(config: ModelConfig, warm_start: WarmStart | None) -> list[ModelConfig]:
    """Return the configs to validate a run's models with. The first is the safe default.

    With heatmaps that are already trained, a new refined network at first degrades the positions.
    """
    if warm_start is None or warm_start.refined_is_trained:
        return [config]
    return list(dict.fromkeys([config.without_refinement(), config]))


def _validate_variables(
    recipe: Recipe,
    candidates: list[ModelConfig],
    dataset: Dataset,
    layout: BatchLayout,
    on_unreadable: Callable[[str], None],
    variables: Variables,
) -> ValidationResult | None:
    """Return the result of the best of `candidates` on the primary process, and None elsewhere."""
    evaluator = create_evaluator(dataset)
    validations = []
    for config in candidates:
        estimator = Estimator(config, variables, precision=recipe.precision)
        estimator.warn_at_max_people = False  # `prepare_run` compares the limit with the labels
        # A device that needs micro-batches has no memory for the default inference batch either.
        max_batch_size = layout.device_batch_size * jax.local_device_count()
        estimator.batch_size = min(estimator.batch_size, max_batch_size)
        results = predict_dataset(estimator, dataset, on_unreadable)
        if distributed.is_primary_process():
            validations.append(_score_results(evaluator, results, config, recipe))
    if not evaluator.count_predictions(results):
        logger.warning(NO_POSES)
    return max(validations, key=lambda validation: validation.to_provenance().rank, default=None)


def _score_results(
    evaluator: Evaluator, results: list[Any], config: ModelConfig, recipe: Recipe
) -> ValidationResult:
    scores = evaluator.compute_scores(results)
    ranking_error = None
    if errors := evaluator.measure_errors(results):
        scores |= errors.summarize(recipe.score_cutoff)
        metric = recipe.best_metric
        if metric == "score" and not evaluator.dataset.has_scale:  # such labels have no AP
            metric = "mean_pixel_error"
        if metric != "score":
            ranking_error = errors.compute_penalized_error(metric, recipe.score_cutoff)
    images = draw_validation_images(evaluator, results, config)
    return ValidationResult(scores, config, ranking_error, images)
