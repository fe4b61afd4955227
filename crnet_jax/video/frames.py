"""Combines video decoding, pose prediction and tracking into a stream of frames."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from crnet_jax.errors import InputError
from crnet_jax.io.images import encode_image
from crnet_jax.structures.poses import MAX_DISPLAY_SIZE, Poses
from crnet_jax.threads import prefetch_items
from crnet_jax.video.live import LiveSource, read_live_frames
from crnet_jax.video.reader import DecodedFrame, read_frames
from crnet_jax.video.tracking import Tracker

_PREFETCH_FRAME_COUNT = 4


@dataclass(frozen=True, eq=False)
class Frame:
    """A video frame with its tracked poses. A notebook displays it with the poses drawn.

    Attributes:
        index: The zero-based index of the frame in its video. A live source's dropped frames count.
        time: The time since the first frame, in seconds.
        image: RGB uint8 of shape (H, W, 3), in display orientation.
        poses: The poses that belong to a track, with their `track_ids`.
    """

    index: int
    time: float
    image: np.ndarray = field(repr=False)
    poses: Poses

    def draw(self) -> np.ndarray:
        """Return a copy of `image` with `poses` drawn on it."""
        return self.poses.draw(self.image)

    def _repr_png_(self) -> bytes:
        return encode_image(self.draw(), "PNG", MAX_DISPLAY_SIZE)


def track_video_poses(
    source: Path | LiveSource,
    predict_poses: Callable[[Iterable[np.ndarray]], Iterator[Poses]],
    tracker: Tracker,
) -> Iterator[Frame]:
    """Predict and track the poses in each frame of a video.

    Args:
        source: The video file, camera or stream.
        predict_poses: Maps RGB uint8 images of shape (H, W, 3) to their poses, in the same order.
            It may consume images ahead of its results.
        tracker: A tracker that has not been updated yet.

    Yields:
        Each frame of a file in order, or the newest frames of a live source.

    Raises:
        InputError: If the source is unreadable, corrupt or truncated. The frames that precede the
            error are yielded first.
    """
    pending_frames: deque[DecodedFrame] = deque()
    decode_error: InputError | None = None

    def iterate_images(frames: Iterable[DecodedFrame]) -> Iterator[np.ndarray]:
        nonlocal decode_error
        try:
            for frame in frames:
                pending_frames.append(frame)
                yield frame.image
        except InputError as error:  # Deferred until the pending frames have been yielded.
            decode_error = error

    with closing(_decode_frames(source)) as decoded_frames:
        for poses in predict_poses(iterate_images(decoded_frames)):
            index, time, image = pending_frames.popleft()
            yield Frame(index, time, image, tracker.update(poses, time))
    if decode_error is not None:
        raise decode_error


def _decode_frames(source: Path | LiveSource) -> Generator[DecodedFrame]:
    if isinstance(source, LiveSource):
        return read_live_frames(source)
    frames = (DecodedFrame(index, *frame) for index, frame in enumerate(read_frames(source)))
    return prefetch_items(frames, _PREFETCH_FRAME_COUNT)
