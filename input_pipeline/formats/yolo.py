"""Reads YOLO-pose datasets, which have one text file of labels per image."""

import functools
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from crnet_jax.errors import InputError, check_input
from crnet_jax.io.files import read_text
from crnet_jax.io.images import read_image_shape
from crnet_jax.log import logger
from crnet_jax.threads import map_in_threads
from input_pipeline.dataset import Dataset, Problem
from input_pipeline.formats.base import DatasetFormat
from input_pipeline.formats.file_search import list_by_suffix
from input_pipeline.formats.image_files import normalize_name
from input_pipeline.formats.instances import ImageInfo, create_annotated_images
from input_pipeline.formats.split_names import WHOLE_SPLIT
from input_pipeline.formats.yolo_config import (
    LABEL_STUDIO_FILE,
    YoloConfig,
    create_skeleton,
    read_label_studio_config,
    read_yaml_config,
)
from input_pipeline.formats.yolo_files import LabelIndex, list_images, resolve_location

_YAML_SUFFIXES = (".yaml", ".yml")
_MAX_NORMALIZED_COORDINATE = 2  # a larger value implies that the file is in pixels


class _ImageLabels(NamedTuple):
    image_info: ImageInfo | None  # None if the image is unreadable
    rows: np.ndarray  # (N, 5 + K * D): class, box center, box size and keypoints, in pixels
    problems: list[Problem]


class YoloFormat(DatasetFormat):
    """A YOLO-pose dataset, described by a YAML file or by Label Studio's `notes.json`."""

    @classmethod
    def can_read(cls, path: Path) -> bool:
        """Accept a YAML file, or a `notes.json` beside a `labels` directory."""
        is_yaml = path.suffix.lower() in _YAML_SUFFIXES and not path.is_dir()
        return is_yaml or _is_label_studio_notes(path)

    @classmethod
    def find_root_files(cls, directory: Path) -> list[Path]:
        """Return the YAML files that contain `kpt_shape`, or else Label Studio's `notes.json`."""
        yaml_files = list_by_suffix(directory, *_YAML_SUFFIXES)
        config_files = [file for file in yaml_files if "kpt_shape" in read_text(file)]
        if not config_files and _is_label_studio_notes(directory / LABEL_STUDIO_FILE):
            return [directory / LABEL_STUDIO_FILE]
        return config_files

    def list_splits(self) -> list[str]:
        """Return the splits in the config file."""
        _, locations = self._config_and_locations
        return list(locations)

    def read_split(self, split: str) -> Dataset:
        """Read the label files of `split`, and the size of each image."""
        config, locations = self._config_and_locations
        return _create_dataset(self.path, config, locations[split], self.legacy)

    @functools.cached_property
    def _config_and_locations(self) -> tuple[YoloConfig, dict[str, list[Path]]]:
        check_input(
            self.image_directory is None,
            f"{self.path}: specifies its image directories, so --images does not apply",
        )
        if self.path.name == LABEL_STUDIO_FILE:
            config = read_label_studio_config(self.path)
            raw_locations = {WHOLE_SPLIT: ["images"]}
        else:
            config, raw_locations = read_yaml_config(self.path)
        return config, _resolve_splits(self.path, config, raw_locations)


def _is_label_studio_notes(path: Path) -> bool:
    return path.name == LABEL_STUDIO_FILE and path.is_file() and (path.parent / "labels").is_dir()


def _resolve_splits(
    path: Path, config: YoloConfig, raw_locations: dict[str, list[str]]
) -> dict[str, list[Path]]:
    """Return the image directories or list files of each split."""
    locations = {}
    for split, names in raw_locations.items():
        locations[split] = [resolve_location(path, config.path, name) for name in names]
    # Ultralytics requires `val`, so exports without that split repeat `train` or name no real path.
    if "val" in locations and "train" in locations:
        if locations["val"] == locations["train"]:
            del locations["val"]
        elif not any(location.exists() for location in locations["val"]):
            missing_location = locations.pop("val")[0]
            logger.warning(f"{path}: has no val split, because {missing_location} does not exist")
    if locations.keys().isdisjoint({"train", "val", "test", WHOLE_SPLIT}):  # custom CVAT subsets
        locations[WHOLE_SPLIT] = [location for subset in locations.values() for location in subset]
    return locations


