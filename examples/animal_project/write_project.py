"""Writes the synthetic input of docs/tutorial.md: a DeepLabCut project and a video, of two mice.

python examples/animal_project/write_project.py DIR    # DIR/my_project and DIR/session1.mp4
"""

import csv
import itertools
import sys
from contextlib import closing
from fractions import Fraction
from pathlib import Path

import cv2
import numpy as np
import yaml

from crnet_jax.video.writer import VideoWriter

FRAME_RATE = 25
VIDEO_FRAME_COUNT = 200

_LABELLED_FRAME_COUNT = 60
_FRAME_SHAPE = 256, 320
_SCORER = "synthetic"
_INDIVIDUALS = "mouse1", "mouse2"
_BODY_PARTS = "snout", "left_ear", "right_ear", "tail_base"
_LIMBS = (0, 1), (0, 2), (1, 3), (2, 3)

# Positions are complex numbers, x + iy in pixels. A mouse faces along its positive real axis.
_POSE = np.array([26, 13 - 8j, 13 + 8j, -24])
_ARENA_CENTER = 160 + 128j


def compute_poses(time: float) -> np.ndarray:
    """Return the keypoints (2, K, 2) of both mice at `time`, in seconds."""
    times = np.array([time, time + 1e-3])
    outer = 115 * np.cos(0.75 * times) + 90j * np.sin(0.75 * times)
    inner = 48 * np.sin(0.8 * times) + 22j * np.sin(1.6 * times)
    positions, next_positions = np.stack([outer, inner]).T
    headings = np.exp(1j * np.angle(next_positions - positions))
    points = _ARENA_CENTER + positions[:, None] + headings[:, None] * _POSE
    return np.stack([points.real, points.imag], axis=-1)


def draw_frame(poses: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the RGB uint8 image (H, W, 3) of the mice with `poses` (N, K, 2)."""
    image = rng.normal(205, 4, _FRAME_SHAPE).astype(np.uint8)

    def draw_line(start: np.ndarray, end: np.ndarray, brightness: int, width: int) -> None:
        endpoints = np.round(16 * np.array([start, end])).astype(int).tolist()
        cv2.line(image, endpoints[0], endpoints[1], brightness, width, cv2.LINE_AA, shift=4)

    for snout, left_ear, right_ear, tail_base in poses:
        axis = snout - tail_base
        draw_line(tail_base, tail_base - 0.4 * axis, 120, 2)
        draw_line(tail_base + 0.2 * axis, snout - 0.45 * axis, 45, 20)
        for ear in (left_ear, right_ear):
            draw_line(ear, snout, 45, 4)
        draw_line(snout - 0.35 * axis, snout - 0.15 * axis, 45, 10)
        for ear in (left_ear, right_ear):
            draw_line(ear, ear, 110, 8)
    return np.dstack([image] * 3)


def write_project(directory: Path, rng: np.random.Generator) -> None:
    """Write config.yaml, and the labelled frames of an earlier session than the video's."""
    frame_directory = directory / "labeled-data" / "session0"
    frame_directory.mkdir(parents=True)
    config = {
        "scorer": _SCORER,
        "individuals": _INDIVIDUALS,
        "multianimalbodyparts": _BODY_PARTS,
        "skeleton": [[_BODY_PARTS[start], _BODY_PARTS[end]] for start, end in _LIMBS],
    }
    (directory / "config.yaml").write_text(yaml.safe_dump(config))

    columns = itertools.product([_SCORER], _INDIVIDUALS, _BODY_PARTS, "xy")
    rows = list(zip(("scorer", "individuals", "bodyparts", "coords"), *columns, strict=True))
    for index, time in enumerate(rng.uniform(60, 600, _LABELLED_FRAME_COUNT)):
        poses = compute_poses(time)
        path = frame_directory / f"img{index:03d}.png"
        cv2.imwrite(path, draw_frame(poses, rng))
        rows.append((path.relative_to(directory), *poses.round(2).ravel()))
    with (frame_directory / f"CollectedData_{_SCORER}.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)


def write_video(path: Path, rng: np.random.Generator) -> None:
    """Write a video whose frame at `time` has the poses `compute_poses(time)`."""
    with closing(VideoWriter(path, Fraction(FRAME_RATE), _FRAME_SHAPE)) as writer:
        for time in np.arange(VIDEO_FRAME_COUNT) / FRAME_RATE:
            writer.write(time, draw_frame(compute_poses(time), rng))


if __name__ == "__main__":
    output_directory = Path(sys.argv[1])
    generator = np.random.default_rng(0)
    write_project(output_directory / "my_project", generator)
    write_video(output_directory / "session1.mp4", generator)
