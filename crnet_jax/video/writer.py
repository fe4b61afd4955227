"""Encodes frames as an MP4 file that web browsers can play."""

from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np

from crnet_jax import geometry
from crnet_jax.io.files import attach_path_to_errors
from crnet_jax.io.images import warp_image

_TIME_BASE = Fraction(1, 90_000)  # The MPEG clock, which represents common frame rates exactly.
_BT709 = 1  # FFmpeg's code for the color space, the primaries and the transfer function.


class VideoWriter:
    """Writes variable-frame-rate H.264 in MP4. The file is playable even if it is never closed.

    Args:
        path: The output file. An existing file is replaced, and its directory is created.
        frame_rate: The nominal number of frames per second.
        shape: The frame shape, starting with (height, width). An odd side is padded by one pixel.
    """

    def __init__(self, path: Path, frame_rate: Fraction, shape: tuple[int, ...]) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # Writing through a link would overwrite its target.
        height, width = shape[:2]
        self._path = path
        self._shape = height, width
        muxer_options = {
            "movflags": "hybrid_fragmented",
            "frag_duration": "1000000",
            "flush_packets": "1",
        }
        self._container = av.open(f"file:{path}", "w", "mp4", muxer_options)
        self._stream = self._container.add_stream(
            "libx264", frame_rate, {"preset": "veryfast", "crf": "20", "bf": "0"}
        )
        codec = self._stream.codec_context
        codec.pix_fmt = "yuv420p"
        codec.height = height + height % 2  # 4:2:0 chroma subsampling requires even sides.
        codec.width = width + width % 2
        codec.time_base = _TIME_BASE
        codec.thread_type = "AUTO"
        codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
        self._reformatter = av.video.reformatter.VideoReformatter()
        self._last_timestamp = -1
        self._frame_duration = round(1 / frame_rate / _TIME_BASE)

    def write(self, time: float, image: np.ndarray) -> None:
        """Append a frame.

        Args:
            time: The presentation time in seconds. If it does not exceed the previous frame's, the
                frame follows that one by one unit of the time base.
            image: RGB uint8 of shape (H, W, 3). It is letterboxed if its shape is not the video's.

        Raises:
            OSError: If the file cannot be written.
        """
        image_shape = image.shape[0], image.shape[1]
        if image_shape != self._shape:
            scale = min(self._shape[0] / image_shape[0], self._shape[1] / image_shape[1])
            matrix = geometry.create_similarity_matrix(
                geometry.get_center(image_shape), self._shape, scale
            )
            image = warp_image(image, matrix, self._shape)
        height, width = self._shape
        padded_image = cv2.copyMakeBorder(image, 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE)
        frame = self._reformatter.reformat(
            av.VideoFrame.from_numpy_buffer(np.asarray(padded_image, np.uint8), "rgb24"),
            format="yuv420p",
            dst_colorspace="ITU709",
            dst_color_range="MPEG",
        )
        self._last_timestamp = max(round(time / _TIME_BASE), self._last_timestamp + 1)
        frame.pts = self._last_timestamp
        frame.time_base = _TIME_BASE
        with attach_path_to_errors(self._path):
            self._encode_frame(frame)

    def close(self) -> None:
        """Flush the encoder and close the file."""
        with attach_path_to_errors(self._path), self._container:
            self._encode_frame(None)

    def _encode_frame(self, frame: av.VideoFrame | None) -> None:
        for packet in self._stream.encode(frame):
            # The muxer cannot infer the duration of the last frame from a later timestamp.
            packet.duration = self._frame_duration
            self._container.mux(packet)
