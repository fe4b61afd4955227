"""Writes a TensorBoard event file."""

import time
from collections.abc import Mapping

import numpy as np
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.summary import scalar

from crnet_jax.io.files import AnyPath
from crnet_jax.io.images import encode_image

_FLUSH_INTERVAL_SECONDS = 30  # in a bucket, each flush uploads the whole file


class EventLog:
    """A TensorBoard event file that is written on the caller's thread.

    `SummaryWriter` is not used, because on a full disk its thread exits and its caller hangs.

    Args:
        directory: the log directory, which is created if necessary.
        first_step: the first step to be logged. TensorBoard discards earlier files' points from
            this step on, which a killed run may have logged after its last checkpoint.
    """

    def __init__(self, directory: AnyPath, first_step: int) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self._writer = EventsWriter(str(directory / "events"), f".{first_step:09}")
        self._last_flush_time = time.monotonic()
        self._write_event(first_step, session_log=SessionLog(status=SessionLog.START))

    def add_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
        """Log `scalars` by name, and flush the file if the flush interval has elapsed."""
        for name, value in scalars.items():
            self._write_event(step, summary=scalar(name, value))
        if time.monotonic() - self._last_flush_time > _FLUSH_INTERVAL_SECONDS:
            self.flush()

    def add_images(self, step: int, images: Mapping[str, np.ndarray]) -> None:
        """Log RGB uint8 `images` (H, W, 3) by name, as JPEG."""
        for name, image in images.items():
            height, width, _ = image.shape
            content = encode_image(image, "JPEG", max(height, width))
            encoded = Summary.Image(
                height=height, width=width, colorspace=3, encoded_image_string=content
            )
            self._write_event(step, summary=Summary(value=[Summary.Value(tag=name, image=encoded)]))

    def flush(self) -> None:
        """Write the buffered events to the file."""
        self._writer.flush()
        self._last_flush_time = time.monotonic()

    def close(self) -> None:
        """Flush and close the file."""
        self._writer.close()

    def _write_event(self, step: int, **content: object) -> None:
        self._writer.write_event(Event(wall_time=time.time(), step=step, **content))
