"""Tests of image and video formats, bit depths, file discovery and truncated files."""

import struct
from contextlib import closing
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image

from crnet_jax import InputError
from crnet_jax.io.images import read_image, read_image_shape
from crnet_jax.io.media_files import is_image_file, is_video_file, list_files
from crnet_jax.video.reader import read_frames
from crnet_jax.video.writer import VideoWriter
from tests.helpers.clips import write_clip

RAMP = np.arange(256, dtype=np.uint8).reshape(16, 16)
NOISE = np.random.default_rng(0).integers(0, 256, (40, 64, 64, 3), np.uint8)


@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
@pytest.mark.parametrize(
    "name", ["gray.png", "gray.tif", "gray.pgm", "rgb.png", "rgb.tif", "rgb.ppm"]
)
def test_16_bit_file_is_scaled_to_full_8_bit_range(tmp_path, name, bit_depth):
    is_gray = name.startswith("gray")
    expected = np.dstack([RAMP] * 3 if is_gray else [RAMP, RAMP.T, 255 - RAMP])
    stored_pixels = expected.astype(np.uint16) << (bit_depth - 8)
    cv2.imwrite(
        str(tmp_path / name), stored_pixels[..., 0] if is_gray else stored_pixels[..., ::-1]
    )
    np.testing.assert_array_equal(read_image(tmp_path / name), expected)


def test_12_bit_video_and_stack_use_same_scale_for_all_frames(tmp_path):
    frames = [RAMP.astype(np.uint16) << shift for shift in (4, 0)]
    first_frame, second_frame = map(Image.fromarray, frames)
    first_frame.save(tmp_path / "a.tif", save_all=True, append_images=[second_frame])
    with av.open(str(tmp_path / "a.mkv"), "w") as container:
        stream = container.add_stream("ffv1", 25, width=16, height=16, pix_fmt="gray16le")
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "gray16le")))
        container.mux(stream.encode())
    for name in ("a.tif", "a.mkv"):
        images = [image[..., 1].astype(int) for _, image in read_frames(tmp_path / name)]
        np.testing.assert_allclose(images, [RAMP, RAMP >> 4], atol=1)


@pytest.mark.parametrize("suffix", [".HEIC", ".ppm", ".jp2", ".jpe", ".tga", ".qoi"])
def test_uncommon_pillow_format_is_detected_and_read(tmp_path, suffix):
    expected = np.full((64, 48, 3), (200, 90, 30), np.uint8)
    path = tmp_path / f"photo{suffix}"
    Image.fromarray(expected).save(path)
    assert is_image_file(path) and not is_video_file(path)
    np.testing.assert_allclose(read_image(path).astype(int), expected, atol=4)


@pytest.mark.parametrize("suffix", [".gif", ".webp", ".png"])
def test_animation_is_read_as_video_with_stored_frame_times(tmp_path, suffix):
    first_frame, *later_frames = (Image.new("RGB", (8, 8), (value,) * 3) for value in (0, 100, 200))
    path = tmp_path / f"a{suffix}"
    first_frame.save(
        path, save_all=True, append_images=later_frames, duration=[100, 300, 100], lossless=True
    )
    times, images = zip(*read_frames(path), strict=True)
    assert is_video_file(path) and times == pytest.approx([0, 0.1, 0.4])
    assert [image[0, 0, 0] for image in images] == [0, 100, 200]


def test_image_with_preview_frame_is_not_video(tmp_path):
    for name, image_format, size in ("a.jpg", "MPO", (32, 32)), ("a.tif", "TIFF", (8, 8)):
        extra_frames = [Image.new("RGB", size)]
        Image.new("RGB", (32, 32)).save(
            tmp_path / name, image_format, save_all=True, append_images=extra_frames
        )
        assert not is_video_file(tmp_path / name)


