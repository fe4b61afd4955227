"""Gives an image file for each labelled frame of a SLEAP video.

Training reads frames in random order, which is slow in a compressed video. They are therefore
extracted once, as PNG files in the cache directory. sleap-io decodes them, so that a frame index
means the frame that SLEAP showed.
"""

import hashlib
import posixpath
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from crnet_jax.errors import InputError
from crnet_jax.io.files import get_cache_directory, write_atomically
from crnet_jax.progress import track_progress
from crnet_jax.threads import map_in_threads
from input_pipeline.formats.file_search import list_subdirectories
from input_pipeline.formats.image_files import locate_images, normalize_name


def get_video_name(video: Any) -> str:
    """Return the file name of a `sleap_io.Video`, which does not depend on where it is stored."""
    while video.source_video is not None:
        video = video.source_video
    if video.backend_metadata.get("filename") == ".":
        return "embedded"
    name = video.filename[0] if isinstance(video.filename, list) else video.filename
    return posixpath.basename(normalize_name(str(name)))


def locate_frames(
    video: Any, indices: Sequence[int], labels_path: Path, video_directory: Path | None
) -> list[str]:
    """Return the path of an image file for each of the ascending frame `indices` of `video`.

    If the video is missing, every path is its expected one, which image validation reports.

    Args:
        video: a `sleap_io.Video` that is not open.
        indices: 0-based frame indices.
        labels_path: the .slp file.
        video_directory: the value of `--images`, which replaces the directories to search.

    Raises:
        InputError: if a frame cannot be decoded.
    """
    if isinstance(video.filename, list):  # a sequence of image files
        if indices[-1] >= len(video.filename):
            raise InputError(
                f"{labels_path}: labels frame {indices[-1]} of {len(video.filename)} images"
            )
        names = [str(video.filename[index]) for index in indices]
        return [path for _, path in locate_images(names, labels_path, video_directory)]

    is_embedded = video.backend_metadata.get("filename") == "."
    path = labels_path if is_embedded else _find_video(video.filename, labels_path, video_directory)
    if not path.is_file():
        return [str(path)] * len(indices)
    directory = _get_frame_directory(path, video)
    files = {index: directory / f"{index}.png" for index in indices}
    if missing := [index for index, file in files.items() if not file.exists()]:

        def write_frame(item: tuple[int, np.ndarray]) -> None:
            index, pixels = item
            write_atomically(files[index], cv2.imencode(".png", pixels[..., ::-1])[1].tobytes())

        written = map_in_threads(write_frame, _decode_frames(video, path, missing))
        for _ in track_progress(written, "frame", len(missing)):
            pass
    return [str(files[index]) for index in indices]


def _find_video(stored_name: str, labels_path: Path, video_directory: Path | None) -> Path:
    """Return the video's path, which may be stored as on another machine, or its expected one."""
    name = str(stored_name).replace("\\", "/")
    parts = [part for part in name.split("/") if part]
    base = labels_path.parent if video_directory is None else video_directory
    candidates = [base.joinpath(*parts[start:]) for start in range(len(parts))]
    candidates.insert(0 if video_directory is None else len(candidates), base / name)
    if path := next((path for path in candidates if path.is_file()), None):
        return path
    matches = [
        path / parts[-1] for path in list_subdirectories(base) if (path / parts[-1]).is_file()
    ]
    return matches[0] if len(matches) == 1 else base / parts[-1]


def _get_frame_directory(path: Path, video: Any) -> Path:
    """Return the cache directory of a video's frames, which changes if the file does."""
    status = path.stat()
    view = [video.backend_metadata.get(key) for key in ("dataset", "crop", "grayscale")]
    identity = ascii((str(path.resolve()), status.st_size, status.st_mtime_ns, view))
    return get_cache_directory() / "frames" / hashlib.sha256(identity.encode()).hexdigest()[:16]


def _decode_frames(video: Any, path: Path, indices: list[int]) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each of `indices` with its pixels (H, W, C)."""
    index = indices[0]
    try:
        video.open(filename=str(path.absolute()))
        for index in indices:
            yield index, video[index]
    except Exception as error:  # each of sleap-io's backends has its own exception types
        raise InputError(f"{path}: cannot decode the labelled frame {index}: {error}") from error
    finally:
        video.close()
