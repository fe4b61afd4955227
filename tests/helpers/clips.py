"""Synthetic videos with ground-truth keypoints."""

from fractions import Fraction

import av
import numpy as np

from input_pipeline.synthetic.stick_figures import draw_figure, sample_colors, sample_pose

_FRAME_SHAPE = 256, 384
_FIGURE_SIZE = 150
_BACKGROUND_VALUE = 60


def generate_crossing_frames(frame_count=75, seed=0):
    """Yield each frame's RGB image and the keypoints (2, 17, 2) of its two stick figures.

    The figures cross at the midpoint. Later, the first is occluded for a tenth of the clip.
    """
    rng = np.random.default_rng(seed)
    poses = []
    appearances = []
    for _ in range(2):
        poses.append(sample_pose(rng))
        appearances.append(sample_colors(rng))
    for progress in np.linspace(0, 1, frame_count):
        centers = np.array([[60 + 264 * progress, 124], [324 - 264 * progress, 134]])
        keypoints = _FIGURE_SIZE * np.array(poses) + centers[:, None]
        image = np.full((*_FRAME_SHAPE, 3), _BACKGROUND_VALUE, np.uint8)
        for figure_keypoints, appearance in zip(keypoints, appearances, strict=True):
            draw_figure(image, figure_keypoints, _FIGURE_SIZE, appearance)
        if 0.75 < progress < 0.85:
            image[:, 192:] = _BACKGROUND_VALUE
        yield (image + rng.normal(0, 6, image.shape)).clip(0, 255).astype(np.uint8), keypoints


def write_clip(
    path, images, frame_rate=25, codec="libx264", times=None, prepare=None, **muxer_options
):
    """Encode RGB `images` as a video, and return `path`.

    Args:
        path: The output file, whose suffix selects the container.
        images: The frames, each uint8 of shape (H, W, 3).
        frame_rate: The nominal number of frames per second.
        codec: The name of the FFmpeg encoder.
        times: The timestamp of each frame in milliseconds, for a variable frame rate.
        prepare: A callback that configures the stream before the first frame is encoded.
        **muxer_options: FFmpeg options of the container.
    """
    with av.open(str(path), "w", options=muxer_options) as container:
        stream = container.add_stream(codec, Fraction(frame_rate))
        if times is not None:
            stream.codec_context.time_base = Fraction(1, 1000)
        for index, image in enumerate(images):
            if index == 0:
                stream.codec_context.height, stream.codec_context.width = image.shape[:2]
                if prepare:
                    prepare(stream)
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), "rgb24")
            if times is not None:
                frame.pts, frame.time_base = times[index], Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path
