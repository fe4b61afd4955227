"""The self-contained HTML page of `crnet eval --report`."""

import base64
import itertools
from contextlib import AbstractContextManager
from dataclasses import replace
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np

from crnet_jax import geometry
from crnet_jax.drawing import draw_poses
from crnet_jax.evaluation.error_analysis import (
    GOOD_SIMILARITY,
    JITTER_SIMILARITY,
    UNLABELLED,
    ErrorAnalysis,
    KeypointErrorType,
    classify_errors,
)
from crnet_jax.evaluation.pixel_error import compute_default_size
from crnet_jax.io.files import write_atomically
from crnet_jax.io.images import encode_image, warp_image
from crnet_jax.io.outputs import claim_output, has_marker
from crnet_jax.structures.poses import Poses
from crnet_jax.structures.skeleton import Skeleton
from crnet_jax.threads import map_in_threads
from input_pipeline.dataset import Dataset, read_pixels
from input_pipeline.evaluators.base import Evaluator
from input_pipeline.evaluators.eval_samples import EvalSample

_MAX_EXAMPLES = 12
_EXAMPLE_LONG_SIDE = 640  # in pixels
_SIZE_BIN_EDGES = 0, 32, 64, 128, 256, 512, np.inf
_GENERATOR_MARKER = b'<meta name="generator" content="crnet-jax">'


class _AnalyzedSample(NamedTuple):
    sample: EvalSample
    predictions: Poses
    analysis: ErrorAnalysis


def claim_report(path: Path) -> AbstractContextManager[None]:
    """Return a context manager that locks `path` for `write_report`.

    Raises:
        InputError: if `path` is locked, or exists and is not a report.
    """
    return claim_output(path, "a report", lambda file: has_marker(file, _GENERATOR_MARKER))


def write_report(
    path: Path,
    subject: str,
    dataset: Dataset,
    evaluator: Evaluator,
    results: list[Any],
    min_drawn_score: float,
) -> None:
    """Write an HTML page of the scores, the keypoint error types and the worst samples.

    Args:
        path: the file to write.
        subject: the first lines of the page, which say what was scored.
        dataset: the labelled dataset, with the sigmas that `evaluator` scores with.
        evaluator: the protocol.
        results: predictions in the evaluator's results format.
        min_drawn_score: predicted keypoints with a lower score are not drawn.

    Raises:
        InputError: if the dataset has no labelled keypoints, or an image cannot be read.
    """
    skeleton = dataset.get_labelled_skeleton()
    default_size = compute_default_size(dataset.images)
    analyzed_samples = []
    for sample, predictions in zip(evaluator.samples, evaluator.get_poses(results), strict=True):
        analysis = classify_errors(
            sample.image, sample.instance_indices, predictions.keypoints, skeleton, default_size
        )
        analyzed_samples.append(_AnalyzedSample(sample, predictions, analysis))
    analyses = [analyzed.analysis for analyzed in analyzed_samples]
    error_types, oks, sizes, _ = map(np.concatenate, zip(*analyses, strict=True))

    scores, curves = evaluator.compute_scores_and_curves(results)
    details = evaluator.compute_details(results)
    labelled_counts = (error_types != UNLABELLED).sum(axis=0).tolist()
    examples = map_in_threads(
        lambda analyzed: _create_example(analyzed, skeleton, min_drawn_score),
        _select_worst_samples(analyzed_samples),
    )
    page = _load_template().render(
        subject=[*subject.splitlines(), *evaluator.describe_details(details)],
        has_scale=dataset.has_scale,
        scores=scores,
        curves=curves,
        good_similarity=GOOD_SIMILARITY,
        jitter_similarity=JITTER_SIMILARITY,
        overall_fractions=_compute_error_fractions(error_types),
        keypoint_names=skeleton.names,
        keypoint_columns={"labelled": labelled_counts} | evaluator.tabulate_keypoints(details),
        keypoint_fractions=[_compute_error_fractions(column) for column in error_types.T],
        size_bins=_summarize_size_bins(error_types, oks, sizes),
        examples=list(examples),
    )
    write_atomically(path, page.encode(errors="replace"))


