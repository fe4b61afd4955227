"""Scores a model on a dataset."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from crnet_jax import distributed
from crnet_jax.checks import check_range
from crnet_jax.errors import check_input
from crnet_jax.evaluation import DEFAULT_SCORE_CUTOFF
from crnet_jax.inference.estimator import Estimator
from crnet_jax.inference.loading import load
from crnet_jax.io.config_json import encode_config
from crnet_jax.io.files import AnyPath, get_cache_directory, parse_path
from crnet_jax.log import logger
from crnet_jax.models.variables import compute_checksum
from crnet_jax.structures.skeleton import Skeleton
from crnet_jax.training.run_settings import find_workdir
from crnet_jax.weights.download import find_pretrained_model, locate_model
from crnet_jax.weights.hub_checkpoint import find_hub_checkpoint
from experiments.api.box_sources import get_dataset_boxes
from experiments.api.dataset_prediction import predict_dataset
from experiments.api.training_images import find_trained_images, select_held_out
from experiments.reporting.html_report import claim_report, write_report
from experiments.reporting.reports import Report, create_score_report
from input_pipeline.dataset import Dataset, check_same_keypoints
from input_pipeline.evaluators.registry import create_evaluator
from input_pipeline.formats.registry import DatasetSource
from input_pipeline.splits import check_local_images

type PathArgument = str | os.PathLike[str]


@dataclass(frozen=True)
class EvaluationOptions:
    """The keyword arguments of `evaluate`."""

    split: str = "val"
    images: Path | None = None
    sigmas: Sequence[float] | None = None
    boxes: str | None = None
    detect: bool = False
    out: Path | None = None
    report: Path | None = None
    score_cutoff: float = DEFAULT_SCORE_CUTOFF
    load_options: Mapping[str, Any] = field(default_factory=dict)
    """Keyword arguments of `crnet_jax.load`, for a model that is given by path or name."""

    def __post_init__(self) -> None:
        check_range("score_cutoff", self.score_cutoff, 0, 1)


def evaluate(
    estimator: Estimator | PathArgument,
    data: PathArgument,
    *,
    split: str = "val",
    images: PathArgument | None = None,
    sigmas: Sequence[float] | None = None,
    boxes: PathArgument | None = None,
    detect: bool = False,
    out: PathArgument | None = None,
    report: PathArgument | None = None,
    score_cutoff: float = DEFAULT_SCORE_CUTOFF,
) -> dict[str, Any]:
    """Predict on a split of `data`, and score the predictions with the dataset's evaluator.

    Args:
        estimator: a model, or anything that `crnet_jax.load` takes.
        data: a dataset's directory or annotation file.
        split: the split of a directory. Without a val split, val is the held-out fraction.
        images: the image directory, if not in the default location.
        sigmas: OKS sigmas, one for all keypoints or one for each, in place of the data's.
        boxes: for a top-down model, a COCO detections file or "whole-image". By default, the
            ground-truth boxes.
        detect: take a top-down model's boxes from its detector.
        out: the results file to write. For unlabelled data, it defaults to a file in the model
            directory.
        report: the HTML report to write.
        score_cutoff: the minimum score of a keypoint in the errors above the cutoff.

    Returns:
        The object that `crnet eval --json` prints, starting with the scores, such as `AP`. With
        several processes, it is empty except on the primary one.

    Raises:
        InputError: for invalid data, or keypoints other than the model's.
    """
    options = EvaluationOptions(
        split,
        Path(images) if images else None,
        None if sigmas is None else list(map(float, sigmas)),
        os.fspath(boxes) if boxes else None,
        detect,
        _parse_local_path(out, "out"),
        _parse_local_path(report, "report"),
        score_cutoff,
    )
    result = run_evaluation(estimator, data, options)
    return result.fields if result else {}


def run_evaluation(
    model: Estimator | PathArgument, data: PathArgument, options: EvaluationOptions
) -> Report | None:
    """Return the result of `evaluate` with its text, or None on a non-primary process.

    A model that is given by path or name is loaded only once the data and outputs are checked.
    """
    model_name, directory = _locate_model(model)
    workdir = find_workdir(directory) if directory else None
    dataset = _open_split(data, options, workdir)
    out = options.out
    if out is None and not dataset.instance_count:
        output_directory = directory if isinstance(directory, Path) else Path()
        out = output_directory / create_evaluator(dataset).results_file_name

    with ExitStack() as output_locks:
        if distributed.is_primary_process():
            _claim_outputs(output_locks, dataset, out, options)
        check_local_images(dataset)
        estimator = model if isinstance(model, Estimator) else load(model, **options.load_options)
        config = estimator.config
        dataset = _adapt_skeleton(dataset, config.skeleton, options.sigmas)
        boxes = get_dataset_boxes(estimator, dataset, options.boxes, options.detect)
        if distributed.get_process_count() > 1:
            inputs = {
                "data": dataset.compute_fingerprint(),
                "weights": compute_checksum(estimator.variables),
                "boxes": boxes.origin,
            }
            distributed.check_same_settings(encode_config(config) | inputs)
        results = predict_dataset(estimator, dataset, boxes=boxes)
        trained_images = find_trained_images(workdir, dataset)
        if not distributed.is_primary_process():
            return None

        evaluator = create_evaluator(dataset)
        evaluator.score_cutoff = options.score_cutoff
        image_count = len(dataset.images)
        if out is not None:
            evaluator.write_results(out, results)
        settings = ", ".join(filter(None, [config.describe_test_settings(), boxes.origin]))
        subject = f"{model_name} on {image_count} images of {dataset.source}\n{settings}"
        fields = {
            "model": model_name,
            "annotations": dataset.source,
            "images": image_count,
            "boxes": boxes.origin,
            "predictions": evaluator.count_predictions(results),
            "results_file": str(out) if out else None,
            "training_overlap": None if trained_images is None else len(trained_images),
        }
        if not dataset.instance_count:
            summary = f"no labels to score; wrote {fields['predictions']} poses to {out}"
            return Report(fields, f"{subject}\n{summary}")

        if trained_images:
            overlap = (
                f"{len(trained_images)} of these {image_count} images are training images; "
                "--split held-out scores only others"
            )
            logger.warning(overlap)
            subject += f"\n{overlap}"
        elif trained_images is None and workdir:
            logger.warning(
                f"{workdir} has no record of its training images, so they may be among these"
            )
        if options.report:
            write_report(
                options.report, subject, dataset, evaluator, results, config.min_drawn_score
            )
            subject += f"\nthe report is {options.report}"
            fields["report"] = str(options.report)
        return create_score_report(evaluator, results, subject, **fields)


def _parse_local_path(path: PathArgument | None, name: str) -> Path | None:
    if path is None:
        return None
    check_input("://" not in os.fspath(path), f"{name} must be a local path, got {path}")
    return Path(path)


def _locate_model(model: Estimator | PathArgument) -> tuple[str, AnyPath | None]:
    """Return the model's name for reports, and its directory unless it is a pretrained model."""
    if isinstance(model, Estimator):
        directory = model.model_directory
        if isinstance(directory, Path) and directory.is_relative_to(
            get_cache_directory() / "models"
        ):
            return directory.name, None
        return str(directory or "the model"), directory
    path = parse_path(model)
    if find_pretrained_model(path) or find_hub_checkpoint(path):
        return str(path), None
    directory = locate_model(path)
    return str(directory), directory


