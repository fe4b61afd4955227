"""Reads MPII Human Pose: the official release, HRNet-style JSON, and ground truth for scoring."""

import functools
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from crnet_jax.errors import check_input
from crnet_jax.io.files import convert_json, read_json
from crnet_jax.structures.known_skeletons import MPII
from input_pipeline.dataset import Dataset
from input_pipeline.formats.base import DatasetFormat
from input_pipeline.formats.json_files import disable_garbage_collection, is_json_array
from input_pipeline.formats.mpii import matlab
from input_pipeline.formats.mpii.records import (
    HEAD_SIZE_PER_DIAGONAL,
    MpiiImageRecord,
    Person,
    create_mpii_dataset,
    create_person,
    parse_person,
)
from input_pipeline.formats.mpii.release import read_release_records
from input_pipeline.formats.split_names import WHOLE_SPLIT

_RELEASE_PATTERN = "mpii_human_pose_v1*.mat"
_MULTI_PERSON_PROTOCOL = "mpii"
_SINGLE_PERSON_PROTOCOL = "mpii-single"


class _JsonEntry(msgspec.Struct):
    image: str
    center: tuple[float, float]
    scale: float
    joints: list[tuple[float, float]] | None = None
    joints_vis: list[float] | None = None


class MpiiFormat(DatasetFormat):
    """The MPII release, a `.mat` or `.h5` ground truth file, or an HRNet-style JSON list."""

    @classmethod
    def can_read(cls, path: Path) -> bool:
        """Accept a `.mat` or `.h5` file, or a JSON file whose top-level value is a list."""
        return _is_matlab_file(path) or is_json_array(path)

    @classmethod
    def find_root_files(cls, directory: Path) -> list[Path]:
        """Return the release files in `directory` and its immediate subdirectories."""
        return [*directory.glob(_RELEASE_PATTERN), *directory.glob(f"*/{_RELEASE_PATTERN}")]

    def list_splits(self) -> list[str]:
        """Return `train` and `test` for the release. The other files are undivided."""
        if _is_matlab_file(self.path) and "RELEASE" in self._variables:
            return ["train", "test"]
        return [WHOLE_SPLIT]

    def read_split(self, split: str) -> Dataset:
        """Read `split`, with the multi-person or single-person protocol that its layout implies."""
        with disable_garbage_collection():
            if not _is_matlab_file(self.path):
                records = _read_json_records(self.path)
                protocol = _SINGLE_PERSON_PROTOCOL
            elif "RELEASE" in self._variables:
                release = self._variables["RELEASE"]
                records = read_release_records(release, self.path, is_train=split == "train")
                protocol = _MULTI_PERSON_PROTOCOL
            else:
                with matlab.translate_layout_errors(self.path, "MPII ground truth"):
                    records, protocol = _parse_ground_truth(self._variables)
            return create_mpii_dataset(records, protocol, self.path, self.image_directory)

    @functools.cached_property
    def _variables(self) -> dict[str, Any]:
        return matlab.read_variables(self.path)


def _is_matlab_file(path: Path) -> bool:
    return path.suffix.lower() in matlab.SUFFIXES and not path.is_dir()


def _read_json_records(path: Path) -> list[MpiiImageRecord]:
    """Read HRNet-style JSON, which is a list with one entry per person."""
    content = read_json(path, list)
    check_input(
        not content or (isinstance(content[0], dict) and "image" in content[0]),
        f"{path}: is a list, but not of MPII entries with an image key; "
        "detections and results are not annotations",
    )
    records: dict[str, MpiiImageRecord] = {}
    for row, entry in enumerate(convert_json(content, list[_JsonEntry], path)):
        keypoints = np.array(entry.joints) if entry.joints else np.full((len(MPII), 2), np.nan)
        flags = np.array(entry.joints_vis) if entry.joints_vis else keypoints.min(axis=1) > 0
        check_input(
            len(keypoints) == len(flags) == len(MPII),
            f"{path}: entry {row}, of {entry.image}, must have {len(MPII)} joints and joints_vis, "
            f"got {len(keypoints)} and {len(flags)}",
        )
        keypoints = np.where(flags[:, None] > 0, keypoints, np.nan)
        record = records.setdefault(entry.image, MpiiImageRecord(entry.image, [], []))
        record.groups.append(([len(record.people)], row))
        record.people.append(create_person(keypoints, entry.center, entry.scale))
    return list(records.values())


def _parse_ground_truth(variables: dict[str, Any]) -> tuple[list[MpiiImageRecord], str]:
    """Return one unnamed record per group of a ground truth file, and the protocol."""
    if people := _parse_single_people(variables):
        groups = [[person] for person in people]
        protocol = _SINGLE_PERSON_PROTOCOL
    else:
        annolists = [
            value for value in variables.values() if matlab.list_structs(value, "annorect")
        ]
        check_input(
            len(annolists) == 1 and "pred" not in variables,
            f"has the variables {', '.join(variables)}, which match no MPII ground truth layout",
        )
        groups = [
            list(map(parse_person, matlab.list_structs(entry, "annorect")))
            for entry in matlab.list_structs(annolists[0])
        ]
        protocol = _MULTI_PERSON_PROTOCOL
    records = [
        MpiiImageRecord("", group, [(list(range(len(group))), row)])
        for row, group in enumerate(groups)
    ]
    return records, protocol


def _parse_single_people(variables: dict[str, Any]) -> list[Person]:
    """Return the people of a single-person ground truth file, or none for another layout."""
    if "pos_gt_src" in variables:  # Tompson's layout, which HRNet and MMPose ship
        keypoints = np.atleast_3d(variables["pos_gt_src"]).transpose(2, 0, 1).astype(float)
        keypoints[variables["jnt_missing"].T > 0] = np.nan
        corners = np.atleast_3d(variables["headboxes_src"]).astype(float)
        head_sizes = HEAD_SIZE_PER_DIAGONAL * np.linalg.norm(corners[1] - corners[0], axis=0)
    elif "part" in variables:  # Newell's HDF5 layout, with zeros for an unlabelled keypoint
        is_labelled = variables["part"].any(axis=2, keepdims=True)
        keypoints = np.where(is_labelled, variables["part"], np.nan)
        head_sizes = variables["normalize"]
    else:
        return []
    keypoints = keypoints.reshape(len(head_sizes), len(MPII), 2)
    return [
        create_person(points, position=[np.nan, np.nan], head_size=head_size)
        for points, head_size in zip(keypoints, head_sizes, strict=True)
    ]
