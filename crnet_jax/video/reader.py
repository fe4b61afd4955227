"""Decodes a video, an animated image or an image stack, with its display transform applied."""

import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import av
import cv2
import numpy as np

from crnet_jax.errors import InputError, check_input
from crnet_jax.io.images import (
    BitDepthScaler,
    count_frames,
    is_multi_frame_image,
    read_image_frames,
)

_MAX_SIDE_PIXELS = 8192
_DEFAULT_FRAME_RATE = Fraction(25)  # FFmpeg's default for a stream without a frame rate.

# FFmpeg estimates the duration of other formats from their size or their last timestamp.
_FORMATS_WITH_DURATION = "flv", "matroska", "mov", "mxf"
_ASF_FILE_PROPERTIES_GUID = uuid.UUID("8cabdca1-a947-11cf-8ee4-00c00c205365").bytes_le


class VideoHeader(NamedTuple):
    """The metadata of a video."""

    frame_rate: Fraction
    """The average number of frames per second."""
    frame_count: int
    """The frame count that the file declares or its duration implies, or else 0."""


class DecodedFrame(NamedTuple):
    """A frame of a video."""

    frame_index: int
    time: float
    """In seconds since the first frame."""
    image: np.ndarray
    """RGB uint8 of shape (H, W, 3)."""


class FrameConverter:
    """Converts the frames of `stream` to images. `source_name` identifies it in error messages."""

    def __init__(self, stream: Any, source_name: str) -> None:
        self._pixel_aspect_ratio = _get_pixel_aspect_ratio(stream)
        self._source_name = source_name
        self._display_matrix: np.ndarray = np.eye(2)
        self._reformatter = av.video.reformatter.VideoReformatter()
        self._scaler = BitDepthScaler()

    def convert_frame(self, frame: av.VideoFrame) -> np.ndarray:
        """Return RGB uint8 of shape (H, W, 3), in display orientation and with square pixels."""
        self._display_matrix = _get_display_matrix(frame, self._display_matrix)
        size = round(frame.width * self._pixel_aspect_ratio), frame.height
        _check_frame_size(self._source_name, *size)
        if _is_raw_16_bit(frame.format):
            pixels = self._scaler(self._reformatter.reformat(frame, *size, "rgb48le").to_ndarray())
        else:
            pixels = self._reformatter.reformat(frame, *size, "rgb24").to_ndarray()
        return _apply_display_matrix(pixels, self._display_matrix)


def read_header(path: Path) -> VideoHeader:
    """Read the frame rate and the frame count of the video at `path`.

    Raises:
        InputError: If the file cannot be read as a video.
    """
    if is_multi_frame_image(path):
        with closing(read_image_frames(path)) as frames:
            duration, _ = next(frames)
        frame_rate = _DEFAULT_FRAME_RATE
        if duration:
            frame_rate = 1 / Fraction(duration).limit_denominator(1000)
        return VideoHeader(frame_rate, count_frames(path))
    with _open_video_stream(path) as stream:
        return _get_stream_header(stream)


def read_frames(path: Path) -> Iterator[tuple[float, np.ndarray]]:
    """Decode the video at `path`.

    Yields:
        Each frame's time in seconds since the first frame, and its RGB uint8 image of shape
        (H, W, 3), in display orientation and with square pixels. Frames may differ in shape.

    Raises:
        InputError: If the file is unreadable, corrupt or truncated, or a frame exceeds 8192 pixels
            per side. The frames that precede the error are yielded first.
    """
    return _read_animation(path) if is_multi_frame_image(path) else _read_container(path)


def read_display_scale(path: Path) -> np.ndarray:
    """Return the (2,) factors by which `read_frames` stretches x and y to make pixels square.

    Raises:
        InputError: If the file cannot be read as a video.
    """
    if is_multi_frame_image(path):
        return np.ones(2)
    with _open_video_stream(path) as stream:
        frame = next(_decode_stream(stream, path))
        display_width = round(frame.width * _get_pixel_aspect_ratio(stream))
        scale = np.array([display_width / frame.width, 1])
        matrix = _get_display_matrix(frame, np.eye(2))
        return scale[::-1] if _is_transposition(matrix) else scale


def select_video_stream(container: av.container.InputContainer, source: Path | str) -> Any:
    """Return the main video stream of `container`, which was opened from `source`.

    Raises:
        InputError: If there is none, or its frames are too large.
    """
    stream: Any = container.streams.best("video")
    if stream is None or stream.codec_context is None:
        raise InputError(f"{source}: contains no video stream in a supported format")
    _check_frame_size(source, stream.codec_context.width, stream.codec_context.height)
    return stream


def _get_pixel_aspect_ratio(stream: Any) -> Fraction:
    return stream.sample_aspect_ratio or Fraction(1)


def _get_display_matrix(frame: av.VideoFrame, default: np.ndarray) -> np.ndarray:
    side_data: Any = frame.side_data.get("DISPLAYMATRIX")
    return (
        default if side_data is None else np.frombuffer(side_data, np.int32).reshape(3, 3)[:2, :2]
    )


def _is_transposition(display_matrix: np.ndarray) -> bool:
    return abs(display_matrix[0, 1]) > abs(display_matrix[0, 0])


def _read_animation(path: Path) -> Iterator[tuple[float, np.ndarray]]:
    time = 0.0
    for duration, pixels in read_image_frames(path):
        _check_frame_size(path, pixels.shape[1], pixels.shape[0])
        yield time, pixels
        time += duration if duration else 1 / float(_DEFAULT_FRAME_RATE)


