"""Trains a recipe on a dataset, or resumes its run."""

import functools
import math
import os
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import jax
import msgspec

from crnet_jax import distributed, runtime
from crnet_jax.config import ModelConfig
from crnet_jax.errors import InputError, check_input
from crnet_jax.evaluation.messages import describe_sigmas
from crnet_jax.inference.estimator import Estimator
from crnet_jax.inference.loading import load
from crnet_jax.io.config_json import decode_config, encode_config
from crnet_jax.io.files import AnyPath, parse_path, write_json
from crnet_jax.log import logger
from crnet_jax.methods.base import create_method
from crnet_jax.structures.known_skeletons import COCO, is_human
from crnet_jax.training.callbacks import Callback
from crnet_jax.training.diagnosis import DiagnosisCallback
from crnet_jax.training.loop import TrainingTask, run_training_loop
from crnet_jax.training.step_timing import measure_step_seconds
from crnet_jax.training.workdir import open_workdir, read_resumable_settings
from experiments.api.box_sources import GROUND_TRUTH
from experiments.api.initialization import (
    WarmStart,
    apply_init_shape,
    create_random_weights,
    get_initial_weights,
)
from experiments.api.overrides import apply_derived_settings, format_setting, resolve_overrides
from experiments.api.recipe import Recipe
from experiments.api.recipe_loading import RecipeSource, load_recipe
from experiments.api.run_identity import describe_data, is_legacy_run, open_legacy_splits
from experiments.api.training_images import create_image_record, write_image_record
from experiments.api.training_task import (
    create_batch_layout,
    create_dataset_config,
    create_training_task,
    list_decoder_candidates,
)
from experiments.api.unreadable_images import UnreadableImages
from input_pipeline.evaluators.registry import create_evaluator
from input_pipeline.holdout import HELD_OUT_IDS_FILE
from input_pipeline.splits import Splits, check_local_images, open_splits

type PathArgument = str | os.PathLike[str]
type Paths = PathArgument | Sequence[PathArgument] | None


def train(
    recipe: RecipeSource,
    data: Paths,
    workdir: PathArgument,
    *,
    val_data: Paths = (),
    images: Paths = (),
    val_images: Paths = (),
    sigmas: Sequence[float] | None = None,
    callbacks: Sequence[Callback] = (),
    workers: int | None = None,
    stop_at: int | None = None,
    allow_unreadable: bool = False,
    profile: bool = False,
) -> Estimator:
    """Train `recipe` on `data`, or resume the run in `workdir`.

    Args:
        recipe: a recipe, or anything that `load_recipe` takes.
        data: one dataset or several, each a directory or an annotation file.
        workdir: the run's directory, on disk or on gs://.
        val_data: the validation datasets, or "none". By default, each dataset's val split, or else
            a held-out fraction of it.
        images: the image directory of all datasets or of each, if not in the default location.
        val_images: as `images`, for validation.
        sigmas: OKS sigmas, one for all keypoints or one for each, in place of the data's.
        callbacks: notified of the run's metrics and validation images.
        workers: the number of loader processes; 0 uses threads. By default, 0 on a CPU, and
            otherwise as many as the host's cores and shared memory allow.
        stop_at: a step to save and stop at, before the recipe's last.
        allow_unreadable: start even if images are missing or corrupt, and train without them.
        profile: write a JAX trace of five steps into the logs.

    Returns:
        The model with the best validation score, or the last model if there was no validation.

    Raises:
        InputError: for invalid data or settings, or if `workdir` holds a different run.
    """
    check_input(workers is None or workers >= 0, f"workers must be at least 0, got {workers}")
    check_input(stop_at is None or stop_at >= 1, f"stop_at must be at least 1, got {stop_at}")
    workdir_path = parse_path(workdir)
    resolved_recipe, splits = prepare_run(
        load_recipe(recipe), data, workdir_path, val_data, images, val_images, sigmas
    )
    run_training(
        resolved_recipe,
        splits,
        workdir_path,
        workers,
        stop_at,
        allow_unreadable,
        profile,
        callbacks,
    )
    return _load_trained_model(workdir_path)


