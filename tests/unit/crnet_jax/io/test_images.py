import numpy as np
import pytest
from PIL import ExifTags, Image

from crnet_jax import InputError
from crnet_jax.io.images import read_image, read_image_shape

RGB = np.random.default_rng(0).integers(0, 6, (12, 20, 3), np.uint8) * np.uint8(51)
GRAY = RGB[..., :1].repeat(3, axis=2)


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("gray.png", Image.fromarray(GRAY[..., 0]), GRAY),
        ("gray_alpha.png", Image.fromarray(GRAY[..., 0]).convert("LA"), GRAY),
        ("16_bit.png", Image.fromarray(GRAY[..., 0].astype(np.uint16) * 257), GRAY),
        ("alpha.png", Image.fromarray(RGB).convert("RGBA"), RGB),
        ("palette.png", Image.fromarray(RGB).convert("P"), RGB),
        ("cmyk.tif", Image.fromarray(RGB).convert("CMYK"), RGB),
        ("rgb.webp", Image.fromarray(RGB), RGB),
    ],
)
def test_read_image_converts_color_modes_to_rgb(tmp_path, name, image, expected):
    image.save(tmp_path / name, lossless=True)
    np.testing.assert_array_equal(read_image(tmp_path / name), expected)
    np.testing.assert_array_equal(read_image(image), expected)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif"])
def test_exif_rotation_is_applied(tmp_path, suffix):
    expected = np.zeros((32, 48, 3), np.uint8)
    expected[:16, :16] = 255
    path = tmp_path / f"rotated{suffix}"
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # rotate the stored pixels 90 degrees clockwise
    Image.fromarray(np.rot90(expected)).save(path, exif=exif, lossless=True)

    assert read_image_shape(path) == (32, 48)
    np.testing.assert_allclose(read_image(path), expected, atol=5)
    with Image.open(path) as pil_image:
        np.testing.assert_allclose(read_image(pil_image), expected, atol=5)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (RGB / 255, "must be uint8, got float64"),
        (RGB.transpose(2, 0, 1), r"must have shape .* got \(3, 12, 20\)"),
        (RGB[None], r"must have shape .* got \(1, 12, 20, 3\)"),
        (RGB[:0], r"must have shape .* got \(0, 20, 3\)"),
        (b"bytes", "must be a path, .* got bytes"),
        (None, "must be a path, .* got NoneType"),
    ],
)
def test_read_image_rejects_unsupported_type_dtype_or_shape(source, message):
    with pytest.raises(InputError, match=message):
        read_image(source)


@pytest.mark.parametrize(
    ("end_offset", "cause"), [(0, "not an image"), (-100, "truncated"), (None, "No such file")]
)
def test_read_image_error_names_file_and_cause(tmp_path, end_offset, cause):
    Image.fromarray(RGB).save(tmp_path / "valid.jpg")
    if end_offset is not None:
        (tmp_path / "bad.jpg").write_bytes((tmp_path / "valid.jpg").read_bytes()[:end_offset])
    with pytest.raises(InputError, match=rf"bad\.jpg.*{cause}"):
        read_image(tmp_path / "bad.jpg")
