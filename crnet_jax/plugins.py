"""Imports users' code: recipe files, and modules that register classes.

Code is imported only if the user names it or has installed it. A model directory never names any.
"""

import functools
import hashlib
import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType

from crnet_jax.errors import InputError, check_input

ENTRY_POINT_GROUP = "crnet_jax.plugins"

_imported_files: dict[str, Path] = {}


def load_plugin(source: str | os.PathLike[str]) -> ModuleType:
    """Import a Python file by its path, or a module by its dotted name.

    A file may import the modules beside it. It runs once, and again only after it is edited.

    Raises:
        InputError: if the file or module does not exist, or creates an invalid config.
            Other errors in its code propagate unchanged.
    """
    name = os.fspath(source)
    is_file = is_file_reference(name)
    check_input(
        Path(name).is_file() if is_file else is_importable(name),
        f"{name}: no such Python file or importable module",
    )
    try:
        if not is_file:
            return importlib.import_module(name)
        path = Path(name).resolve()
        digest = hashlib.sha256(os.fsencode(path) + path.read_bytes()).hexdigest()
        return import_file(f"crnet_plugin_{digest[:16]}", path)
    except InputError as error:
        raise InputError(f"{name}: {error}") from error


def is_file_reference(source: str) -> bool:
    """Return whether `source` is written as the path of a Python file."""
    return source.endswith(".py")


def is_importable(name: str) -> bool:
    """Return whether `name` is a module with code. Its parent packages are imported."""
    if not all(part.isidentifier() for part in name.split(".")):
        return False
    try:
        spec = importlib.util.find_spec(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        return False
    return spec is not None and spec.has_location  # any directory is a namespace package


def import_file(module_name: str, path: Path) -> ModuleType:
    """Import the file `path` as `module_name`, unless that module is already imported."""
    if module_name in sys.modules:
        return sys.modules[module_name]
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # last, so that its files shadow no installed package
    module = sys.modules[module_name] = ModuleType(module_name)
    module.__file__ = str(path)
    try:
        # Compiled from source: cached bytecode misses a same-size edit within one second.
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except BaseException:
        del sys.modules[module_name]
        raise
    _imported_files[module_name] = path
    return module


def get_imported_files() -> dict[str, Path]:
    """Return the arguments of each `import_file` call so far, to repeat in a worker process."""
    return dict(_imported_files)


@functools.cache
def load_entry_points() -> None:
    """Import the modules that installed packages list under `ENTRY_POINT_GROUP`."""
    from importlib import metadata  # slow to import

    for entry_point in metadata.entry_points(group=ENTRY_POINT_GROUP):
        entry_point.load()
