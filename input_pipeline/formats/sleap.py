"""Reads the labels in SLEAP's .slp files, through sleap-io."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from crnet_jax.errors import InputError, check_input
from crnet_jax.io.sleap import import_sleap_io
from crnet_jax.structures.known_skeletons import create_skeleton_from_names
from crnet_jax.structures.skeleton import Skeleton
from input_pipeline.dataset import Dataset
from input_pipeline.formats.base import DatasetFormat
from input_pipeline.formats.file_search import (
    has_exported_annotations,
    list_by_suffix,
    require_single_file,
)
from input_pipeline.formats.instances import ImageInfo, create_annotated_images
from input_pipeline.formats.sleap_frames import get_video_name, locate_frames

_MIN_SAME_INSTANCE_IOU = 0.5


class SleapFormat(DatasetFormat):
    """A .slp file, or a directory with exactly one. Only frames with a user's labels are read."""

    @classmethod
    def can_read(cls, path: Path) -> bool:
        """Accept a directory only if it has no COCO-style or YOLO-pose export of its labels."""
        if not path.is_dir():
            return path.suffix.lower() == ".slp"
        return bool(list_by_suffix(path, ".slp")) and not has_exported_annotations(path)

    def read_split(self, split: str) -> Dataset:
        """Read the labels, and extract their frames from the videos into the cache directory."""
        path = self.path
        if path.is_dir():
            path = require_single_file(list_by_suffix(path, ".slp"))
        labels = _load_labels(path)
        frames_by_video = defaultdict(list)
        for frame in sorted(labels.labeled_frames, key=lambda frame: frame.frame_idx):
            if any(not instance.is_empty for instance in frame.user_instances):
                frames_by_video[id(frame.video)].append(frame)
        check_input(
            frames_by_video,
            f"{path}: has no labelled instances. Predicted ones are not labels; to accept one, "
            "double-click it in SLEAP",
        )

        infos, frames = [], []
        for number, video in enumerate(labels.videos, start=1):
            if video_frames := frames_by_video[id(video)]:
                indices = [int(frame.frame_idx) for frame in video_frames]
                video_name = f"{number}-{get_video_name(video)}"  # opening it changes its name
                files = locate_frames(video, indices, path, self.image_directory)
                names = [f"{video_name}/{index}" for index in indices]
                infos += [
                    ImageInfo(name, name, file, video=video_name)
                    for name, file in zip(names, files, strict=True)
                ]
                frames += video_frames

        skeleton = _convert_skeleton(path, frames)
        keypoints, boxes = zip(*(_convert_instances(frame) for frame in frames), strict=True)
        images = create_annotated_images(
            infos, list(map(len, keypoints)), np.concatenate(keypoints), np.concatenate(boxes)
        )
        notes = []
        if prediction_count := sum(len(frame.predicted_instances) for frame in labels):
            notes.append(f"{path}: its {prediction_count} predicted instances are not labels")
        return Dataset(str(path), images, skeleton, notes=tuple(notes))


def _load_labels(path: Path) -> Any:
    sleap_io = import_sleap_io()
    try:
        return sleap_io.load_slp(str(path.absolute()), open_videos=False)
    except Exception as error:  # a damaged file can raise any exception type
        raise InputError(f"{path}: cannot be read as a SLEAP file: {error}") from error


def _convert_skeleton(path: Path, frames: list[Any]) -> Skeleton:
    """Return the skeleton of the labelled instances, with its symmetries as the flip indices."""
    skeletons = {
        tuple(instance.skeleton.node_names): instance.skeleton
        for frame in frames
        for instance in frame.user_instances
    }
    check_input(
        len(skeletons) == 1,
        f"{path}: its instances must share one skeleton, got {list(map(list, skeletons))}",
    )
    ((names, skeleton),) = skeletons.items()
    mirror = list(range(len(names)))
    for first, second in skeleton.symmetry_inds:
        mirror[first], mirror[second] = second, first
    return create_skeleton_from_names(names, skeleton.edge_inds, mirror=mirror)


def _convert_instances(frame: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the keypoints (N, K, 3) and the boxes (N, 4) of a frame.

    A prediction that matches no labelled instance is probably an animal that the user left
    uncorrected. It becomes a box without keypoints, which training and scoring ignore.
    """
    points = np.array(
        [instance.numpy() for instance in frame.user_instances if not instance.is_empty]
    )
    corners = np.array([_compute_corners(instance_points) for instance_points in points])
    predicted_corners = [
        _compute_corners(instance.numpy())
        for instance in frame.unused_predictions
        if not instance.is_empty
    ]
    unmatched = [box for box in predicted_corners if not _overlaps_any(box, corners)]

    keypoints = np.zeros((len(points) + len(unmatched), points.shape[1], 3))
    keypoints[: len(points)] = np.dstack([points, np.full(points.shape[:2], 2)])
    top_left, bottom_right = np.array([*corners, *unmatched]).swapaxes(0, 1)
    return keypoints, np.hstack([top_left, bottom_right - top_left])


def _compute_corners(points: np.ndarray) -> np.ndarray:
    """Return the top-left and bottom-right corners (2, 2) of `points` (K, 2), which may be NaN."""
    return np.stack([np.nanmin(points, axis=0), np.nanmax(points, axis=0)])


def _overlaps_any(box: np.ndarray, boxes: np.ndarray) -> bool:
    """Return whether the corners `box` (2, 2) have a high IoU with any of `boxes` (N, 2, 2)."""
    sizes = np.minimum(box[1], boxes[:, 1]) - np.maximum(box[0], boxes[:, 0])
    intersections = sizes.clip(min=0).prod(axis=1)
    unions = np.ptp(box, axis=0).prod() + np.ptp(boxes, axis=1).prod(axis=1) - intersections
    return bool((intersections >= _MIN_SAME_INSTANCE_IOU * unions).any())
