"""Times a top-down model on a video, with propagated boxes and with the detector in every frame."""

import itertools
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import crnet_jax
from benchmarks.timing import BenchmarkResult
from crnet_jax.errors import check_input
from crnet_jax.evaluation.oks import compute_keypoint_similarity
from crnet_jax.structures.poses import Poses
from crnet_jax.video.box_propagation import DEFAULT_DETECTION_INTERVAL

_AREA_RATIO = 0.53  # of a person's mask to its box, as CrowdPose's evaluation assumes


def benchmark_video(model: str, path: Path, max_frame_count: int) -> Iterator[BenchmarkResult]:
    """Yield the time of the first frames of `path` by default, and with `detection_interval=1`."""
    estimator = crnet_jax.load(model)
    check_input(estimator.detector, f"--model must be a top-down model, got {model}")

    def predict_frames(detection_interval: int) -> tuple[list[Poses], float]:
        next(estimator.video(path, detection_interval=detection_interval))  # compiles
        start_time = time.perf_counter()
        frames = estimator.video(path, detection_interval=detection_interval)
        poses = [frame.poses for frame in itertools.islice(frames, max_frame_count)]
        return poses, time.perf_counter() - start_time

    poses, seconds = predict_frames(DEFAULT_DETECTION_INTERVAL)
    yield BenchmarkResult("video: propagated boxes", seconds, len(poses))

    reference_poses, reference_seconds = predict_frames(1)
    similarities = np.concatenate(
        [
            _compute_best_oks(*pair, estimator.config.skeleton.sigmas)
            for pair in zip(reference_poses, poses, strict=True)
        ]
    )
    yield BenchmarkResult(
        "video: the detector in every frame",
        reference_seconds,
        len(poses),
        ratio=reference_seconds / seconds,
        remark=f"mean OKS {similarities.mean():.3f} over its {len(similarities)} poses",
    )


def _compute_best_oks(reference: Poses, poses: Poses, sigmas: tuple[float, ...]) -> np.ndarray:
    """Return (N,): the highest OKS of each `reference` pose with any of `poses`, or else 0."""
    assert reference.boxes is not None
    areas = _AREA_RATIO * (reference.boxes[:, 2:] - reference.boxes[:, :2]).prod(axis=1)
    best_oks = np.zeros(len(reference))
    for keypoints in poses.keypoints:
        distances = np.linalg.norm(reference.keypoints - keypoints, axis=-1)
        oks = compute_keypoint_similarity(distances, areas, sigmas).mean(axis=1)
        best_oks = np.maximum(best_oks, oks)
    return best_oks
