"""Matches the entries of a results file or a box file to images."""

import filecmp
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from crnet_jax.errors import check_input
from crnet_jax.structures.annotations import AnnotatedImage, ImageId
from input_pipeline.formats.image_files import normalize_name
from input_pipeline.formats.split_names import find_split_name

_PathParts = tuple[str, ...]


class ImageReference(NamedTuple):
    """Identifies an image in a results file, a box file, a dataset or a command line."""

    id: ImageId | None
    name: str | None
    path: str | None = None
    """The absolute local path, if known."""

    @classmethod
    def from_image(cls, image: AnnotatedImage) -> ImageReference:
        """Return the reference to a dataset image."""
        path = os.path.abspath(image.file) if isinstance(image.file, str) else None  # noqa: PTH100
        return cls(image.id, image.file_name, path)

    @classmethod
    def from_path(cls, path: Path) -> ImageReference:
        """Return the reference to a file. Only a COCO name, as 000000397133.jpg, gives an id."""
        match = re.fullmatch(r"(?:COCO_\w+_)?(\d{12})", path.stem)
        absolute_path = os.path.abspath(path)  # noqa: PTH100 (must not resolve symlinks)
        return cls(int(match[1]) if match else None, absolute_path, absolute_path)


def match_images(
    references: Iterable[ImageReference], images: Sequence[ImageReference]
) -> dict[ImageReference, int]:
    """Match `references` to `images`.

    A reference with a name matches the image whose path has the most trailing components in
    common with it. If several names match an image, the longest match wins. A reference without
    a name is matched by its id.

    Returns:
        The index in `images` of each reference that has a match.

    Raises:
        InputError: if a reference matches several images equally, or an image several names.
    """
    unique_references = list(dict.fromkeys(references))
    named = [reference for reference in unique_references if reference.name]
    unnamed = [reference for reference in unique_references if not reference.name]
    return _match_ids(unnamed, images) | _match_names(named, images)


def _match_ids(
    references: list[ImageReference], images: Sequence[ImageReference]
) -> dict[ImageReference, int]:
    if not references:
        return {}
    by_id = {str(image.id): index for index, image in enumerate(images) if image.id is not None}
    by_stem = defaultdict(set)
    for index, image in enumerate(images):
        # Ultralytics writes a file's stem as its id, as a number where it is numeric.
        stem = PurePosixPath(image.name or "").stem
        if image.id == image.name or (image.id is None and not stem.isdecimal()):
            by_stem[stem].add(index)
            by_stem[str(int(stem)) if stem.isdecimal() else stem].add(index)
    matches = {}
    for reference in references:
        key = str(reference.id)
        indices = [by_id[key]] if key in by_id else sorted(by_stem.get(normalize_name(key), ()))
        _check_unique(f"image_id {reference.id}", [images[index].name for index in indices])
        if indices:
            matches[reference] = indices[0]
    return matches


def _match_names(
    references: list[ImageReference], images: Sequence[ImageReference]
) -> dict[ImageReference, int]:
    if not references:
        return {}
    # Keys are trailing path components. `by_name_suffix` has only those that cover the whole name.
    by_suffix: dict[_PathParts, list[int]] = defaultdict(list)
    by_name_suffix: dict[_PathParts, list[int]] = defaultdict(list)
    by_suffix_and_id: dict[tuple[_PathParts, str], list[int]] = defaultdict(list)
    for index, image in enumerate(images):
        name_length = len(_split_path(image.name))
        for suffix in _list_suffixes(_split_path(image.path or image.name)):
            by_suffix[suffix].append(index)
            if len(suffix) >= name_length:
                by_name_suffix[suffix].append(index)
            if image.id is not None:
                by_suffix_and_id[suffix, str(image.id)].append(index)

    candidates_by_image: dict[int, list[tuple[int, ImageReference]]] = defaultdict(list)
    for reference in references:
        suffixes = _list_suffixes(_split_path(reference.path or reference.name))
        suffix = next((suffix for suffix in suffixes if suffix in by_suffix), ())
        # The common suffix must cover one of the two names, unless the ids agree as well.
        covers_reference = len(suffix) >= len(_split_path(reference.name))
        same_id_indices = by_suffix_and_id.get((suffix, str(reference.id)), [])
        candidate_indices = (by_suffix if covers_reference else by_name_suffix).get(suffix, [])
        if len(candidate_indices) != 1 and same_id_indices:
            candidate_indices = same_id_indices
        indices = [
            index
            for index in candidate_indices
            if _is_same_image(reference, images[index], len(suffix))
        ]
        _check_unique(reference.name, [images[index].name for index in indices])
        if indices:
            candidates_by_image[indices[0]].append((len(suffix), reference))

    matches: dict[ImageReference, int] = {}
    for index, candidates in candidates_by_image.items():
        max_length = max(length for length, _ in candidates)
        best_references = [reference for length, reference in candidates if length == max_length]
        names = {"/".join(_split_path(reference.name)) for reference in best_references}
        _check_unique(images[index].name, sorted(names))
        matches |= dict.fromkeys(best_references, index)
    return matches


def _is_same_image(reference: ImageReference, image: ImageReference, suffix_length: int) -> bool:
    """Return whether two paths with `suffix_length` equal trailing components are one image."""
    reference_parts = _split_path(reference.path or reference.name)
    image_parts = _split_path(image.path or image.name)
    if suffix_length == min(len(reference_parts), len(image_parts)):
        return True
    # The directories differ, so the reference is to a copy or to another image of that name.
    if image.path and Path(image.path).is_file():
        sibling = (
            Path(image.path).parents[suffix_length].joinpath(*reference_parts[-suffix_length - 1 :])
        )
        for file in Path(reference.path or reference.name or ""), sibling:
            if file.is_file():
                return filecmp.cmp(file, image.path, shallow=False)
    splits = {
        find_split_name(parts[-suffix_length - 1]) for parts in (reference_parts, image_parts)
    }
    return len(splits - {None}) < 2


def _check_unique(subject: str | None, names: Sequence[str | None]) -> None:
    check_input(
        len(names) <= 1,
        f"{subject} is ambiguous between {' and '.join(map(str, names[:2]))}, as several files "
        "have that name; give each entry a file_name that includes its directories",
    )


def _split_path(name: str | None) -> _PathParts:
    return tuple(
        part for part in normalize_name(name or "").split("/") if part not in ("", ".", "..")
    )


def _list_suffixes(parts: _PathParts) -> list[_PathParts]:
    return [parts[start:] for start in range(len(parts))]
