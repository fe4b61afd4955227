"""Reads the official MPII release, with the groups of its multi-person evaluation toolkit."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np

from crnet_jax.errors import InputError, check_input
from crnet_jax.log import logger
from input_pipeline.formats.mpii import matlab
from input_pipeline.formats.mpii.records import MpiiImageRecord, Person, parse_person

_GROUPS_FILE = "groups_v12.mat"

# The release lists these training images, but the MPII image archive lacks them.
_MISSING_IMAGES = {"002878268.jpg", "013401523.jpg", "040348287.jpg"}


def read_release_records(release: np.ndarray, path: Path, is_train: bool) -> list[MpiiImageRecord]:
    """Return the images of one split that have a scored group or a person to train on.

    Args:
        release: the `RELEASE` variable.
        path: the file that contains it. The groups file is searched for near it.
        is_train: select the training split instead of the test split.

    Raises:
        InputError: if a file has an unexpected layout, or the test split has no groups file.
    """
    with matlab.translate_layout_errors(path, "the MPII release"):
        (root,) = matlab.list_structs(release)
        entries = matlab.list_structs(root, "annolist")
    listed_groups = _read_groups_file(path, len(entries), is_required=not is_train)

    records = []
    result_rows = itertools.count()
    with matlab.translate_layout_errors(path, "the MPII release"):
        for index in np.flatnonzero(root["img_train"].astype(bool) == is_train):
            (image,) = matlab.list_structs(entries[index], "image")
            (video_id,) = matlab.get_scalars(entries[index], "vididx")
            name = str(image["name"].item())
            people = list(map(parse_person, matlab.list_structs(entries[index], "annorect")))
            single_indices = _parse_indices(root["single_person"].flat[index])
            scored_groups = _select_scored_groups(
                people, single_indices, listed_groups[index] if listed_groups else None
            )
            if is_train:
                scored_groups = [group for group in scored_groups if _has_keypoints(group, people)]
            grouped_indices = set(itertools.chain.from_iterable(scored_groups))
            ungrouped_indices = [
                member
                for member, person in enumerate(people)
                if person.has_keypoints and person.is_localized and member not in grouped_indices
            ]
            if not (scored_groups or ungrouped_indices) or (is_train and name in _MISSING_IMAGES):
                continue
            groups = [
                *((group, next(result_rows)) for group in scored_groups),
                *(([member], None) for member in ungrouped_indices),
            ]
            video = f"{video_id:.0f}" if video_id > 0 else None
            records.append(MpiiImageRecord(name, people, groups, video))
    return records


def _has_keypoints(group: list[int], people: list[Person]) -> bool:
    return any(people[member].has_keypoints for member in group)


def _select_scored_groups(
    people: list[Person], single_indices: list[int], listed_groups: list[list[int]] | None
) -> list[list[int]]:
    """Return the listed groups that have no `single_person` member.

    Without `listed_groups`, all labelled people that are not in `single_person` form one group.
    """
    if listed_groups is None:
        members = [
            index
            for index, person in enumerate(people)
            if person.has_keypoints and index not in single_indices
        ]
        return [members] if len(members) > 1 else []
    for member in itertools.chain.from_iterable(listed_groups):
        check_input(
            0 <= member < len(people),
            f"{_GROUPS_FILE} refers to person {member + 1} of an image with {len(people)} people",
        )
    return [group for group in listed_groups if group and set(group).isdisjoint(single_indices)]


def _read_groups_file(
    release_file: Path, image_count: int, is_required: bool
) -> list[list[list[int]]] | None:
    """Return each image's groups of person indices, or None if there is no groups file."""
    directories = release_file.parent, release_file.absolute().parent.parent
    candidates = [
        directory / subdirectory / _GROUPS_FILE
        for directory in directories
        for subdirectory in ("", "eval")
    ]
    path = next(filter(Path.is_file, candidates), None)
    if path is None:
        message = f"{_GROUPS_FILE}, from the MPII evaluation toolkit, is not beside {release_file}"
        if is_required:
            raise InputError(f"{message}, but the test split consists of its groups")
        logger.warning(
            f"{message}, so the people of an image who are not in single_person form one group"
        )
        return None
    variables = matlab.read_variables(path)
    with matlab.translate_layout_errors(path, "an MPII groups file"):
        groups = [list(map(_parse_indices, cell.flat)) for cell in variables["groups"].flat]
        check_input(
            len(groups) == image_count,
            f"has groups for {len(groups)} images, but the release has {image_count}",
        )
    return groups


def _parse_indices(cell: Any) -> list[int]:
    """Convert a cell of 1-based MATLAB indices to 0-based indices."""
    return [int(number) - 1 for number in np.ravel(cell)]