def prepare_run(
    recipe: Recipe,
    data: Paths,
    workdir: AnyPath | None,
    val_data: Paths = (),
    images: Paths = (),
    val_images: Paths = (),
    sigmas: Sequence[float] | None = None,
) -> tuple[Recipe, Splits]:
    """Open the data, and give `recipe` the defaults that the data and its `init` imply.

    The arguments are those of `train`.
    """
    check_input(data, f"data must name at least one dataset, got {data!r}")
    stored_settings = _read_stored_settings(workdir)
    if stored_settings:
        recipe = recipe.select_stored_recipe(stored_settings).with_stored_defaults(stored_settings)
    sigmas = None if sigmas is None else list(map(float, sigmas))
    open_data = functools.partial(
        open_splits,
        _list_paths(data),
        _list_paths(val_data),
        list(map(Path, _list_paths(images))),
        list(map(Path, _list_paths(val_images))),
        sigmas,
    )
    if stored_settings and is_legacy_run(stored_settings):
        # Instance caps and `resolve_overrides` could change the settings that it started with.
        splits = open_legacy_splits(open_data, stored_settings, sigmas)
        return apply_init_shape(recipe, stored_settings), splits

    splits = open_data()
    recipe = apply_derived_settings(recipe, splits, stored_settings)
    instance_count = splits.max_instance_count
    recipe = resolve_overrides(
        apply_init_shape(recipe.with_instance_caps(instance_count), stored_settings)
    )
    max_instances = recipe.create_model_config(COCO).decoder.max_people
    if max_instances < instance_count:
        logger.warning(
            f"an image has {instance_count} instances, "
            f"but the model will predict at most {max_instances}"
        )
    if "every.validate" in recipe.overridden_names and splits.validation is None:
        logger.warning("--every.validate has no effect, because there is no validation data")
    return recipe, splits


def run_training(
    recipe: Recipe,
    splits: Splits,
    workdir_path: AnyPath,
    workers: int | None = None,
    stop_at: int | None = None,
    allow_unreadable: bool = False,
    profile: bool = False,
    callbacks: Sequence[Callback] = (),
) -> None:
    """Train `recipe` on `splits` in `workdir_path`, without the defaults of `prepare_run`.

    The other arguments and the errors are those of `train`.
    """
    runtime.enable_compilation_cache()
    config = create_dataset_config(recipe, splits.train)
    _check_config_round_trip(config)
    data_settings = describe_data(splits)
    distributed.check_same_settings(
        recipe.to_settings() | data_settings | {"workdir": str(workdir_path), "stop_at": stop_at}
    )
    stored_settings = _read_stored_settings(workdir_path)
    layout = create_batch_layout(recipe, stored_settings)
    if not allow_unreadable:
        for dataset in filter(None, (splits.train, splits.validation)):
            check_local_images(dataset, "--allow-unreadable trains without them")
    distributed.wait_at_barrier()

    weights = get_initial_weights(recipe, config, stored_settings)
    warm_start = weights.warm_start
    recipe = replace(recipe, batch_size=layout.batch_size)
    recipe = recipe.resolve_defaults(warm_start.sigma if warm_start else None)
    candidates = list_decoder_candidates(create_dataset_config(recipe, splits.train), warm_start)
    create_task = functools.partial(
        create_training_task,
        weights=weights,
        splits=splits,
        layout=layout,
        worker_count=workers,
        unreadable=UnreadableImages(workdir_path),
    )
    task = create_task(recipe)
    if recipe.max_minutes:
        recipe = replace(recipe, steps=_limit_steps(task, recipe.max_minutes, stored_settings))
        task = create_task(recipe)
    settings = recipe.get_immutable_settings() | data_settings
    settings["warm_start"] = asdict(warm_start) if warm_start else None

    is_resuming = stored_settings is not None
    defaults = recipe.get_original_defaults()
    image_record = create_image_record(splits, workdir_path, recipe.init, is_resuming)
    workdir_context = open_workdir(
        workdir_path, candidates[0], settings, defaults, recipe.keep_checkpoints, is_resuming
    )
    with workdir_context if distributed.is_primary_process() else nullcontext() as workdir:
        if workdir:
            write_image_record(workdir_path, image_record)
            if splits.validation and splits.is_held_out:
                held_out_ids = [image.id for image in splits.validation.images]
                write_json(workdir_path / HELD_OUT_IDS_FILE, held_out_ids)
        _log_run_summary(task, splits, candidates, warm_start)
        diagnosis = DiagnosisCallback(create_method(config), task.step_count, layout.batch_size)
        run_training_loop(task, workdir, recipe.every, stop_at, profile, [diagnosis, *callbacks])


