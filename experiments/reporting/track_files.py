"""Writes a video's tracks for animal-pose tools: DeepLabCut's CSV file and SLEAP's .slp file."""

import csv
import itertools
import tempfile
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING, NamedTuple, Self

import numpy as np

from crnet_jax.errors import check_input
from crnet_jax.io.files import attach_path_to_errors
from crnet_jax.io.outputs import claim_output, has_marker
from crnet_jax.io.sleap import import_sleap_io
from crnet_jax.structures.skeleton import Skeleton
from experiments.reporting.pose_files import escape_csv_formula

if TYPE_CHECKING:
    from crnet_jax.video.frames import Frame

MAX_TRACK_COUNT = 1000
"""Both formats are read as dense arrays, whose size is the frame count times the track count."""

_SCORER = "crnet-jax"
_FRAME_END = 0  # a record with this track ID ends a frame


@dataclass
class _VideoTracks:
    """The tracked poses of a video, in a temporary file, since the header needs their count."""

    video: Path
    skeleton: Skeleton
    file: IO[bytes]
    track_count: int = 0
    frame_count: int = 0
    frame_shape: tuple[int, ...] = ()

    @property
    def record_type(self) -> np.dtype:
        """One pose: x, y and a score for each keypoint."""
        points = "points", np.float32, (len(self.skeleton), 3)
        return np.dtype([("track_id", np.int32), ("score", np.float32), points])

    @property
    def track_names(self) -> list[str]:
        return [f"individual{track_id}" for track_id in range(1, max(self.track_count, 1) + 1)]

    def iterate_frames(self) -> Iterator[list[np.void]]:
        """Yield the records of each frame."""
        self.file.flush()
        records = iter(np.memmap(self.file, self.record_type, mode="r"))
        for _ in range(self.frame_count):
            yield list(itertools.takewhile(lambda row: row["track_id"] != _FRAME_END, records))


def _write_deeplabcut_file(path: Path, tracks: _VideoTracks) -> None:
    """Write DeepLabCut's layout, which has a row of individuals only if there are several."""
    names = tracks.track_names
    body_parts = map(escape_csv_formula, tracks.skeleton.names)
    columns = itertools.product([_SCORER], names, body_parts, ("x", "y", "likelihood"))
    header = zip(("scorer", "individuals", "bodyparts", "coords"), *columns, strict=True)
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file)
        writer.writerows(row for row in header if len(names) > 1 or row[0] != "individuals")
        for index, records in enumerate(tracks.iterate_frames()):
            values = np.full((len(names), len(tracks.skeleton), 3), np.nan)
            for record in records:
                values[record["track_id"] - 1] = record["points"]
            writer.writerow([index, *values.round(4).ravel().tolist()])


def _write_sleap_file(path: Path, tracks: _VideoTracks) -> None:
    sleap_io = import_sleap_io()
    names, mirror = tracks.skeleton.names, tracks.skeleton.mirror or ()
    check_input(len(set(names)) == len(names), f"SLEAP needs distinct keypoint names, got {names}")
    skeleton = sleap_io.Skeleton(list(names), name=_SCORER)
    skeleton.add_edges([(names[start], names[end]) for start, end in tracks.skeleton.limbs])
    skeleton.add_symmetries(
        [(names[index], names[other]) for index, other in enumerate(mirror) if index < other]
    )
    file_name = tracks.video.absolute().as_posix()
    metadata = {"filename": file_name, "shape": (tracks.frame_count, *tracks.frame_shape)}
    video = sleap_io.Video(file_name, backend_metadata=metadata, open_backend=False)
    sleap_tracks = [sleap_io.Track(name) for name in tracks.track_names]

    frames = []
    for index, records in enumerate(tracks.iterate_frames()):
        instances = [
            sleap_io.PredictedInstance.from_numpy(
                record["points"][:, :2].astype(float),
                skeleton,
                point_scores=record["points"][:, 2],
                score=float(record["score"]),
                track=sleap_tracks[record["track_id"] - 1],
            )
            for record in records
        ]
        frames.append(sleap_io.LabeledFrame(video, index, instances))
    labels = sleap_io.Labels(frames, [video], [skeleton], sleap_tracks)
    labels.provenance["predictor"] = _SCORER
    sleap_io.save_slp(labels, str(path), verbose=False)