def _load_template() -> jinja2.Template:
    text = resources.files(__package__).joinpath("html_report.html").read_text("utf-8")
    return jinja2.Template(text, autoescape=True, trim_blocks=True, lstrip_blocks=True)


def _compute_error_fractions(error_types: np.ndarray) -> list[float]:
    """Return the fraction of the labelled keypoints that has each `KeypointErrorType`."""
    counts = np.bincount(error_types[error_types != UNLABELLED], minlength=len(KeypointErrorType))
    return (counts / max(int(counts.sum()), 1)).tolist()


def _summarize_size_bins(
    error_types: np.ndarray, oks: np.ndarray, sizes: np.ndarray
) -> list[dict[str, Any]]:
    """Return a table row for each nonempty size bin, given the `ErrorAnalysis` of all instances."""
    rows = []
    for low, high in itertools.pairwise(_SIZE_BIN_EDGES):
        is_in_bin = (sizes >= low) & (sizes < high)
        if is_in_bin.any():
            rows.append(
                {
                    "name": f"{low} to {high}" if high < np.inf else f"{low} or more",
                    "instance_count": is_in_bin.sum(),
                    "oks": oks[is_in_bin].mean(),
                    "fractions": _compute_error_fractions(error_types[is_in_bin]),
                }
            )
    return rows


def _select_worst_samples(analyzed_samples: list[_AnalyzedSample]) -> list[_AnalyzedSample]:
    ranked = sorted(analyzed_samples, key=_compute_sample_error, reverse=True)
    return [analyzed for analyzed in ranked[:_MAX_EXAMPLES] if _compute_sample_error(analyzed)]


def _compute_sample_error(analyzed: _AnalyzedSample) -> float:
    """Return the sum of 1 - OKS over the instances, plus the scores of the false positives."""
    sample, predictions, analysis = analyzed
    error = (1 - analysis.oks).sum()
    # Otherwise an unmatched prediction may be of an instance that is unlabelled or not scored.
    if sample.group is None and not sample.image.packed_regions:
        error += predictions.scores[analysis.matched_instances < 0].sum()
    return float(error)


def _create_example(
    analyzed: _AnalyzedSample, skeleton: Skeleton, min_drawn_score: float
) -> dict[str, Any]:
    """Return a sample's figure, with its ground truth and predictions drawn as base64 JPEGs."""
    sample, predictions, analysis = analyzed
    pixels = read_pixels(sample.image)
    scale = _EXAMPLE_LONG_SIDE / max(pixels.shape[:2])
    height, width = (max(round(side * scale), 1) for side in pixels.shape[:2])
    matrix = geometry.create_resize_matrix(scale, scale)
    pixels = warp_image(pixels, matrix, (height, width))

    def render_poses(poses: Poses, instance_ids: np.ndarray) -> str:
        keypoints = geometry.transform_points(matrix, poses.keypoints)
        poses = replace(poses, keypoints=keypoints, track_ids=instance_ids)
        drawing = draw_poses(pixels, poses, skeleton, min_drawn_score)
        return base64.b64encode(encode_image(drawing, "JPEG", _EXAMPLE_LONG_SIDE)).decode()

    labels = sample.image.keypoints[sample.instance_indices]
    ground_truth = Poses(labels[..., :2], (labels[..., 2] > 0).astype(float), np.ones(len(labels)))
    # A matched prediction has the id, and so the color, of its instance. The others follow.
    is_unmatched = analysis.matched_instances < 0
    prediction_ids = np.where(
        is_unmatched, len(labels) + np.cumsum(is_unmatched), analysis.matched_instances + 1
    )
    return {
        "name": sample.image.file_name,
        "oks": analysis.oks,
        "ground_truth": render_poses(ground_truth, np.arange(len(labels)) + 1),
        "predictions": render_poses(predictions, prediction_ids),
    }