def _create_dataset(path: Path, config: YoloConfig, locations: list[Path], legacy: bool) -> Dataset:
    try:
        skeleton = create_skeleton(config)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    keypoint_count, dimension_count = config.kpt_shape
    label_index = LabelIndex(legacy)
    files = []
    problems = []
    for location in locations:
        location_files = list_images(location, path)
        files += location_files
        problems += label_index.find_problems(location, location_files)
    files = list(dict.fromkeys(files))
    root = os.path.commonpath({file.absolute().parent for file in files})

    def read_labels(file: Path) -> _ImageLabels:
        label_file = next(iter(label_index.find_label_files(file)), None)
        return _read_image_labels(file, label_file, root, keypoint_count, dimension_count)

    labels = list(map_in_threads(read_labels, files))
    rows = np.concatenate([item.rows for item in labels])
    keypoints = rows[:, 5:].reshape(-1, keypoint_count, dimension_count)
    if dimension_count == 2:
        keypoints = np.dstack([keypoints, np.where(_is_labelled(keypoints), 2, 0)])
    box_centers, box_sizes = rows[:, 1:3], rows[:, 3:5]
    category_ids = rows[:, 0].astype(int) + 1
    images = create_annotated_images(
        [item.image_info for item in labels if item.image_info],
        [len(item.rows) for item in labels if item.image_info],
        keypoints,
        np.hstack([box_centers - box_sizes / 2, box_sizes]),
        category_ids,
    )
    for item in labels:
        problems += item.problems
    notes = []
    if len(skeleton.limbs) < len(config.skeleton or ()):
        notes.append(f"{path}: limbs that refer to unknown keypoints are not drawn")
    return Dataset(
        str(path),
        images,
        skeleton,
        tuple(np.unique(category_ids).tolist()) or (1,),
        problems=tuple(problems),
        notes=tuple(notes),
        declared_category_ids=config.category_ids,
    )


def _read_image_labels(
    image_file: Path, label_file: Path | None, root: str, keypoint_count: int, dimension_count: int
) -> _ImageLabels:
    column_count = 5 + keypoint_count * dimension_count
    lines = read_text(label_file).splitlines() if label_file else []
    rows = []
    problems = []
    for line_number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            rows.append(_parse_line(line, column_count, dimension_count))
        except ValueError as error:
            problems.append(Problem(f"{label_file}, line {line_number}: {error}"))
    table = np.array(rows).reshape(-1, column_count)
    try:
        height, width = read_image_shape(image_file)
    except InputError as error:  # normalized labels are unusable without the image size
        return _ImageLabels(None, table[:0], [*problems, Problem(str(error))])
    keypoint_scale = [width, height, 1][:dimension_count]
    table[:, 1:] *= [width, height, width, height, *keypoint_scale * keypoint_count]
    name = normalize_name(os.path.relpath(image_file, root))
    return _ImageLabels(ImageInfo(name, name, str(image_file), (height, width)), table, problems)


def _is_labelled(keypoints: np.ndarray) -> np.ndarray:
    """Map (..., 2 or 3) to (...) bool. Without a flag, (0, 0) or a negative value is unlabelled."""
    if keypoints.shape[-1] == 3:
        return keypoints[..., 2] > 0
    return (keypoints >= 0).all(axis=-1) & keypoints.any(axis=-1)


def _parse_line(line: str, column_count: int, dimension_count: int) -> np.ndarray:
    values = np.array(line.split(), float)
    if len(values) != column_count:
        raise InputError(f"has {len(values)} numbers, but kpt_shape requires {column_count}")
    if not (0 <= values[0] < 2**31 and values[0].is_integer()):
        raise InputError(f"its class must be an integer in [0, 2**31), got {values[0]:g}")
    keypoints = values[5:].reshape(-1, dimension_count)
    coordinates = np.append(values[1:5], keypoints[_is_labelled(keypoints), :2])
    is_out_of_range = np.abs(coordinates) > _MAX_NORMALIZED_COORDINATE
    if is_out_of_range.any():
        raise InputError(
            "its coordinates must be fractions of the image size, "
            f"got {coordinates[is_out_of_range][0]:g}"
        )
    return values
