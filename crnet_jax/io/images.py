"""Reading, warping and writing of images as (H, W, 3) RGB uint8 arrays."""

import io
import os
import warnings
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol, runtime_checkable

import cv2
import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageOps

from crnet_jax import geometry
from crnet_jax.errors import InputError, check_input, escape_line
from crnet_jax.geometry import Shape
from crnet_jax.io.files import write_atomically

pillow_heif.register_heif_opener()


@runtime_checkable
class StoredImage(Protocol):
    """An encoded image inside a container, such as a record file. Errors show its `str`."""

    def read_bytes(self) -> bytes:
        """Return the encoded image."""


ImageFile = str | os.PathLike[str] | StoredImage
ImageLike = ImageFile | Image.Image | np.ndarray

_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)  # EXIF orientations that swap width and height

# The extra frames of other formats (MPO, HEIF, PSD, ICO) are depth maps, layers or thumbnails.
_SEQUENCE_FORMATS = "AVIF", "DCX", "FLI", "GIF", "PNG", "TIFF", "WEBP"

# Pillow identifies these, but decodes them only through a plugin or by running Ghostscript.
_UNSUPPORTED_FORMATS = "BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"


class BitDepthScaler:
    """Scales 16-bit pixels to uint8 from the smallest even bit depth, 8 to 16, that holds them.

    Cameras store 10- and 12-bit values unscaled in 16-bit files. The depth never decreases from
    one call to the next, so the dark frames of a sequence stay dark.
    """

    def __init__(self) -> None:
        self._bit_depth = 8

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        """Return the non-negative integer array `pixels` scaled to uint8, in the same shape."""
        bit_count = int(pixels.max()).bit_length()
        self._bit_depth = max(self._bit_depth, bit_count + bit_count % 2)
        return (pixels >> (self._bit_depth - 8)).astype(np.uint8)


def read_file_bytes(file: ImageFile) -> bytes:
    """Return the encoded content of an image path or a `StoredImage`."""
    if isinstance(file, str | os.PathLike):
        return Path(file).read_bytes()
    return file.read_bytes()


def read_image(source: ImageLike) -> np.ndarray:
    """Read an image, apply its EXIF orientation, and convert it to 8-bit RGB without alpha.

    Args:
        source: a path, a `StoredImage`, a PIL image, or a uint8 array of shape (H, W) or (H, W, C)
            with C <= 4. Of a multi-frame file, the first frame is read, with a warning.

    Returns:
        A contiguous (H, W, 3) RGB uint8 array.

    Raises:
        InputError: if the file cannot be decoded, or the type, dtype or shape is unsupported.
    """
    if isinstance(source, np.ndarray):
        return _convert_array(source)
    if isinstance(source, Image.Image):
        return _convert_pil_image(source.copy(), BitDepthScaler())
    check_input(
        isinstance(source, str | os.PathLike | StoredImage),
        f"an image must be a path, a PIL image or a NumPy array, got {type(source).__name__}",
    )
    with _open_image(source) as image:
        if _has_multiple_frames(image):
            message = f"{source}: has several frames, and only the first is read as an image"
            warnings.warn(escape_line(message), stacklevel=2)
        return _decode_frame(image, source, BitDepthScaler())


def read_image_frames(path: Path) -> Generator[tuple[float | None, np.ndarray]]:
    """Read the frames of an animation or an image stack.

    Yields:
        The frame's duration in seconds, or None if the file gives none, and its (H, W, 3) RGB uint8
        pixels.

    Raises:
        InputError: if the file cannot be decoded.
    """
    scaler = BitDepthScaler()
    with _open_image(path) as image:
        for index in range(getattr(image, "n_frames", 1)):
            image.seek(index)
            pixels = _decode_frame(image, path, scaler)
            duration_ms = image.info.get("duration")
            yield (duration_ms / 1000 if duration_ms else None), pixels


