"""Helpers for JSON annotation files, which can have hundreds of megabytes."""

import gc
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_HEADER_BYTES = 2**16


def is_json_array(path: Path) -> bool:
    """Return whether `path` is a regular file that starts with `[`. Only its header is read."""
    if not path.is_file():  # reading a pipe would consume its header
        return False
    try:
        with path.open("rb") as file:
            header = file.read(_HEADER_BYTES)
    except OSError:
        return False
    return header.decode(json.detect_encoding(header), errors="replace").lstrip().startswith("[")


@contextmanager
def disable_garbage_collection() -> Iterator[None]:
    """Disable the cyclic garbage collector inside the block.

    While a large file is parsed, it would repeatedly traverse millions of live objects.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
