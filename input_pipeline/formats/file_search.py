"""Directory listing and selection of annotation files, shared by the formats."""

import re
from collections.abc import Sequence
from pathlib import Path

from crnet_jax.errors import InputError

_MAX_LISTED_FILES = 6
_EXPORT_KEY = re.compile(rb'"(images|annotations)"\s*:\s*\[|kpt_shape')


def list_by_suffix(directory: Path, *suffixes: str) -> list[Path]:
    """Return the sorted non-hidden entries of `directory` with one of `suffixes`, in any case."""
    paths: list[Path] = []
    for suffix in suffixes:
        paths += directory.glob(f"[!.]*{suffix}", case_sensitive=False)
    return sorted(paths)


def list_subdirectories(directory: Path) -> list[Path]:
    """Return the sorted non-hidden subdirectories of `directory`."""
    return sorted(directory.glob("[!.]*/"))


def has_exported_annotations(directory: Path) -> bool:
    """Return whether `directory` has COCO-style or YOLO-pose files, beside any other labels."""
    files = list_by_suffix(directory, ".json", ".yaml", ".yml")
    for subdirectory in list_subdirectories(directory):
        files += list_by_suffix(subdirectory, ".json")
    return any(_EXPORT_KEY.search(read_prefix(file)) for file in files)


def read_prefix(path: Path) -> bytes:
    """Return the first MiB of `path`, or nothing if it is not a readable file."""
    try:
        with path.open("rb") as file:
            return file.read(2**20)
    except OSError:
        return b""


def require_single_file(files: Sequence[Path]) -> Path:
    """Return the only item of `files`. Raise an `InputError` that lists them if there are more."""
    if len(files) == 1:
        return files[0]
    names = [str(file) for file in files[:_MAX_LISTED_FILES]]
    if len(files) > _MAX_LISTED_FILES:
        names.append("...")
    raise InputError(
        f"found {len(files)} annotation files; pass one of these files instead of their "
        f"directory: {', '.join(names)}"
    )
