"""Local and gs:// paths, typed JSON, file locks and atomic writes."""

import json
import os
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import filelock
import msgspec
import platformdirs

from crnet_jax.errors import InputError, check_input, summarize_error

if TYPE_CHECKING:
    from etils import epath


type AnyPath = Path | epath.Path
"""A local `pathlib.Path`, or an `epath.Path` in a Cloud Storage bucket."""

MAX_JSON_BYTES = 4 * 2**30  # about 18 times the size of COCO's largest keypoint file
MAX_TEXT_BYTES = 2**28


def get_cache_directory() -> Path:
    """Return `$CRNET_CACHE_DIR` if it is set, or else the platform's user cache directory."""
    if directory := os.environ.get("CRNET_CACHE_DIR"):
        return Path(directory)
    return platformdirs.user_cache_path("crnet-jax")


def parse_path(location: str | os.PathLike[str]) -> AnyPath:
    """Convert a local path or a gs:// URL to a path object.

    For a URL, this sends one request to check that the bucket is accessible.

    Raises:
        InputError: if the URL has another scheme, or the bucket cannot be accessed.
    """
    text = os.fspath(location)
    if "://" not in text:
        return Path(text)
    check_input(text.startswith("gs://"), f"{text}: only local paths and gs:// URLs are supported")
    import fsspec
    from etils import epath

    # Training also writes through other clients, which would make cached listings stale.
    fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)
    path = epath.Path(text)
    try:
        path.exists()
    except Exception as error:  # gcsfs's errors and its HTTP client's share no base class
        raise InputError(
            f"{text}: cannot access the bucket; check its name and your Google credentials. "
            f"Cause: {summarize_error(error)}"
        ) from error
    return path


@contextmanager
def open_local_copy(path: AnyPath) -> Iterator[Path]:
    """Yield `path` if it is local, or else a downloaded copy that is deleted after the block."""
    if isinstance(path, Path):
        yield path
        return
    with tempfile.TemporaryDirectory() as directory:
        yield Path(path.copy(Path(directory) / path.name))


def read_json[T](
    path: AnyPath, schema: type[T], object_hook: Callable[[dict], Any] | None = None
) -> T:
    """Read a JSON file, and convert its content to a type.

    Args:
        path: the file, of at most `MAX_JSON_BYTES`.
        schema: a type that msgspec can convert to.
        object_hook: replaces each JSON object during parsing, as in `json.loads`.

    Raises:
        InputError: if the file is unreadable, too large, not JSON, or does not match `schema`.
    """
    try:
        size = path.stat().st_size if isinstance(path, Path) else path.stat().length
        check_input(size <= MAX_JSON_BYTES, f"its size, {size} bytes, exceeds the limit of 4 GiB")
        content = json.loads(path.read_bytes(), object_hook=object_hook)
    except OSError as error:
        cause = error.strerror if error.strerror else repr(error)
        raise InputError(f"{path}: {cause}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: cannot be read as JSON: {error}") from error
    return convert_json(content, schema, path)


def read_text(path: Path) -> str:
    """Read a UTF-8 text file, without its byte order mark if it has one.

    Raises:
        InputError: if the file is unreadable, larger than `MAX_TEXT_BYTES`, or not UTF-8.
    """
    try:
        size = path.stat().st_size
        check_input(size <= MAX_TEXT_BYTES, f"its size, {size} bytes, exceeds the limit of 256 MiB")
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except ValueError as error:
        raise InputError(f"{path}: cannot be read as UTF-8 text: {error}") from error


def read_yaml(path: Path) -> Any:
    """Read a YAML file of plain data.

    Raises:
        InputError: if the file is unreadable or invalid.
    """
    import yaml

    try:
        return yaml.safe_load(read_text(path))
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path}: cannot be read as YAML: {error}") from error


def read_versioned_json[T](path: AnyPath, schema: type[T], max_version: int) -> T:
    """Read a JSON file that crnet-jax wrote, with the checks of `convert_versioned_json`."""
    return convert_versioned_json(read_json(path, dict), schema, path, max_version)


