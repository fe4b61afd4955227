"""Reads DeepLabCut and Lightning Pose projects, or one of their CSV files."""

import functools
import posixpath
import re
from pathlib import Path
from typing import Any

import numpy as np

from crnet_jax.errors import check_input
from crnet_jax.io.files import read_yaml
from crnet_jax.structures.known_skeletons import create_skeleton_from_names
from crnet_jax.structures.skeleton import Limbs
from input_pipeline.dataset import Dataset, Problem
from input_pipeline.formats.base import DatasetFormat
from input_pipeline.formats.deeplabcut_csv import LABEL_FILE_PREFIX, LabelTable, read_label_table
from input_pipeline.formats.file_search import (
    has_exported_annotations,
    list_by_suffix,
    list_subdirectories,
    read_prefix,
    require_single_file,
)
from input_pipeline.formats.image_files import locate_images, normalize_name
from input_pipeline.formats.instances import ImageInfo, create_annotated_images

_FRAMES_DIRECTORY = "labeled-data"
_UNIQUE_INDIVIDUAL = "single"  # it owns the body parts that occur once in an image
_YAML_SUFFIXES = ".yaml", ".yml"
_CONFIG_KEY = re.compile(rb"(^|[\r\n])(multianimal)?bodyparts:")


class DeepLabCutFormat(DatasetFormat):
    """A project directory, its config.yaml, a directory of frames, or a CSV file of labels."""

    @classmethod
    def can_read(cls, path: Path) -> bool:
        """Accept a directory only if it has no COCO-style or YOLO-pose export of its labels."""
        if not path.is_dir():
            return path.suffix.lower() == ".csv" or _is_config_file(path)
        is_project = (path / _FRAMES_DIRECTORY).is_dir() or _list_label_files(path, ".csv")
        return bool(is_project) and not has_exported_annotations(path)

    def read_split(self, split: str) -> Dataset:
        """Read every label file. A body part that a file lacks is unlabelled in its images."""
        tables = {file: read_label_table(file) for file in self._find_label_files()}
        columns = [column for table in tables.values() for column in table.columns]
        has_individuals = any(individual != _UNIQUE_INDIVIDUAL for individual, _ in columns)
        skipped_individual = _UNIQUE_INDIVIDUAL if has_individuals else None
        names = list(dict.fromkeys(part for owner, part in columns if owner != skipped_individual))
        skipped_parts = dict.fromkeys(
            part for owner, part in columns if owner == skipped_individual
        )

        images: dict[str, tuple[ImageInfo, np.ndarray]] = {}
        problems = []
        for file, table in tables.items():
            all_keypoints = _group_by_individual(table, names, skipped_individual)
            for info, keypoints in zip(
                self._locate_images(file, table), all_keypoints, strict=True
            ):
                instances = keypoints[keypoints[..., 2].any(axis=1)]
                _, first_instances = images.setdefault(info.file_name, (info, instances))
                if not np.array_equal(instances, first_instances):
                    problems.append(Problem(f"{file}: {info.file_name} has two different rows"))
        check_input(images, f"{self.path}: lists no images")

        infos, instances_by_image = zip(*images.values(), strict=True)
        notes = []
        if skipped_parts:
            notes.append(
                f"{self.path}: the unique body parts {', '.join(skipped_parts)} belong to no "
                "individual, and are not read"
            )
        return Dataset(
            str(self.path),
            create_annotated_images(
                infos, list(map(len, instances_by_image)), np.concatenate(instances_by_image)
            ),
            create_skeleton_from_names(names, self._get_limbs(names)),
            problems=tuple(problems),
            notes=tuple(notes),
        )

    @functools.cached_property
    def _project_directory(self) -> Path:
        """The nearest directory above the path that has the frames, or else the path's own."""
        directory = self.path if self.path.is_dir() else self.path.parent
        candidates = directory, *directory.absolute().parents
        return next((path for path in candidates if (path / _FRAMES_DIRECTORY).is_dir()), directory)

    @functools.cached_property
    def _config(self) -> dict[str, Any]:
        """The content of DeepLabCut's config file, which is empty if there is none."""
        yaml_files = list_by_suffix(self._project_directory, *_YAML_SUFFIXES)
        candidates = self.path, self._project_directory / "config.yaml", *yaml_files
        path = next(filter(_is_config_file, candidates), None)
        content = None if path is None else read_yaml(path)
        return content if isinstance(content, dict) else {}

    def _find_label_files(self) -> list[Path]:
        if not self.path.is_dir() and not _is_config_file(self.path):
            return [self.path]
        root = self.path if self.path.is_dir() else self.path.parent
        if files := _list_label_files(root, ".csv"):  # Lightning Pose keeps one file at the top
            return [self._select_label_file(files)]
        selected_files = []
        for directory in list_subdirectories(root / _FRAMES_DIRECTORY):
            if files := _list_label_files(directory, ".csv"):
                selected_files.append(self._select_label_file(files))
            else:
                check_input(
                    not _list_label_files(directory, ".h5"),
                    f"{directory}: has labels only in an .h5 file, which is not read; open and "
                    "save them in DeepLabCut, which also writes the CSV file",
                )
        check_input(selected_files, f"{root}: contains no CollectedData CSV file")
        return selected_files

    def _select_label_file(self, files: list[Path]) -> Path:
        """Return the file of the project's scorer, or Lightning Pose's training file."""
        default_stems = f"CollectedData_{self._config.get('scorer')}", "CollectedData"
        return require_single_file([file for file in files if file.stem in default_stems] or files)

    def _locate_images(self, file: Path, table: LabelTable) -> list[ImageInfo]:
        """Return each row's image, named by its path within the project."""
        directory = file.absolute().parent
        is_beside_frames = directory.parent.name == _FRAMES_DIRECTORY
        # A directory that was renamed keeps its old name in the file.
        names = [
            f"{_FRAMES_DIRECTORY}/{directory.name}/{posixpath.basename(name)}"
            if is_beside_frames
            else name[max(name.rfind(f"{_FRAMES_DIRECTORY}/"), 0) :]
            for name in table.image_names
        ]
        is_in_project = is_beside_frames or any(map(_is_project_path, names))
        image_directory = self.image_directory
        if image_directory is None and is_in_project:
            image_directory = self._project_directory
        located = locate_images(names, file, image_directory)
        return [
            ImageInfo(name, name, path)
            for name, (_, path) in zip(map(normalize_name, names), located, strict=True)
        ]

    def _get_limbs(self, names: list[str]) -> Limbs:
        """Return the config's limbs that join two of `names`. A new project has placeholders."""
        limbs = self._config.get("skeleton")
        return tuple(
            (names.index(str(limb[0])), names.index(str(limb[1])))
            for limb in (limbs if isinstance(limbs, list) else [])
            if isinstance(limb, list) and len(limb) == 2 and set(map(str, limb)) <= set(names)
        )


def _is_project_path(image_name: str) -> bool:
    return image_name.startswith(f"{_FRAMES_DIRECTORY}/")


def _is_config_file(path: Path) -> bool:
    return path.suffix.lower() in _YAML_SUFFIXES and bool(_CONFIG_KEY.search(read_prefix(path)))


def _list_label_files(directory: Path, suffix: str) -> list[Path]:
    files = list_by_suffix(directory, suffix)
    return [file for file in files if file.name.lower().startswith(LABEL_FILE_PREFIX)]


def _group_by_individual(
    table: LabelTable, names: list[str], skipped_individual: str | None
) -> np.ndarray:
    """Return the keypoints (rows, individuals, K, 3) of `table`, in the order of `names`."""
    individuals = list(dict.fromkeys(individual for individual, _ in table.columns))
    keypoints = np.zeros((len(table.points), len(individuals), len(names), 3))
    for (individual, name), points in zip(table.columns, table.points.swapaxes(0, 1), strict=True):
        if individual != skipped_individual:
            is_labelled = ~np.isnan(points[:, :1])
            values = np.hstack([np.nan_to_num(points), 2 * is_labelled])
            keypoints[:, individuals.index(individual), names.index(name)] = values
    return keypoints
