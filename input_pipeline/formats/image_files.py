"""Resolves the image names of an annotation file, which may come from another machine."""

import itertools
import os
import posixpath
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from input_pipeline.formats.split_names import find_split_name

COCO_FILE_NAME = re.compile(
    r"(?:person_keypoints|image_info)_(?P<split>.+?)(?P<year>\d{4})?\.json", re.IGNORECASE
)

_ANNOTATION_DIRECTORY_NAME = re.compile(r"annot(ations)?|json|mpii_human_pose_v1.*", re.IGNORECASE)
_MAX_SAMPLED_NAMES = 20


def locate_images(
    names: Sequence[str], annotation_file: Path, image_directory: Path | None
) -> list[tuple[str, str]]:
    """Resolve image names against the candidate directory that contains most of them.

    Leading directories common to all names, such as `C:/data/frames`, are removed if that finds
    more files. If no file exists, the first candidate is used, and validation reports the images.

    Args:
        names: the image names as the annotation file has them.
        annotation_file: determines the default candidate directories, and the split.
        image_directory: replaces the default candidate directories.

    Returns:
        The normalized name and the path of each image.
    """
    names = [name.replace("\\", "/") for name in names]
    common_prefix = posixpath.commonprefix(names)
    prefix_lengths = [0, *(match.end() for match in re.finditer("/", common_prefix))]
    sampled_names = names[:: len(names) // _MAX_SAMPLED_NAMES + 1]

    def count_existing_files(candidate: tuple[int, str]) -> int:
        length, directory = candidate
        return sum(_is_file(_join_path(directory, name[length:])) for name in sampled_names)

    directories = map(str, _list_candidate_directories(annotation_file, image_directory))
    candidates = itertools.product(prefix_lengths, directories)
    prefix_length, directory = max(candidates, key=count_existing_files)
    relative_names = [name[prefix_length:] for name in names]
    return [(normalize_name(name), _join_path(directory, name)) for name in relative_names]


def normalize_name(name: str) -> str:
    """Return a file name with forward slashes, in Unicode normalization form NFC."""
    return unicodedata.normalize("NFC", name.replace("\\", "/"))


def _join_path(directory: str, name: str) -> str:
    """Join in the Unicode form that exists on disk. Systems store names as either NFC or NFD."""
    path = posixpath.join(directory, name)
    if name.isascii():
        return path
    normalized_paths = [
        posixpath.join(directory, unicodedata.normalize(form, name)) for form in ("NFC", "NFD")
    ]
    return next(filter(_is_file, [path, *normalized_paths]), path)


def _is_file(path: str) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (pathlib raises for a name that is too long)


def _list_candidate_directories(annotation_file: Path, image_directory: Path | None) -> list[Path]:
    """Return the directories that may contain the images, split-specific ones first."""
    if image_directory is not None:
        bases = [image_directory]
    else:
        parent = annotation_file.parent
        roots = [parent]
        if _ANNOTATION_DIRECTORY_NAME.fullmatch(annotation_file.absolute().parent.name):
            roots.insert(0, parent.parent if parent.name else Path(".."))
        bases = [root / name for root in roots for name in ("", "images", "data")]
    split_directories = []
    for base in bases:
        split_directories += _find_split_directories(base, annotation_file)
    return split_directories + bases


def _find_split_directories(base: Path, annotation_file: Path) -> list[Path]:
    """Return the directories in `base` that are named after the split of `annotation_file`."""
    exact_names = [annotation_file.stem]
    if match := COCO_FILE_NAME.fullmatch(annotation_file.name):
        exact_names.insert(0, match["split"].removesuffix("-dev") + (match["year"] or ""))
    directories = [base / name for name in exact_names if (base / name).is_dir()]
    if split := find_split_name(annotation_file.name):
        matches = [path for path in sorted(base.glob("*/")) if find_split_name(path.name) == split]
        # `train2017` is tried before `train2014` for `instances_train2017.json`.
        directories += sorted(matches, key=lambda path: path.name not in annotation_file.name)
    return [path for directory in directories for path in (directory, directory / "images")]
