"""Discovery of the image and video files in a directory tree."""

import os
from collections import deque
from pathlib import Path

from crnet_jax.io.images import is_multi_frame_image, is_readable_image

# Files with these suffixes are reported if they are unreadable. Others are identified by content.
_SINGLE_FRAME_SUFFIXES = {".bmp", ".heic", ".heif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg"}
_IMAGE_SUFFIXES = {*_SINGLE_FRAME_SUFFIXES, ".avif", ".gif", ".png", ".tif", ".tiff", ".webp"}

# Camera raw files are TIFFs in which Pillow would read only the thumbnail.
_NON_IMAGE_SUFFIXES = {".arw", ".cr2", ".dng", ".nef", ".pef", ".srw", ".json", ".txt"}

_VIDEO_SUFFIXES = {
    *(".3g2", ".3gp", ".asf", ".avi", ".dv", ".flv", ".h264", ".h265", ".hevc", ".m2ts", ".m4v"),
    *(".mjpeg", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".mxf", ".nut", ".ogv", ".vob"),
    *(".webm", ".wmv", ".y4m"),
}
_MPEG_TS_PACKET_SIZE = 188
_MPEG_TS_SYNC_BYTE = b"\x47"


def list_files(directory: Path) -> list[Path]:
    """Return the sorted files below `directory`, without hidden files and directories.

    Links to directories are followed, except to an ancestor or to one that is already listed.

    Raises:
        OSError: if a directory cannot be read.
    """
    files = []
    visited_directories = set(directory.resolve().parents)
    pending_directories = deque([directory])
    while pending_directories:
        current_directory = pending_directories.popleft()
        resolved_directory = current_directory.resolve()
        if resolved_directory in visited_directories:
            continue
        visited_directories.add(resolved_directory)
        with os.scandir(current_directory) as scan:
            entries = sorted(scan, key=lambda entry: entry.name)
        for entry in entries:
            if entry.name.startswith("."):
                continue
            if not entry.is_dir():
                files.append(current_directory / entry.name)
            elif entry.is_symlink():  # visited last, so that a directory keeps its real name
                pending_directories.append(current_directory / entry.name)
            else:
                pending_directories.appendleft(current_directory / entry.name)
    return sorted(files)


def is_image_file(path: Path) -> bool:
    """Return whether `path` has a common image suffix, or content that Pillow reads."""
    suffix = path.suffix.lower()
    if suffix in _IMAGE_SUFFIXES:
        return True
    return suffix not in _NON_IMAGE_SUFFIXES and path.is_file() and is_readable_image(path)


def is_container_file(path: Path) -> bool:
    """Return whether `path` has the suffix of a video container.

    A `.ts` file may be TypeScript, so it must also start with three MPEG-TS packets.
    """
    if path.suffix.lower() == ".ts" and path.is_file():
        with path.open("rb") as file:
            packets = file.read(3 * _MPEG_TS_PACKET_SIZE)
        return packets[::_MPEG_TS_PACKET_SIZE] == 3 * _MPEG_TS_SYNC_BYTE
    return path.suffix.lower() in _VIDEO_SUFFIXES


def is_video_file(path: Path) -> bool:
    """Return whether `path` is a video container, an animated image or an image stack."""
    if path.suffix.lower() in _SINGLE_FRAME_SUFFIXES:
        return False
    return is_container_file(path) or (path.is_file() and is_multi_frame_image(path))
