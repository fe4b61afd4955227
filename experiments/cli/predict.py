"""`crnet predict`."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import tyro

from crnet_jax.errors import check_input, escape_line
from experiments.cli.arguments import InferenceFlags, ModelArgument
from experiments.cli.flag_types import (
    LOCAL_PATH,
    POSITIVE_INT,
    Switch,
    create_list_spec,
    describe_flag,
)
from experiments.cli.parsing import CommandArguments
from experiments.reporting.reports import Report

if TYPE_CHECKING:
    from crnet_jax.video.live import LiveSource
    from experiments.api.prediction import InputFiles

_FORMATS = "coco", "csv", "dlc", "slp"


def _parse_format(text: str) -> str:
    if text not in _FORMATS:
        raise ValueError(f"must be one of {', '.join(_FORMATS)}, got {text}")
    return text


@dataclass(frozen=True, kw_only=True)
class Arguments(CommandArguments):
    """Predict poses in images and videos, and write them to files, with drawings."""

    model: ModelArgument
    inputs: Annotated[
        list[str],
        tyro.conf.Positional,
        create_list_spec(str, "INPUT"),
        tyro.conf.arg(metavar="INPUT [INPUT ...]", help_behavior_hint="(required)"),
    ]
    """Images, videos, or directories to search; or one camera index or stream URL."""
    out: Annotated[Path, LOCAL_PATH, tyro.conf.arg(metavar="DIR")]
    """The output directory."""
    format: Annotated[Sequence[str], create_list_spec(_parse_format, "FORMAT")] = ("coco", "csv")
    """coco: poses.json. csv: poses.csv. dlc and slp: a DeepLabCut or SLEAP file for each video."""
    draw: bool = True
    """Write a drawing of each image and video."""
    boxes: Annotated[str | None, describe_flag("FILE", default="a detector's")] = None
    """Top-down: a COCO detections file, or whole-image."""
    min_score: Annotated[float | None, describe_flag(default="0 and 0.2")] = None
    """The minimum score of a pose in an image, and of one that starts a track in a video."""
    smooth: Switch = False
    """Videos: smooth the keypoints with a One Euro filter."""
    max_gap: Annotated[float | None, describe_flag("SECONDS", default="1")] = None
    """Videos: the time for which an undetected instance keeps its track id."""
    instance_count: Annotated[
        int | None, POSITIVE_INT, describe_flag(default="--max-instances, if that is set below 30")
    ] = None
    """Videos: the known number of instances. Each keeps its track id across any gap."""
    detection_interval: Annotated[int | None, POSITIVE_INT, describe_flag(default="30")] = None
    """Top-down videos: the most frames from one run of the detector to the next."""
    inference: tyro.conf.OmitArgPrefixes[InferenceFlags]


def run(args: Arguments) -> Report:
    """Predict on the inputs, and return a report that fails if a file could not be read."""
    from crnet_jax import load
    from crnet_jax.log import logger
    from experiments.api.box_sources import get_file_boxes
    from experiments.api.prediction import InputFiles, find_inputs, predict_files, predict_live
    from experiments.reporting.pose_files import JSON_FILE, POSE_FILES, PoseFileWriter

    live_source = _get_live_source(args)
    inputs = InputFiles([]) if live_source else find_inputs(list(map(Path, args.inputs)))
    tracking = _get_tracking_options(args)
    _check_inputs(inputs, live_source, args.boxes, tracking)
    file_names = [name for key, name in POSE_FILES.items() if key in args.format]
    track_formats = [name for name in dict.fromkeys(args.format) if name not in POSE_FILES]
    _check_formats(inputs, bool(file_names), track_formats)
    results_path = args.out / next(iter(file_names), "")
    overwrites_boxes = (
        args.boxes
        and JSON_FILE in file_names
        and results_path.resolve() == Path(args.boxes).resolve()
    )
    check_input(
        not overwrites_boxes, f"{results_path} is the file of --boxes; choose another --out"
    )
    with PoseFileWriter(args.out, file_names) as writer:
        estimator = load(args.model, **args.inference.to_keywords())
        detect = args.inference.requests_detector
        boxes = get_file_boxes(estimator, inputs.images, args.boxes, detect)
        if args.detection_interval and (estimator.detector is None or args.boxes):
            logger.warning("--detection-interval has no effect, because no detector runs")
        if live_source:
            summary = predict_live(
                estimator, live_source, writer, args.draw, args.boxes, **tracking
            )
        else:
            summary = predict_files(
                estimator, inputs, writer, args.draw, boxes.per_image, track_formats, **tracking
            )

    counts = []
    if inputs.images:
        counts.append(f"{summary.images} images")
    if inputs.videos or live_source:
        counts.append(f"{summary.frames} frames of video")
    origin = f", with {boxes.origin}" if boxes.origin else ""
    lines = [f"{summary.poses} poses in {' and '.join(counts)}{origin}; see {results_path}"]
    if summary.reached_max_people:
        lines.append(
            f"{summary.reached_max_people} images or frames reached the limit of "
            f"{estimator.config.decoder.max_people} instances; --max-people raises it"
        )
    if summary.errors and not live_source:
        file_count = len(inputs.images) + len(inputs.videos)
        lines.append(f"{len(summary.errors)} of {file_count} files could not be read")
    fields = asdict(summary) | {"skipped_files": len(inputs.others), "boxes": boxes.origin}
    return Report(fields, "\n".join(map(escape_line, lines)), failed=bool(summary.errors))


def _get_live_source(args: Arguments) -> LiveSource | None:
    """Return the input that is a URL, or a number that names no file, if there is one."""
    for text in args.inputs:
        is_camera = text.isdecimal() and not Path(text).exists()
        if is_camera or "://" in text:
            from crnet_jax.video.live import LiveSource  # it loads FFmpeg

            source = LiveSource(int(text) if is_camera else text)
            check_input(len(args.inputs) == 1, f"{source}: a live source must be the only input")
            check_input(
                not {"dlc", "slp"} & set(args.format),
                f"{source}: --format dlc and slp need a video file; use coco or csv",
            )
            return source
    return None


def _get_tracking_options(args: Arguments) -> dict[str, Any]:
    """Return the flags that were given, as keyword arguments of `Estimator.video`."""
    options = {
        "min_score": args.min_score,
        "max_gap": args.max_gap,
        "instance_count": args.instance_count,
        "detection_interval": args.detection_interval,
    }
    if args.smooth:
        options["smooth"] = True
    return {name: value for name, value in options.items() if value is not None}


def _check_formats(inputs: InputFiles, has_pose_file: bool, track_formats: list[str]) -> None:
    """Reject formats that would leave some poses unwritten, or whose library is missing."""
    from crnet_jax.io.sleap import import_sleap_io
    from crnet_jax.log import logger

    flag = f"--format {' '.join(track_formats)}"
    if inputs.images:
        check_input(
            has_pose_file,
            f"{flag} is for videos, but {inputs.images[0]} is an image; add coco or csv",
        )
    if track_formats and not inputs.videos:
        logger.warning(f"{flag} has no effect, because no input is a video")
    elif "slp" in track_formats:
        import_sleap_io()


def _check_inputs(
    inputs: InputFiles, live_source: LiveSource | None, boxes: str | None, tracking: dict[str, Any]
) -> None:
    """Reject the flags that are invalid for `inputs`, and log the unused flags and files."""
    from crnet_jax import Tracker
    from crnet_jax.log import logger
    from crnet_jax.structures.boxes import WHOLE_IMAGE

    # It rejects invalid values before the model is loaded.
    Tracker(**{name: value for name, value in tracking.items() if name != "detection_interval"})
    if video := next(iter(inputs.videos), live_source):
        check_input(
            boxes in (None, WHOLE_IMAGE),
            f"{video}: a video needs a detector, or --boxes {WHOLE_IMAGE}",
        )
    else:
        for name in sorted(tracking.keys() - {"min_score"}):
            logger.warning(f"--{name.replace('_', '-')} has no effect, because no input is a video")
    if inputs.others:
        logger.warning(
            f"skipped {len(inputs.others)} files that are not images or videos, "
            f"such as {escape_line(inputs.others[0])}"
        )
