from contextlib import closing
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest

from crnet_jax import InputError
from crnet_jax.video.reader import read_frames, read_header
from crnet_jax.video.writer import VideoWriter
from tests.helpers.clips import write_clip

QUADRANT_COLORS = np.uint8([[(220, 30, 30), (30, 200, 30)], [(30, 30, 220), (240, 240, 240)]])
IMAGE = QUADRANT_COLORS.repeat(32, axis=0).repeat(48, axis=1)


def get_corner_colors(image):
    return image[[8, -8]][:, [8, -8]].astype(int)


@pytest.mark.parametrize(
    ("file_name", "codec"),
    [
        ("a.mp4", "libx264"),
        ("a.webm", "vp9"),
        ("a.avi", "mpeg4"),
        ("a.mts", "h264"),
        ("a.h264", "h264"),
    ],
)
def test_read_frames_decodes_common_formats(tmp_path, file_name, codec):
    path = write_clip(tmp_path / file_name, [IMAGE] * 6, codec=codec)
    times, images = zip(*read_frames(path), strict=True)
    np.testing.assert_allclose(times, np.arange(6) / 25, atol=1e-3)
    np.testing.assert_allclose(get_corner_colors(images[-1]), QUADRANT_COLORS, atol=6)


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_display_rotation_matches_opencv(tmp_path, degrees):
    path = write_clip(
        tmp_path / "a.mov", [IMAGE], prepare=lambda stream: stream.set_display_rotation(degrees)
    )
    ((_, image),) = read_frames(path)
    opencv_image = cv2.VideoCapture(str(path)).read()[1][..., ::-1]
    assert image.shape == opencv_image.shape == np.rot90(IMAGE, degrees // 90).shape
    np.testing.assert_allclose(get_corner_colors(image), get_corner_colors(opencv_image), atol=6)
    np.testing.assert_allclose(
        get_corner_colors(image), np.rot90(QUADRANT_COLORS, degrees // 90), atol=6
    )


def test_display_flip_and_pixel_aspect_ratio_are_applied(tmp_path):
    def configure_stream(stream):
        stream.set_display_rotation(0, hflip=True)
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    ((_, image),) = read_frames(write_clip(tmp_path / "a.mp4", [IMAGE], prepare=configure_stream))
    assert image.shape == (64, 192, 3)
    np.testing.assert_allclose(get_corner_colors(image), QUADRANT_COLORS[:, ::-1], atol=6)


@pytest.mark.parametrize("times", [np.arange(40) * 1001 / 30000, np.cumsum([0, 0.02, 0.3, 0.05])])
def test_writer_preserves_times_and_colors_in_h264_yuv420p(tmp_path, times):
    path = tmp_path / "a: b.mp4"
    odd_sized_image = IMAGE[:63, :95]
    with closing(VideoWriter(path, Fraction(30000, 1001), odd_sized_image.shape)) as writer:
        for time in times:
            writer.write(time, odd_sized_image)
    decoded_times, images = zip(*read_frames(path), strict=True)
    np.testing.assert_allclose(decoded_times, times, atol=1e-4)
    np.testing.assert_allclose(get_corner_colors(images[0]), QUADRANT_COLORS, atol=6)
    with av.open(f"file:{path}") as container:
        codec = container.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt) == ("h264", "yuv420p")
    if len(times) == 40:  # Only this case has a constant frame rate.
        assert read_header(path).frame_rate == Fraction(30000, 1001)


def test_truncated_file_yields_frames_before_raising(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (40, 64, 64, 3), np.uint8)
    path = write_clip(tmp_path / "truncated.mp4", noise, movflags="faststart")
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    frames = []
    with pytest.raises(
        InputError, match=r"truncated\.mp4: (is truncated|cannot be read as a video)"
    ):
        frames.extend(read_frames(path))
    assert 5 < len(frames) < 40


@pytest.mark.parametrize("content", [b"", b"not a video" * 100])
def test_invalid_file_error_names_the_file(tmp_path, content):
    (tmp_path / "invalid.mp4").write_bytes(content)
    with pytest.raises(InputError, match=r"invalid\.mp4: cannot be read as a video"):
        list(read_frames(tmp_path / "invalid.mp4"))