def test_linked_directories_are_followed_without_cycles(tmp_path):
    for name in ("root/a.png", "external/b.png"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()
    for link, target in ("root/link", "external"), ("external/back", "root"), ("root/up", "."):
        (tmp_path / link).symlink_to(tmp_path / target)
    assert list_files(tmp_path / "root") == [tmp_path / "root/a.png", tmp_path / "root/link/b.png"]


@pytest.mark.parametrize("size_fraction", [0.5, 0.85])
@pytest.mark.parametrize(
    ("suffix", "codec"),
    [(".mkv", "libx264"), (".webm", "vp8"), (".avi", "mjpeg"), (".flv", "flv"), (".wmv", "wmv2")],
)
def test_truncated_container_raises_after_yielding_valid_frames(
    tmp_path, suffix, codec, size_fraction
):
    def set_pixel_format(stream):
        stream.codec_context.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"

    path = write_clip(tmp_path / f"a{suffix}", NOISE, codec=codec, prepare=set_pixel_format)
    assert len(list(read_frames(path))) == 40
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * size_fraction)])
    frames = []
    with pytest.raises(InputError, match=f"a{suffix}: (is truncated|cannot be read as a video)"):
        frames.extend(read_frames(path))
    assert 0 < len(frames) < 40


@pytest.mark.parametrize("suffix", [".mkv", ".mp4", ".flv"])
def test_longer_audio_and_variable_frame_rate_are_not_reported_as_truncation(tmp_path, suffix):
    write_clip(tmp_path / f"b{suffix}", NOISE[:4], times=[0, 40, 900, 2000])
    assert len(list(read_frames(tmp_path / f"b{suffix}"))) == 4
    with av.open(str(tmp_path / f"a{suffix}"), "w") as container:
        video = container.add_stream("libx264", 25, width=64, height=64)
        audio = container.add_stream("aac", 44100, layout="mono")
        for image in NOISE[:10]:
            container.mux(video.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 88200), np.float32), "fltp", "mono")
        silence.sample_rate, silence.pts = 44100, 0
        container.mux([*audio.encode(silence), *audio.encode(), *video.encode()])
    assert len(list(read_frames(tmp_path / f"a{suffix}"))) == 10


def test_variable_frame_shapes_are_preserved_on_read_and_letterboxed_on_write(tmp_path):
    shapes = (32, 64, 3), (64, 32, 3)
    clip_paths = [
        write_clip(tmp_path / f"{shape[0]}.h264", [np.full(shape, 250, np.uint8)] * 2)
        for shape in shapes
    ]
    (tmp_path / "both.h264").write_bytes(b"".join(path.read_bytes() for path in clip_paths))
    frames = list(read_frames(tmp_path / "both.h264"))
    assert [image.shape for _, image in frames] == [shapes[0]] * 2 + [shapes[1]] * 2
    with closing(VideoWriter(tmp_path / "out.mp4", Fraction(25), shapes[0])) as writer:
        for time, image in frames:
            writer.write(time, image)
    *_, (_, last_frame) = read_frames(tmp_path / "out.mp4")
    assert np.flatnonzero(last_frame[16, :, 0] > 128).tolist() == list(range(24, 40))


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_exif_rotation_applies_to_16_bit_color(tmp_path, suffix):
    stored_pixels = np.dstack([RAMP[8:]] * 3)
    path = tmp_path / f"a{suffix}"
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    if suffix == ".png":
        metadata = [np.frombuffer(exif.tobytes().removeprefix(b"Exif\0\0"), np.uint8)]
        cv2.imwriteWithMetadata(
            str(path), stored_pixels.astype(np.uint16) << 4, [cv2.IMAGE_METADATA_EXIF], metadata
        )
    else:
        cv2.imwrite(str(path), stored_pixels.astype(np.uint16) << 4)
        # Overwrite the PlanarConfiguration entry, which has its default value, with Orientation.
        planar_entry = struct.pack("<HHII", ExifTags.Base.PlanarConfiguration, 3, 1, 1)
        orientation_entry = struct.pack("<HHII", ExifTags.Base.Orientation, 3, 1, 6)
        path.write_bytes(path.read_bytes().replace(planar_entry, orientation_entry))
    assert read_image_shape(path) == (16, 8)
    np.testing.assert_array_equal(read_image(path), np.rot90(stored_pixels, -1))
