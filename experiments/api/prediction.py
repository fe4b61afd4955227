"""Runs a model over image and video files or a live source, and writes drawings and the poses."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from crnet_jax.errors import InputError, check_input, escape_line
from crnet_jax.inference.estimator import Estimator
from crnet_jax.io.images import write_image
from crnet_jax.io.media_files import is_container_file, is_image_file, is_video_file, list_files
from crnet_jax.log import logger
from crnet_jax.progress import track_progress
from crnet_jax.structures.poses import Poses
from crnet_jax.threads import map_in_threads
from experiments.reporting.pose_files import POSE_FILES, PoseFileWriter
from experiments.reporting.track_files import TRACK_FORMATS, TrackFileWriter

if TYPE_CHECKING:
    from crnet_jax.video.frames import Frame
    from crnet_jax.video.live import LiveSource

_NOMINAL_LIVE_FRAME_RATE = Fraction(30)  # of the drawing, whose frames have their own timestamps
_IMAGE_DRAWING_SUFFIX = ".poses.jpg"
_VIDEO_DRAWING_SUFFIX = ".poses.mp4"
_TRACK_SUFFIXES = tuple(track_format.suffix for track_format in TRACK_FORMATS.values())


class InputFiles(NamedTuple):
    """The files to predict on."""

    images: Sequence[Path]
    videos: Sequence[Path] = ()
    others: Sequence[Path] = ()
    """The files in the searched directories that are neither images nor videos."""


@dataclass
class PredictionSummary:
    """The counts of a call to `predict_files`. The fields are keys of `predict --json`."""

    images: int = 0
    videos: int = 0
    frames: int = 0
    poses: int = 0
    reached_max_people: int = 0
    """The number of images and frames whose confident poses reached the `max_people` limit."""
    errors: list[str] = field(default_factory=list)
    """A message for each file that could not be read completely."""

    def record_error(self, error: InputError) -> None:
        """Log and record that a file could not be read."""
        self.errors.append(str(error))
        logger.warning(f"could not read {escape_line(error)}")


def find_inputs(inputs: Sequence[Path]) -> InputFiles:
    """Classify the files in `inputs`, and list each once.

    Directories are searched recursively, without hidden files and the outputs of `predict_files`.

    Raises:
        InputError: if a path does not exist, or a directory has no images or videos.
    """
    media: dict[str, Path] = {}
    others: dict[str, Path] = {}
    for input_path in inputs:
        check_input(input_path.exists(), f"{input_path}: no such file or directory")
        if not input_path.is_dir():
            media.setdefault(_get_absolute_path(input_path), input_path)
            continue
        paths = [path for path in list_files(input_path) if not _is_output(path)]
        is_media = [is_container_file(path) or is_image_file(path) for path in paths]
        check_input(any(is_media), f"{input_path}: contains no images or videos")
        for path, is_media_file in zip(paths, is_media, strict=True):
            group = media if is_media_file else others
            group.setdefault(_get_absolute_path(path), path)
    is_video = {path: is_video_file(path) for path in media.values()}
    return InputFiles(
        [path for path in is_video if not is_video[path]],
        [path for path in is_video if is_video[path]],
        [path for key, path in others.items() if key not in media],
    )


def _is_output(path: Path) -> bool:
    is_drawing = path.name.endswith((_IMAGE_DRAWING_SUFFIX, _VIDEO_DRAWING_SUFFIX))
    return is_drawing or path.name in POSE_FILES.values() or path.name.endswith(_TRACK_SUFFIXES)


def predict_files(
    estimator: Estimator,
    inputs: InputFiles,
    pose_writer: PoseFileWriter,
    draw: bool = True,
    boxes: Sequence[np.ndarray] | str | None = None,
    track_formats: Sequence[str] = (),
    **tracking: Any,
) -> PredictionSummary:
    """Predict on the images and then on each video, and write the poses.

    Args:
        estimator: the model.
        inputs: the files to predict on.
        pose_writer: receives the poses. The drawings go into its directory.
        draw: write a drawing of each image and video.
        boxes: the boxes of each image, or `WHOLE_IMAGE`. Only the latter applies to videos too.
        track_formats: the `TRACK_FORMATS` to write for each video.
        **tracking: arguments of `Estimator.video`. `min_score` also filters the images' poses.

    Returns:
        The counts, and an error message for each unreadable file, which is skipped.

    Raises:
        InputError: if an output would overwrite an input, or a file that is not an earlier output.
    """
    output_stems = _get_output_stems(inputs, pose_writer.directory)
    drawing_paths = _get_drawing_paths(inputs, output_stems) if draw else {}
    images = inputs.images
    summary = PredictionSummary()

    def create_track_writer(video: Path) -> TrackFileWriter:
        paths = {
            name: Path(output_stems[video] + TRACK_FORMATS[name].suffix) for name in track_formats
        }
        return TrackFileWriter(video, estimator.config.skeleton, paths)

    if track_formats:
        for video in inputs.videos:
            with create_track_writer(video):  # fails before the first prediction
                pass

    def filter_and_draw(item: tuple[int, Poses]) -> tuple[int, Poses]:
        index, poses = item
        poses = poses.select(poses.scores >= tracking.get("min_score", 0))
        if draw:
            write_image(drawing_paths[images[index]], poses.draw())
        return index, poses

    def predict_video(path: Path) -> None:
        from crnet_jax.video.reader import read_header

        header = read_header(path)
        with ExitStack() as stack:
            track_writer = stack.enter_context(create_track_writer(path)) if track_formats else None
            frames = estimator.video(path, boxes=boxes, **tracking)
            if draw:
                frames = _draw_frames(frames, drawing_paths[path], header.frame_rate, stack)
            for frame in track_progress(frames, "frame", header.frame_count):
                if track_writer is not None:
                    track_writer.append_frame(frame)
                _write_frame(frame, path.as_posix(), len(images), estimator, pose_writer, summary)
        summary.videos += 1

    stream = estimator.stream(images, summary.record_error, boxes)
    for index, poses in track_progress(
        map_in_threads(filter_and_draw, stream), "image", len(images)
    ):
        pose_writer.append_poses(poses, estimator.config, index + 1, images[index].as_posix())
        summary.reached_max_people += poses.reached_max_people
        summary.images += 1
    for path in inputs.videos:
        try:
            predict_video(path)
        except InputError as error:
            summary.record_error(error)
    summary.poses = pose_writer.pose_count
    return summary


def predict_live(
    estimator: Estimator,
    source: LiveSource,
    pose_writer: PoseFileWriter,
    draw: bool = True,
    boxes: str | None = None,
    **tracking: Any,
) -> PredictionSummary:
    """Predict on `source` until it ends, fails, or gets Ctrl-C. See `predict_files`.

    Raises:
        InputError: if an output exists. Unlike those of a file, it could not be computed again.
    """
    drawing_path = pose_writer.directory / (source.file_stem + _VIDEO_DRAWING_SUFFIX)
    for path in drawing_path, *(pose_writer.directory / name for name in POSE_FILES.values()):
        check_input(not path.exists(), f"{path}: already exists; a live source needs another --out")
    summary = PredictionSummary(videos=1)
    try:
        with suppress(KeyboardInterrupt), ExitStack() as stack:
            frames = estimator.video(source.address, boxes=boxes, **tracking)
            if draw:
                frames = _draw_frames(frames, drawing_path, _NOMINAL_LIVE_FRAME_RATE, stack)
            logger.info(f"reading {escape_line(source)}; press Ctrl-C to stop")
            for frame in track_progress(frames, "frame", 0):
                _write_frame(frame, str(source), 0, estimator, pose_writer, summary)
    except InputError as error:
        summary.record_error(error)
    summary.poses = pose_writer.pose_count
    return summary


def _write_frame(
    frame: Frame,
    video_name: str,
    image_count: int,
    estimator: Estimator,
    pose_writer: PoseFileWriter,
    summary: PredictionSummary,
) -> None:
    """Write the poses of `frame`. Its id follows those of the images and of the earlier frames."""
    image_id = image_count + summary.frames + 1
    metadata = {"frame": frame.index, "time": round(frame.time, 6)}
    pose_writer.append_poses(frame.poses, estimator.config, image_id, video_name, **metadata)
    summary.frames += 1
    summary.reached_max_people += frame.poses.reached_max_people


def _draw_frames(
    frames: Iterable[Frame], path: Path, frame_rate: Fraction, stack: ExitStack
) -> Iterator[Frame]:
    """Yield each of `frames`, and then draw it into the video at `path`, which `stack` closes."""
    from crnet_jax.video.writer import VideoWriter

    writer = None
    for frame in frames:
        yield frame
        if writer is None:
            writer = stack.enter_context(closing(VideoWriter(path, frame_rate, frame.image.shape)))
        writer.write(frame.time, frame.draw())


def _get_output_stems(inputs: InputFiles, output_directory: Path) -> dict[Path, str]:
    """Map each input to the prefix of its outputs, which keeps its name and relative path."""
    paths = [*inputs.images, *inputs.videos]
    root = os.path.commonpath([Path(_get_absolute_path(path)).parent for path in paths])
    return {path: str(output_directory / os.path.relpath(path, root)) for path in paths}


def _get_drawing_paths(inputs: InputFiles, output_stems: dict[Path, str]) -> dict[Path, Path]:
    suffixes = dict.fromkeys(inputs.images, _IMAGE_DRAWING_SUFFIX)
    suffixes |= dict.fromkeys(inputs.videos, _VIDEO_DRAWING_SUFFIX)
    resolved_inputs = {path.resolve() for path in suffixes}
    drawing_paths = {}
    for path, suffix in suffixes.items():
        drawing_path = Path(output_stems[path] + suffix)
        check_input(
            drawing_path.resolve() not in resolved_inputs,
            f"{drawing_path} is an input; choose another --out",
        )
        drawing_paths[path] = drawing_path
    return drawing_paths


def _get_absolute_path(path: Path) -> str:
    """Normalize `path` without resolving symlinks, so that it keeps the user's file name."""
    return os.path.normpath(path.absolute())
