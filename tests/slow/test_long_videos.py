"""Tracking quality over several clips, and memory use over a long one."""

import json
import signal
from typing import NamedTuple

import cv2
import numpy as np
import psutil

import crnet_jax
from crnet_jax.io.model_io import save_model
from experiments.api.initialization import create_random_weights
from tests.helpers.clips import generate_crossing_frames, write_clip
from tests.helpers.support import create_tiny_top_down_config


class FigureMatches(NamedTuple):
    """The N predicted poses of a clip that match one ground-truth figure."""

    frame_indices: np.ndarray  # (N,)
    track_ids: np.ndarray  # (N,)
    errors: np.ndarray  # (N, K, 2), in pixels


def match_figure(frames, ground_truth):
    """Return the poses of `frames` within 10 pixels of one figure's `ground_truth` (T, K, 2)."""
    matches = []
    for frame, true_keypoints in zip(frames, ground_truth, strict=True):
        for keypoints, track_id in zip(frame.poses.keypoints, frame.poses.track_ids, strict=True):
            errors = keypoints - true_keypoints
            if np.linalg.norm(errors, axis=-1).max() < 10:
                matches.append((frame.index, track_id, errors))
    return FigureMatches(*map(np.array, zip(*matches, strict=True)))


def count_frames(path):
    """Count with OpenCV, which is independent of the project's video reader."""
    capture = cv2.VideoCapture(str(path))
    return sum(1 for _ in iter(capture.grab, False))


def test_track_ids_persist_through_occlusion_and_smoothing_reduces_jitter(model, tmp_path):
    """While the figures overlap, the model confuses their keypoints. See docs/results.md."""
    estimator = crnet_jax.load(model, batch_size=4)
    error_changes = {False: [], True: []}  # between consecutive frames, by the value of `smooth`
    consistent_clip_count = 0
    for seed in range(8):
        images, keypoints = zip(*generate_crossing_frames(seed=seed), strict=True)
        path = write_clip(tmp_path / "walk.mp4", images)
        for smooth, changes in error_changes.items():
            frames = list(estimator.video(path, smooth=smooth))
            figures = [match_figure(frames, np.array(keypoints)[:, index]) for index in (0, 1)]
            for figure in figures:
                changes.append(np.diff(figure.errors, axis=0)[np.diff(figure.frame_indices) == 1])
        assert not set(figures[0].frame_indices) & set(range(57, 62))  # it is occluded there
        spans_clip = all(f.frame_indices.min() < 10 and f.frame_indices.max() > 65 for f in figures)
        track_ids = sorted([*set(figures[0].track_ids), *set(figures[1].track_ids)])
        if spans_clip and track_ids == [1, 2]:
            consistent_clip_count += 1
    raw_jitter, smoothed_jitter = (
        np.linalg.norm(np.concatenate(changes), axis=-1).mean()
        for changes in error_changes.values()
    )
    assert consistent_clip_count >= 6 and smoothed_jitter < 0.8 * raw_jitter


def test_memory_is_constant_over_5000_frames_and_outputs_survive_sigkill(start_process, tmp_path):
    config = create_tiny_top_down_config(input_size=32)
    save_model(tmp_path / "model", config, create_random_weights(config, 0).variables)
    images = (np.full((120, 160, 3), index % 256, np.uint8) for index in range(6000))
    video_path = write_clip(tmp_path / "long.mp4", images)
    output_directory = tmp_path / "out"
    flags = "--boxes", "whole-image", "--min-score", 0, "--out", output_directory
    process = start_process(["predict", tmp_path / "model", video_path, *flags])

    def measure_rss_after(frame_count):
        path = output_directory / "poses.csv"
        process.wait_until(lambda: path.exists() and path.read_bytes().count(b"\n") > frame_count)
        return psutil.Process(process.pid).memory_info().rss

    early_rss = measure_rss_after(500)
    late_rss = measure_rss_after(5000)
    process.send_signal(signal.SIGKILL)
    process.wait_for_result()
    assert late_rss - early_rss < 15e6  # the 4500 frames in between are 260 MB
    entries = json.loads((output_directory / "poses.json").read_text())
    assert [entry["frame"] for entry in entries[:5000]] == list(range(5000))
    assert len(entries) < 6000 and count_frames(output_directory / "long.mp4.poses.mp4") > 4800