def _read_container(path: Path) -> Iterator[tuple[float, np.ndarray]]:
    with _open_video_stream(path) as stream:
        stream.codec_context.thread_type = "AUTO"
        frame_seconds = 1 / float(_get_stream_header(stream).frame_rate)
        start_time = None
        time = -frame_seconds
        converter = FrameConverter(stream, str(path))
        for frame in _decode_stream(stream, path):
            if start_time is None:
                start_time = 0 if frame.time is None else frame.time
            # Raw streams have no timestamps, and those of concatenated recordings can decrease.
            if frame.time is not None and frame.time - start_time > time:
                time = frame.time - start_time
            else:
                time += frame_seconds
            yield time, converter.convert_frame(frame)


def _is_raw_16_bit(pixel_format: av.VideoFormat) -> bool:
    """Return whether a camera may have stored fewer bits, unscaled, in this format."""
    is_yuv = len(pixel_format.components) > 2 and not pixel_format.is_rgb
    return pixel_format.components[0].bits == 16 and not is_yuv


def _decode_stream(stream: Any, path: Path) -> Iterator[av.VideoFrame]:
    """Yield all decodable frames of `stream`, then raise if the file is corrupt or truncated."""
    frame_count = 0
    end_seconds = 0.0
    try:
        for packet in stream.container.demux():  # Includes audio, which may outlast the video.
            timestamp = packet.dts if packet.pts is None else packet.pts
            if timestamp is not None:
                packet_end = (timestamp + (packet.duration or 0)) * packet.time_base
                end_seconds = max(end_seconds, float(packet_end))
            if packet.stream is stream:
                for frame in packet.decode():
                    frame_count += 1
                    yield frame
    except av.FFmpegError:
        with suppress(av.FFmpegError):
            yield from stream.decode(None)  # Flush the frames that the decoder has buffered.
        raise
    check_input(frame_count, f"{path}: contains no frames")
    check_input(
        not _is_truncated(stream, path, end_seconds),
        f"{path}: is truncated: it ends after {frame_count} frames, before its declared length",
    )


def _is_truncated(stream: Any, path: Path, end_seconds: float) -> bool:
    """Return whether the file is shorter than it declares, which FFmpeg does not report.

    `end_seconds` is the end time of the last packet.
    """
    container = stream.container
    file_size = path.stat().st_size
    index_entries = stream.index_entries
    if len(index_entries) and index_entries[-1].pos + index_entries[-1].size > file_size:
        return True
    format_name = container.format.name.split(",")[0]
    if format_name == "asf":  # FFmpeg discards the duration if the declared file size is wrong.
        with path.open("rb") as file:
            properties = file.read(2**20).partition(_ASF_FILE_PROPERTIES_GUID)[2]
        declared_file_size = int.from_bytes(properties[24:32], "little")
        return declared_file_size > file_size
    if format_name == "avi":  # FFmpeg scales the duration down in proportion to the file size.
        declared_seconds = float(stream.frames * stream.time_base)
    elif format_name in _FORMATS_WITH_DURATION:
        start_time = (container.start_time or 0) / av.time_base
        duration = (container.duration or 0) / av.time_base
        # Muxers differ in whether the duration includes the start time.
        declared_seconds = duration if duration > start_time else start_time + duration
    else:
        return False
    # Some formats store no duration for the last packet.
    tolerance_seconds = max(1.5 / float(_get_stream_header(stream).frame_rate), 0.05)
    return end_seconds < declared_seconds - tolerance_seconds


def _check_frame_size(source: Path | str, width: int, height: int) -> None:
    check_input(
        max(width, height) <= _MAX_SIDE_PIXELS,
        f"{source}: the frame size {width}x{height} exceeds the limit of {_MAX_SIDE_PIXELS} pixels "
        "per side",
    )


@contextmanager
def _open_video_stream(path: Path) -> Iterator[Any]:
    try:
        # Without the whitelist, a playlist with a video suffix could make network requests.
        options = {"protocol_whitelist": "file"}
        with av.open(f"file:{path}", options=options) as container:
            stream = select_video_stream(container, path)
            size = stream.codec_context.width, stream.codec_context.height
            check_input(min(size) > 0, f"{path}: contains no frames")
            yield stream
    except av.FFmpegError as error:
        raise InputError(f"{path}: cannot be read as a video: {error.strerror}") from error


def _get_stream_header(stream: Any) -> VideoHeader:
    frame_rate = stream.average_rate or stream.guessed_rate or _DEFAULT_FRAME_RATE
    frame_count = stream.frames
    if not frame_count and stream.container.duration:
        frame_count = round(stream.container.duration / av.time_base * frame_rate)
    return VideoHeader(Fraction(frame_rate), frame_count)


def _apply_display_matrix(pixels: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Rotate `pixels` by a multiple of 90 degrees, and flip them, as `matrix` specifies.

    `matrix` has shape (2, 2), and maps stored coordinates to display ones as `(x, y) @ matrix`.
    """
    if _is_transposition(matrix):
        pixels = cv2.transpose(pixels)
        matrix = matrix[::-1]
    if matrix[0, 0] < 0:
        pixels = cv2.flip(pixels, 1)  # Horizontal.
    if matrix[1, 1] < 0:
        pixels = cv2.flip(pixels, 0)  # Vertical.
    return np.ascontiguousarray(pixels)
