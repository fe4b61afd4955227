"""Finds the images of a YOLO-pose split, and their label files."""

import os
import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from crnet_jax.errors import check_input
from crnet_jax.io.files import read_text
from crnet_jax.io.media_files import is_image_file, list_files
from input_pipeline.dataset import Problem
from input_pipeline.formats.image_files import normalize_name

_LABEL_LINE = re.compile(rb"\W*\d+([.,]\d*)?(\s+[-+.,\de]+){4}")


def resolve_location(config_file: Path, root: str | None, location: str) -> Path:
    """Resolve a split's location to an image directory or a list file.

    Locations often come from another machine, and Roboflow prefixes each with a spurious `../`.

    Args:
        config_file: the YAML file.
        root: the value of its `path` key.
        location: the value of the split's key.

    Returns:
        The first candidate path that exists, or the first candidate if none does.
    """
    root = (root or "").replace("\\", "/")
    location = location.replace("\\", "/")
    directory = config_file.parent
    bases = [directory / root, directory, directory / Path(root).name]
    candidates = [
        base / name for name in (location.removeprefix("../"), location) for base in bases
    ]
    path = next(filter(Path.exists, candidates), None)
    if path is None and re.match(r"/|\w:/", location):
        path = _find_path(location, bases)
    return Path(os.path.normpath(path or candidates[0]))


def list_images(location: Path, config_file: Path) -> list[Path]:
    """Return the images in the directory `location`, or those that the text file lists.

    Args:
        location: an image directory, or a text file with one image path per line.
        config_file: the YAML file. Listed paths may be relative to its directory.

    Raises:
        InputError: if `location` does not exist, or has no images.
    """
    check_input(location.exists(), f"{config_file}: {location} does not exist")
    if location.is_dir():
        images = list(filter(is_image_file, list_files(location)))
    else:
        lines = (line.strip().replace("\\", "/") for line in read_text(location).splitlines())
        bases = list(dict.fromkeys([location.parent, config_file.parent]))
        images = [_find_path(line, bases) or location.parent / line for line in lines if line]
    check_input(images, f"{location}: contains no images")
    return images


def _find_path(name: str, bases: Collection[Path]) -> Path | None:
    """Remove leading components of `name` until it exists in one of `bases`."""
    parts = PurePosixPath(name).parts
    candidates = (base.joinpath(*parts[start:]) for start in range(len(parts)) for base in bases)
    return next(filter(Path.exists, candidates), None)


class LabelIndex:
    """Finds label files in the `labels` directory parallel to `images`, or beside the images.

    Args:
        legacy: search one directory only, case-sensitively, as releases up to 0.5 did.
    """

    def __init__(self, legacy: bool) -> None:
        self._legacy = legacy
        self._files_by_directory: dict[Path, dict[str, Path]] = {}
        self._label_directories: dict[Path, list[Path]] = {}

    def find_label_files(self, image: Path) -> list[Path]:
        """Return the files that may contain the labels of `image`, the preferred one first."""
        if image.parent not in self._label_directories:
            self._label_directories[image.parent] = self._list_label_directories(image.parent)
        stem = normalize_name(image.stem)
        listings = map(self._index_directory, self._label_directories[image.parent])
        return [listing[stem] for listing in listings if stem in listing]

    def find_problems(self, location: Path, images: list[Path]) -> list[Problem]:
        """Report label files that none of `images` uses, and a `location` without any labels."""
        label_files = {image: self.find_label_files(image) for image in images}
        problems = []
        for image, candidates in label_files.items():
            for shadowed in candidates[1:]:
                if _has_labels(shadowed) and shadowed.read_bytes() != candidates[0].read_bytes():
                    message = f"{shadowed}: is not read, because {image} uses {candidates[0]}"
                    problems.append(Problem(message, is_fatal=False))
        if not any(label_files.values()):
            message = f"{location}: none of its {len(images)} images has a label file"
            problems.append(Problem(f"{message}, so all count as background", is_fatal=False))
        if location.is_dir() and not self._legacy:
            directories = filter(Path.is_dir, self._list_label_directories(location))
            unused_files = {file for directory in directories for file in list_files(directory)}
            unused_files.difference_update(*label_files.values())
            problems += [
                Problem(f"{file}: has labels, but {location} has no image of that name")
                for file in sorted(unused_files)
                if file.suffix.lower() == ".txt" and _has_labels(file)
            ]
        return problems

    def _list_label_directories(self, image_directory: Path) -> list[Path]:
        directory = Path(os.path.abspath(image_directory))  # noqa: PTH100 (must not resolve symlinks)
        parts = directory.parts
        indices = [index for index, part in enumerate(parts) if part.lower() == "images"]
        parallel_directories = []
        if indices:
            before, after = parts[: indices[-1]], parts[indices[-1] + 1 :]
            parallel_directories = [Path(*before, name, *after) for name in ("labels", "Labels")]
        if self._legacy:
            return parallel_directories[:1] if "images" in parts else [directory]
        # On a case-insensitive file system, both spellings are one directory.
        existing_directories = list(filter(Path.is_dir, parallel_directories))
        return [*existing_directories[:1], directory, directory / "labels"]

    def _index_directory(self, directory: Path) -> dict[str, Path]:
        if directory not in self._files_by_directory:
            files = sorted(directory.glob("*.txt", case_sensitive=self._legacy))
            self._files_by_directory[directory] = {
                normalize_name(file.stem): file for file in files
            }
        return self._files_by_directory[directory]


def _has_labels(file: Path) -> bool:
    """Return whether a text file starts with a class and a box, unlike `classes.txt`."""
    with file.open("rb") as stream:
        return bool(_LABEL_LINE.match(stream.read(1024)))