def convert_versioned_json[T](
    content: dict, schema: type[T], path: AnyPath | str, max_version: int
) -> T:
    """Check the `format_version` of a file that crnet-jax wrote, and then convert its content.

    The version is checked first, so a later release's file is not reported as a schema mismatch.

    Args:
        content: the parsed JSON object.
        schema: a type that msgspec can convert to.
        path: names the file in error messages.
        max_version: the latest supported format version.

    Raises:
        InputError: if the version is missing or unsupported, or `content` does not match `schema`.
    """
    version = content.get("format_version")
    check_input(
        isinstance(version, int),
        f"{path}: not a crnet-jax file: format_version must be an integer, got {version!r}",
    )
    check_input(
        version in range(1, max_version + 1),
        f"{path}: has format version {version}, but this release supports versions up to "
        f"{max_version}; upgrade crnet-jax",
    )
    return convert_json(content, schema, path)


def convert_json[T](content: Any, schema: type[T], path: AnyPath | str) -> T:
    """Convert parsed JSON to `schema` with msgspec's lax rules, which accept "1" as a number.

    Raises:
        InputError: if `content` does not match `schema`. The message names `path`.
    """
    try:
        return msgspec.convert(content, schema, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{path}: {error}") from error


def is_results_list(path: Path, key: bytes = b"") -> bool:
    """Return whether `path` is empty or starts like a COCO results list that contains `key`.

    Only the first 64 KiB are read. They must contain `"image_id"`, because MPII's annotation files
    are also JSON lists.
    """
    with path.open("rb") as file:
        prefix = file.read(2**16).strip()
    if prefix in (b"", b"[]"):
        return True
    return prefix.startswith(b"[") and b'"image_id"' in prefix and key in prefix


def acquire_file_lock(path: Path, error_message: str) -> AbstractContextManager[object]:
    """Acquire an exclusive lock on the file `path` without blocking.

    Returns:
        A context manager that releases the lock on exit. Process exit also releases it.

    Raises:
        InputError: with `error_message`, if the lock is already held.
    """
    try:
        return filelock.FileLock(path).acquire(blocking=False)
    except filelock.Timeout as error:
        raise InputError(error_message) from error


@contextmanager
def attach_path_to_errors(path: Path) -> Iterator[None]:
    """Re-raise an `OSError` with `path` as its file name. A failed `write` reports none."""
    try:
        yield
    except OSError as error:
        cause = error.strerror if error.strerror else str(error)
        raise OSError(error.errno, cause, str(path)) from error


def write_json(path: AnyPath, content: Any, indent: int | None = None) -> None:
    """Atomically write `content`, which may contain dataclasses and structs, as JSON."""
    write_atomically(path, json.dumps(msgspec.to_builtins(content), indent=indent).encode() + b"\n")


def write_atomically(path: AnyPath, content: bytes, sync: bool = True) -> None:
    """Write a file so that readers see either its old content or all of `content`.

    Args:
        path: the destination. Its parent directory is created if necessary. If it is a symbolic
            link, the link is replaced and its target is unchanged.
        content: the new content.
        sync: whether to call `fsync`, so that the guarantee also holds after a power failure.

    Raises:
        OSError: if the write fails. For a local file, the error names `path`.
    """
    if not isinstance(path, Path):  # Cloud Storage uploads are atomic
        path.write_bytes(content)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with attach_path_to_errors(path):
            with temporary_path.open("wb") as file:
                file.write(content)
                file.flush()
                if sync:
                    os.fsync(file.fileno())
            temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def remove_partial_files(directory: AnyPath) -> None:
    """Delete the temporary files that a killed `write_atomically` left in `directory`.

    The caller must have exclusive access to `directory`.
    """
    if isinstance(directory, Path):
        for temporary_path in filter(Path.is_file, directory.glob(".*.partial")):
            temporary_path.unlink()