def count_frames(path: Path) -> int:
    """Return the number of frames in an image file. Raise `InputError` if it is unreadable."""
    with _open_image(path) as image:
        return getattr(image, "n_frames", 1)


def is_readable_image(path: Path) -> bool:
    """Return whether Pillow identifies the content of `path`, whatever its suffix."""
    try:
        with _open_image(path):
            return True
    except InputError:
        return False


def is_multi_frame_image(path: Path) -> bool:
    """Return whether `path` is an animation or an image stack. An unreadable file is not."""
    try:
        with _open_image(path) as image:
            return _has_multiple_frames(image)
    except InputError:
        return False


def _has_multiple_frames(image: Image.Image) -> bool:
    if image.format not in _SEQUENCE_FORMATS or not getattr(image, "is_animated", False):
        return False
    if image.format != "TIFF":
        return True
    first_size = image.size
    image.seek(1)
    is_stack = image.size == first_size  # a thumbnail or a pyramid level is smaller
    image.seek(0)
    return is_stack


def read_image_shape(file: ImageFile) -> Shape:
    """Read the height and width that `read_image` would return from the file's header.

    Raises:
        InputError: if the file is unreadable or not an image.
    """
    with _open_image(file) as image:
        is_transposed = image.getexif().get(ExifTags.Base.Orientation) in _TRANSPOSED_ORIENTATIONS
        # Pillow has already applied the orientation to the size of a TIFF.
        if is_transposed and image.format != "TIFF":
            return image.width, image.height
        return image.height, image.width


@contextmanager
def _open_image(file: ImageFile) -> Iterator[Image.Image]:
    """Open `file` with Pillow. Decoding errors in the block become an `InputError` naming it."""
    try:
        source = file if isinstance(file, str | os.PathLike) else io.BytesIO(file.read_bytes())
        with Image.open(source) as image:
            check_input(
                image.format not in _UNSUPPORTED_FORMATS, f"{image.format} is not supported"
            )
            yield image
    except Image.UnidentifiedImageError as error:
        raise InputError(f"{file}: not an image in a known format") from error
    except (
        OSError,
        ValueError,
        SyntaxError,
        EOFError,
        TypeError,
        Image.DecompressionBombError,
    ) as error:
        cause = error.strerror if isinstance(error, OSError) and error.strerror else error
        raise InputError(f"{file}: {cause}") from error


def _decode_frame(image: Image.Image, file: ImageFile, scaler: BitDepthScaler) -> np.ndarray:
    if not _is_16_bit_color(image):
        return _convert_pil_image(image, scaler)
    # Pillow keeps only the high byte of 16-bit color, which is nearly zero for 12-bit values.
    content: np.ndarray
    if isinstance(file, str | os.PathLike):
        content = np.memmap(str(file), mode="r")
    else:
        content = np.frombuffer(file.read_bytes(), np.uint8)
    frame_index = image.tell()
    is_decoded, frames = cv2.imdecodemulti(
        content, cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR, range=(frame_index, frame_index + 1)
    )
    check_input(is_decoded, f"cannot decode the 16-bit pixels of frame {frame_index}")
    return _convert_array(scaler(frames[0][..., ::-1]))  # BGR to RGB


def _is_16_bit_color(image: Image.Image) -> bool:
    if image.format not in ("PNG", "PPM", "TIFF") or image.mode not in ("RGB", "RGBA"):
        return False
    # The decoder's arguments are a raw mode such as `RGB;16B`, or a PPM's maximum value.
    arguments = [str(tile.args) for tile in getattr(image, "tile", [])[:1]]
    return any(";16" in text or (image.format == "PPM" and "65535" in text) for text in arguments)


def _convert_pil_image(image: Image.Image, scaler: BitDepthScaler) -> np.ndarray:
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    check_input(
        image.mode != "F",
        "floating-point pixels have no defined range; save the image with 8 or 16 bits",
    )
    if not image.mode.startswith("I"):
        return _convert_array(np.asarray(image if image.mode == "RGB" else image.convert("RGB")))
    pixels = np.asarray(image)  # Pillow's own conversion would clip these to white
    min_value, max_value = pixels.min(), pixels.max()
    check_input(
        min_value >= 0 and max_value < 2**16,
        f"pixel values must be in [0, 65535], got [{min_value}, {max_value}]",
    )
    return _convert_array(scaler(pixels))


