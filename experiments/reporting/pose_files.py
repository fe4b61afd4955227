"""Writes `poses.json` and `poses.csv` incrementally. Both are valid after each image."""

import csv
import io
import json
from collections.abc import Collection
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from crnet_jax.config import ModelConfig
from crnet_jax.io.files import attach_path_to_errors, write_atomically
from crnet_jax.io.outputs import claim_output, has_marker, is_keypoint_results_file
from crnet_jax.structures.poses import Poses

JSON_FILE = "poses.json"
CSV_FILE = "poses.csv"
POSE_FILES = {"coco": JSON_FILE, "csv": CSV_FILE}
"""The file of each format that holds the poses of all inputs."""

_COLUMNS = "file_name", "frame", "time", "track_id", "score"
_FORMULA_PREFIXES = "=", "+", "-", "@"


class PoseFileWriter(ExitStack):
    """A context manager that locks and writes the prediction files.

    The files of an earlier run are replaced only when the first result is appended. Entering raises
    `InputError` if a path is locked, or exists and is not a results file.

    Args:
        directory: the output directory.
        names: the values of `POSE_FILES` to write.
    """

    def __init__(self, directory: Path, names: Collection[str] = POSE_FILES.values()) -> None:
        super().__init__()
        self.directory = directory
        self.pose_count = 0
        self._names = names
        self._files: dict[str, _AppendableFile] = {}

    def __enter__(self) -> Self:
        header = _format_rows([list(_COLUMNS)]).rstrip()
        replaceability_checks = {
            JSON_FILE: is_keypoint_results_file,
            CSV_FILE: lambda path: has_marker(path, header),
        }
        with ExitStack() as locks:
            for name in self._names:
                is_replaceable = replaceability_checks[name]
                locks.enter_context(
                    claim_output(self.directory / name, "a results file", is_replaceable)
                )
            self.push(locks.pop_all())
        return self

    def append_poses(
        self,
        poses: Poses,
        config: ModelConfig,
        image_id: int,
        file_name: str,
        **frame_metadata: float,
    ) -> None:
        """Append the predictions of one image to every file, or to none if a write fails.

        Args:
            poses: the predictions, in image coordinates.
            config: the model's config, which provides the category and the keypoint names.
            image_id: the `image_id` of the entries.
            file_name: the path of the image or video, or the name of a live source.
            **frame_metadata: the `frame` index and the `time` of a video frame.
        """
        if not self._names:
            self.pose_count += len(poses)
            return
        entries = poses.to_coco(image_id, config.category_id)
        for index, entry in enumerate(entries):
            entry |= {"file_name": file_name, **frame_metadata}
            if poses.track_ids is not None:
                entry["track_id"] = int(poses.track_ids[index])
            if poses.boxes is not None and poses.box_indices is not None:
                # The key is not `bbox`, from which pycocotools would take the area.
                box = poses.boxes[index].astype(float)
                entry["source_bbox"] = np.append(box[:2], box[2:] - box[:2]).round(2).tolist()
        json_content = ",".join(f"\n{json.dumps(entry)}" for entry in entries).encode()
        csv_content = _format_rows(
            [[*map(entry.get, _COLUMNS), *entry["keypoints"]] for entry in entries]
        )
        if not self._files:
            names = config.skeleton.names
            columns = (f"{name}_{part}" for name in names for part in ("x", "y", "score"))
            csv_header = _format_rows([[*_COLUMNS, *columns]])
            if JSON_FILE in self._names:
                self._create_file(JSON_FILE, b"[" + json_content, b"]")
            if CSV_FILE in self._names:
                self._create_file(CSV_FILE, csv_header + csv_content, b"")
        elif entries:
            separator = b"," if self.pose_count else b""
            self._append_to_files({JSON_FILE: separator + json_content, CSV_FILE: csv_content})
        self.pose_count += len(entries)

    def _create_file(self, name: str, content: bytes, trailer: bytes) -> None:
        path = self.directory / name
        write_atomically(path, content + trailer)
        file = self.enter_context(path.open("r+b", buffering=0))
        self._files[name] = _AppendableFile(path, file, len(content), trailer)

    def _append_to_files(self, contents: dict[str, bytes]) -> None:
        lengths = [file.length for file in self._files.values()]
        try:
            for name, file in self._files.items():
                file.append(contents[name])
        except BaseException:  # a full disk, or Ctrl-C between the two writes
            for file, length in zip(self._files.values(), lengths, strict=True):
                with suppress(OSError):
                    file.truncate(length)
            raise


@dataclass
class _AppendableFile:
    """A file that always ends with `trailer`, before which content is appended."""

    path: Path
    file: io.FileIO
    length: int
    """In bytes, without `trailer`."""
    trailer: bytes

    def append(self, content: bytes) -> None:
        """Write `content` and the trailer in one call, so a killed process leaves a valid file."""
        with attach_path_to_errors(self.path):
            self.file.seek(self.length)
            remainder = content + self.trailer
            while remainder:
                remainder = remainder[self.file.write(remainder) :]
        self.length += len(content)

    def truncate(self, length: int) -> None:
        """Discard the content after `length` bytes, and restore the trailer."""
        self.length = length
        self.file.truncate(length + len(self.trailer))
        self.append(b"")


def _format_rows(rows: list[list[Any]]) -> bytes:
    """Encode `rows` as CSV. All text is quoted, since some spreadsheets split at semicolons."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows(map(escape_csv_formula, row) for row in rows)
    return buffer.getvalue().encode(errors="backslashreplace")


def escape_csv_formula(cell: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_PREFIXES)
    return f"'{cell}" if is_formula else cell
