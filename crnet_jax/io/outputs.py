"""Checks and locks that prevent a command from overwriting unrelated files or concurrent output."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from crnet_jax.errors import check_input
from crnet_jax.io.files import acquire_file_lock, attach_path_to_errors, is_results_list


@contextmanager
def claim_output(
    path: Path, description: str, is_replaceable: Callable[[Path], bool]
) -> Iterator[None]:
    """Create the parent directory of `path`, and lock `path` until the block ends.

    Args:
        path: the file or directory that the block writes.
        description: the kind of output that may be replaced, such as "a results file".
        is_replaceable: returns whether an existing `path` may be overwritten.

    Raises:
        InputError: if `path` exists and is not replaceable, or another process has locked it.
    """
    absolute_path = path.resolve() if path.is_dir() else path.absolute()
    lock_path = absolute_path.with_name(f".{absolute_path.name}.lock")
    lock_path.parent.mkdir(parents=True, exist_ok=True)
    with attach_path_to_errors(path):
        lock = acquire_file_lock(
            lock_path, f"{path}: another process is writing it; choose another output path"
        )
    with lock:
        try:
            check_input(
                not path.exists() or is_replaceable(path),
                f"{path}: already exists and is not {description}; choose another output path",
            )
            yield
        finally:
            lock_path.unlink(missing_ok=True)  # filelock retries if it locks an unlinked file


def is_keypoint_results_file(path: Path) -> bool:
    """Return whether `path` is a COCO results list of keypoints, and not one of boxes."""
    return path.is_file() and is_results_list(path, b'"keypoints"')


def has_marker(path: Path, marker: bytes) -> bool:
    """Return whether `path` is an empty file, or a file with `marker` in its first KiB."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        prefix = file.read(1024)
    return not prefix or marker in prefix