def _convert_array(array: np.ndarray) -> np.ndarray:
    check_input(
        array.dtype == np.uint8,
        f"an image array must be uint8, got {array.dtype}, whose value range is ambiguous",
    )
    pixels = array[..., None] if array.ndim == 2 else array
    check_input(
        pixels.ndim == 3 and pixels.shape[2] <= 4 and pixels.size > 0,
        f"an image array must have shape (height, width, 3), got {array.shape}",
    )
    rgb = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., :1].repeat(3, axis=2)
    return np.ascontiguousarray(rgb)


def warp_image(
    image: np.ndarray, matrix: np.ndarray, output_shape: Shape, antialias: bool = True
) -> np.ndarray:
    """Resample an image bilinearly under an affine transform.

    Args:
        image: a (H, W, C) or (H, W) array.
        matrix: the (3, 3) transform from input to output coordinates; see `geometry`.
        output_shape: the height and width of the result.
        antialias: whether to average pixels first, when downscaling by a factor of 2 or more.

    Returns:
        The warped image, with the dtype of `image`. Pixels outside the input are zero.
    """
    downscale_factor = int(abs(np.linalg.det(matrix)) ** -0.5 + 1e-6)
    if antialias and downscale_factor > 1:  # bilinear sampling alone would skip pixels and alias
        height, width = image.shape[:2]
        new_width = max(width // downscale_factor, 1)
        new_height = max(height // downscale_factor, 1)
        image = cv2.resize(image, (new_width, new_height), interpolation=cv2.INTER_AREA)
        matrix = matrix @ geometry.create_resize_matrix(width / new_width, height / new_height)
    return cv2.warpAffine(image, matrix[:2], output_shape[::-1], flags=cv2.INTER_LINEAR)


def warp_region(
    image: np.ndarray, matrix: np.ndarray, output_shape: Shape, antialias: bool = True
) -> np.ndarray:
    """Apply `warp_image`, with the same arguments, to only the region that the output covers.

    The run time depends on the size of that region, not of `image`, which suits small crops.
    """
    height, width = output_shape
    padded_corners = np.array(
        [[-2, -2], [width + 1, -2], [-2, height + 1], [width + 1, height + 1]]
    )
    input_corners = geometry.transform_points(np.linalg.inv(matrix), padded_corners)
    max_coordinates = np.array(image.shape[1::-1]) - 1
    left, top = np.floor(input_corners.min(axis=0)).clip(0, max_coordinates).astype(int)
    right, bottom = np.ceil(input_corners.max(axis=0)).clip(0, max_coordinates).astype(int)
    region = image[top : bottom + 1, left : right + 1]
    region_matrix = matrix @ geometry.create_translation_matrix(left, top)
    return warp_image(region, region_matrix, output_shape, antialias)


def encode_image(image: np.ndarray, image_format: str, max_size: int) -> bytes:
    """Encode an image for display.

    Args:
        image: a (H, W, 3) RGB uint8 array.
        image_format: "JPEG" or "PNG".
        max_size: the maximum height and width. A larger image is downscaled to fit.

    Returns:
        The content of the image file.
    """
    scale = max_size / max(image.shape[:2])
    if scale < 1:
        height, width = (max(round(size * scale), 1) for size in image.shape[:2])
        image = cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)
    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, image_format, quality=80)
    return buffer.getvalue()


def write_image(path: Path, image: np.ndarray) -> None:
    """Atomically write a (H, W, 3) RGB uint8 `image` to `path` as JPEG, whatever the suffix."""
    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, "JPEG", quality=92)
    write_atomically(path, buffer.getvalue(), sync=False)