def _limit_steps(
    task: TrainingTask, max_minutes: float, stored_settings: dict[str, Any] | None
) -> int:
    """Return the steps of `task` that fit in `max_minutes`. A resumed run keeps its own."""
    if stored_settings:
        return min(stored_settings["steps"] or task.step_count, task.step_count)
    logger.info("compiling and timing the training step")
    local_step_seconds = measure_step_seconds(task)
    step_seconds = distributed.broadcast_from_primary(lambda: local_step_seconds, float)
    step_count = min(math.ceil(60 * max_minutes / step_seconds), task.step_count)
    logger.info(
        f"{format_setting('steps', step_count)}: a step takes {step_seconds:.3g} s, and "
        f"--max-minutes is {max_minutes:g}"
    )
    return step_count


def _list_paths(paths: Paths) -> list[str]:
    if paths is None:
        return []
    if isinstance(paths, str | os.PathLike):
        return [os.fspath(paths)]
    return [os.fspath(path) for path in paths]


def _read_stored_settings(workdir: AnyPath | None) -> dict[str, Any] | None:
    if workdir is None:
        return None
    return distributed.broadcast_from_primary(lambda: read_resumable_settings(workdir), dict | None)


def _check_config_round_trip(config: ModelConfig) -> None:
    """Fail before training if a user's config could not be saved, or would load differently."""
    label = f"the config of {type(config.backbone).__name__}"
    try:
        content = msgspec.json.decode(msgspec.json.encode(encode_config(config)))
    except TypeError as error:
        raise InputError(f"{label} cannot be saved as JSON: {error}") from error
    backbone = decode_config(content, label).backbone
    check_input(
        asdict(backbone) == asdict(config.backbone),
        f"{label} is {config.backbone}, but would be loaded as {backbone}; check its fields' types",
    )


def _load_trained_model(workdir: AnyPath) -> Estimator:
    """Return the run's model on every process, though only the primary one reads `workdir`."""
    if distributed.get_process_count() == 1:
        return load(workdir)
    primary = load(workdir) if distributed.is_primary_process() else None
    content = distributed.broadcast_from_primary(
        lambda: encode_config(primary.config) if primary else None, dict
    )
    config = decode_config(content, workdir)
    variables = primary.variables if primary else create_random_weights(config, 0).variables
    variables = distributed.broadcast_arrays(jax.device_get(variables))
    estimator = Estimator(config, variables)
    estimator.model_directory = parse_path(
        distributed.broadcast_from_primary(
            lambda: str(primary.model_directory) if primary else None, str
        )
    )
    return estimator


def _log_run_summary(
    task: TrainingTask, splits: Splits, candidates: list[ModelConfig], warm_start: WarmStart | None
) -> None:
    config = candidates[0]
    layout = task.layout
    logger.info(f"training on {len(splits.train.images)} images of {splits.train.source}")
    if validation := splits.validation:
        label = "held-out images" if splits.is_held_out else "images"
        boxes = f", with {GROUND_TRUTH}" if config.requires_boxes else ""
        logger.info(f"validating on {len(validation.images)} {label} of {validation.source}{boxes}")
        if create_evaluator(validation).uses_sigmas:
            logger.info(describe_sigmas(validation.get_labelled_skeleton().sigmas))
    if config.skeleton.mirror is None:
        logger.info("the keypoint names give no left-right pairs, so images are not flipped")
    if config.requires_boxes and not is_human(config.skeleton):
        logger.warning(
            "this top-down model will need boxes to run on new images or video, and the default "
            "detector finds only COCO's classes, such as --detector-label dog. The recipe auto "
            "trains a model that finds its instances itself"
        )
    if warm_start:
        logger.info(f"a warm start, with targets of sigma {config.heatmaps.sigma:g}")
    if len(candidates) > 1:
        logger.info("models use subpixel dark, unless their refined network validates better")
    devices = runtime.describe_devices()
    logger.info(f"{task.step_count} steps of {layout.batch_size} images on {devices}")
    if layout.device_batch_size != layout.batch_size:
        logger.info(str(layout))
