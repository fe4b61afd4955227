"""Reads a camera or a network stream, and drops the frames that its consumer is too slow for."""

import errno
import itertools
import os
import queue
import re
import threading
import time
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import av
import cv2
import numpy as np

from crnet_jax.errors import InputError, check_input
from crnet_jax.video.reader import DecodedFrame, FrameConverter, select_video_stream

_TIMEOUT_SECONDS = 15
_RELEASE_TIMEOUT_SECONDS = 2  # the wait for a source to close, so that it can be opened again
_SCHEMES = "http", "https", "rtmp", "rtmps", "rtsp", "rtsps", "tcp", "udp"
_STREAM_OPTIONS = {
    # Without "file", a playlist cannot make FFmpeg read local files.
    "protocol_whitelist": ",".join([*_SCHEMES, "crypto", "httpproxy", "rtp", "tls"]),
    "tls_verify": "1",
    "analyzeduration": "500000",  # in microseconds; by default FFmpeg first buffers up to 5 s
    "rtsp_flags": "prefer_tcp",  # a lost UDP packet corrupts the frames until the next keyframe
}

type _LazyImage = Callable[[], np.ndarray]
"""Returns a frame as RGB uint8 (H, W, 3). A dropped frame is never converted."""


@dataclass(frozen=True)
class LiveSource:
    """A camera index or a stream's URL. `str` omits the parts of a URL that can hold a password.

    Raises:
        InputError: If the index is negative, or the URL is malformed or has another scheme.
    """

    address: int | str = field(repr=False)

    def __post_init__(self) -> None:
        if isinstance(self.address, int):
            check_input(
                0 <= self.address < 100, f"a camera index must be in [0, 99], got {self.address}"
            )
            return
        scheme = self.address.partition("://")[0]
        check_input(
            scheme in _SCHEMES,
            f"a stream's scheme must be one of {', '.join(_SCHEMES)}, got {scheme}",
        )
        try:
            url = urlsplit(self.address)
            is_valid = url.hostname and url.port != 0 and "@" not in url.path + url.fragment
        except ValueError:  # its message can quote a password
            is_valid = False
        check_input(
            is_valid,
            f"a stream's URL must be like {scheme}://user:password@host:port/path, with any / ? # "
            "or @ in the password percent-encoded",
        )

    def __str__(self) -> str:
        if isinstance(self.address, int):
            return f"camera {self.address}"
        url = urlsplit(self.address)
        return f"{url.scheme}://{url.netloc.rpartition('@')[2]}"

    @property
    def file_stem(self) -> str:
        """The prefix of the names of this source's output files."""
        return re.sub(r"[^\w.]+", "-", str(self))


def parse_video_source(source: object) -> Path | LiveSource:
    """Return the `path` argument of `Estimator.video` as a file or a live source.

    Raises:
        InputError: If it is neither.
    """
    if isinstance(source, int) or (isinstance(source, str) and "://" in source):
        return LiveSource(source)
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"path must be a video file, a camera index or a URL, got {type(source).__name__}. For "
            "other frames, pass each to the estimator and its poses to a crnet_jax.Tracker"
        )
    return Path(source)


def read_live_frames(source: LiveSource) -> Generator[DecodedFrame]:
    """Yield the newest frame of `source` each time, or wait for one that has not been yielded.

    A frame's index counts the dropped frames too, and its time is that of its arrival.

    Raises:
        InputError: If the source cannot be opened, fails, or stalls for `_TIMEOUT_SECONDS`.
    """
    newest_frame: queue.Queue[tuple[int, float, _LazyImage]] = queue.Queue(maxsize=1)
    errors: list[Exception] = []

    def receive_frames() -> None:
        read_images = _read_camera if isinstance(source.address, int) else _read_stream
        try:
            with closing(read_images(source)) as images:
                for index, get_image in enumerate(images):
                    arrival_time = time.perf_counter()
                    if index == 0:
                        start_time = arrival_time
                    with suppress(queue.Empty):
                        newest_frame.get_nowait()
                    newest_frame.put((index, arrival_time - start_time, get_image))
        except Exception as error:  # `queue.ShutDown` too, if the consumer has stopped
            errors.append(error)
        newest_frame.shutdown()

    # As a daemon, it cannot block the exit of a program that has not closed this generator.
    receiver = threading.Thread(target=receive_frames, daemon=True)
    receiver.start()
    try:
        while True:
            index, seconds, get_image = newest_frame.get()
            yield DecodedFrame(index, seconds, get_image())
    except queue.ShutDown:
        if errors:
            raise errors[0] from None
    finally:
        newest_frame.shutdown()
        receiver.join(_RELEASE_TIMEOUT_SECONDS)


def _read_camera(source: LiveSource) -> Generator[_LazyImage]:
    capture = cv2.VideoCapture(source.address)
    try:
        check_input(capture.isOpened(), f"{source}: cannot be opened; it is absent or in use")
        for frame_count in itertools.count():
            has_frame, pixels = capture.read()
            check_input(has_frame, f"{source}: stopped delivering frames after {frame_count}")
            yield partial(cv2.cvtColor, pixels, cv2.COLOR_BGR2RGB)
    finally:
        capture.release()


def _read_stream(source: LiveSource) -> Generator[_LazyImage]:
    url = str(source.address)
    is_http = url.startswith("http")
    frame = None
    try:
        with av.open(url, options=_STREAM_OPTIONS, timeout=_TIMEOUT_SECONDS) as container:
            # HTTP sends a file as fast as it can, so nearly all of its frames would be dropped.
            check_input(
                not (is_http and container.duration),
                f"{source}: is a recording, not a live stream; download it, and pass the file",
            )
            stream = select_video_stream(container, str(source))
            converter = FrameConverter(stream, str(source))
            for packet in container.demux(stream):
                with suppress(av.InvalidDataError):  # a packet that was damaged in transit
                    for frame in packet.decode():
                        yield partial(converter.convert_frame, frame)
    except av.FFmpegError as error:
        if is_http and frame is not None and error.errno == errno.EIO:
            return  # FFmpeg reports the end of a response without a length as this error
        is_timeout = isinstance(error, av.ExitError)
        cause = f"no data for {_TIMEOUT_SECONDS} seconds" if is_timeout else error.strerror
        # FFmpeg's exception has the whole URL.
        raise InputError(f"{source}: cannot be read as a stream: {cause}") from None
    check_input(frame is not None, f"{source}: contains no frames")