def _open_split(data: PathArgument, options: EvaluationOptions, workdir: AnyPath | None) -> Dataset:
    source = DatasetSource(os.fspath(data), options.images)
    if source.is_held_out(options.split):
        return select_held_out(workdir, source.open("train"))
    return source.open(options.split)


def _claim_outputs(
    output_locks: ExitStack, dataset: Dataset, out: Path | None, options: EvaluationOptions
) -> None:
    if out is not None:
        is_input = options.boxes and out.resolve() == Path(options.boxes).resolve()
        check_input(not is_input, f"{out} is the file of --boxes; choose another --out")
        output_locks.enter_context(create_evaluator(dataset).claim_output(out))
    if options.report:
        check_input(dataset.instance_count, f"{dataset.source} has no labels, which --report needs")
        check_input(
            out is None or out.resolve() != options.report.resolve(),
            f"--out and --report must differ, got {out} for both",
        )
        output_locks.enter_context(claim_report(options.report))


def _adapt_skeleton(
    dataset: Dataset, skeleton: Skeleton, sigmas: Sequence[float] | None
) -> Dataset:
    """Return `dataset` as a model with `skeleton` is scored on it, with any explicit `sigmas`."""
    dataset = dataset.select_body_keypoints(len(skeleton))
    dataset_skeleton = dataset.skeleton
    if (
        dataset_skeleton
        and skeleton.is_unnamed
        and not dataset_skeleton.is_unnamed
        and len(dataset_skeleton) == len(skeleton)
    ):
        logger.warning(
            "the model's keypoints have no names, and are taken to be "
            f"{', '.join(dataset_skeleton.names)}"
        )
    else:
        check_same_keypoints(skeleton, dataset)
    if not sigmas:
        return dataset.with_fallback_sigmas(skeleton)
    if not create_evaluator(dataset).uses_sigmas:
        logger.warning(f"--sigmas has no effect: the {dataset.protocol} protocol does not use OKS")
    return dataset.with_sigmas(sigmas)