def _is_unedited_sleap_output(path: Path) -> bool:
    """Return whether `path` is an earlier output to which a user has added no label."""
    try:
        labels = import_sleap_io().load_slp(str(path.absolute()), open_videos=False, lazy=True)
    except Exception:  # a file in another format can raise any exception type
        return False
    return labels.provenance.get("predictor") == _SCORER and not labels.n_user_instances


class TrackFormat(NamedTuple):
    """A file format that has all tracks of one video."""

    suffix: str
    write: Callable[[Path, _VideoTracks], None]
    is_replaceable: Callable[[Path], bool]


TRACK_FORMATS = {
    "dlc": TrackFormat(
        ".dlc.csv", _write_deeplabcut_file, lambda path: has_marker(path, b"scorer,crnet-jax,")
    ),
    "slp": TrackFormat(".slp", _write_sleap_file, _is_unedited_sleap_output),
}


class TrackFileWriter(ExitStack):
    """A context manager that locks a video's files, and writes them on exit, also after an error.

    It writes nothing if it got no frame. Entering raises `InputError` if a path is locked, or has a
    file that is not an earlier output.

    Args:
        video: the input file.
        skeleton: the model's skeleton.
        paths: the output path for each of the `TRACK_FORMATS` to write.
    """

    def __init__(self, video: Path, skeleton: Skeleton, paths: Mapping[str, Path]) -> None:
        super().__init__()
        self._video = video
        self._skeleton = skeleton
        self._paths = paths
        self._display_scale = np.ones(2)

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            for name, path in self._paths.items():
                description = "an earlier prediction without a user's labels"
                stack.enter_context(
                    claim_output(path, description, TRACK_FORMATS[name].is_replaceable)
                )
            directory = next(iter(self._paths.values())).parent
            file = stack.enter_context(tempfile.TemporaryFile(dir=directory))
            self._tracks = _VideoTracks(self._video, self._skeleton, file)
            self.push(stack.pop_all())
        self.callback(self._write_files)
        return self

    def append_frame(self, frame: Frame) -> None:
        """Add the next frame, in the stored pixels of the video, which both tools use.

        Raises:
            InputError: if a track ID exceeds `MAX_TRACK_COUNT`.
        """
        tracks, poses = self._tracks, frame.poses
        assert poses.track_ids is not None
        track_count = int(poses.track_ids.max(initial=tracks.track_count))
        check_input(
            track_count <= MAX_TRACK_COUNT,
            f"{self._video}: frame {frame.index} exceeds the limit of {MAX_TRACK_COUNT} tracks in "
            f"--format {' '.join(self._paths)}; pass --instance-count, or use --format coco csv",
        )
        if not tracks.frame_count:
            from crnet_jax.video.reader import read_display_scale  # it loads FFmpeg

            self._display_scale = read_display_scale(self._video)
            height, width = (frame.image.shape[:2] / self._display_scale[::-1]).round()
            tracks.frame_shape = int(height), int(width), 3
        records = np.zeros(len(poses) + 1, tracks.record_type)
        records["track_id"] = [*poses.track_ids, _FRAME_END]
        records["score"][:-1] = poses.scores
        keypoints = (poses.keypoints + 0.5) / self._display_scale - 0.5
        records["points"][:-1] = np.dstack([keypoints, poses.keypoint_scores])
        tracks.file.write(records.tobytes())
        tracks.track_count = track_count
        tracks.frame_count += 1

    def _write_files(self) -> None:
        if not self._tracks.frame_count:
            return
        for name, path in self._paths.items():
            temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
            try:
                with attach_path_to_errors(path):
                    TRACK_FORMATS[name].write(temporary_path, self._tracks)
                    temporary_path.replace(path)
            finally:
                temporary_path.unlink(missing_ok=True)
