"""Access to MATLAB and HDF5 files, whose values may be missing, empty or nested in cells."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import scipy  # loads `scipy.io` on first use

from crnet_jax.errors import InputError, check_input

SUFFIXES = (".mat", ".h5")
MAX_BYTES = 2**28  # about 20 times the size of the MPII release


def read_variables(path: Path) -> dict[str, Any]:
    """Return the top-level variables of a `.mat` or `.h5` file by name.

    Raises:
        InputError: if the file is missing, larger than `MAX_BYTES` or corrupt.
    """
    check_input(path.is_file(), f"{path}: no such file")
    check_input(path.stat().st_size <= MAX_BYTES, f"{path}: larger than the limit of 256 MiB")
    try:
        if path.suffix.lower() == ".mat":
            variables = scipy.io.loadmat(path)
            return {name: value for name, value in variables.items() if not name.startswith("__")}
        import h5py

        with h5py.File(path) as file:
            return {name: np.asarray(value) for name, value in file.items()}
    except Exception as error:  # SciPy raises many exception types for a corrupt file
        raise InputError(f"{path}: cannot be read as a {path.suffix} file: {error}") from error


@contextmanager
def translate_layout_errors(path: Path, expected_layout: str) -> Iterator[None]:
    """Re-raise lookup and conversion errors as an `InputError` that names `path`.

    Args:
        path: the file whose variables the block accesses.
        expected_layout: a description of the expected content, for the message.
    """
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except (KeyError, IndexError, TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{path}: is not {expected_layout}: {error!r}") from error


def list_structs(value: Any, *fields: str) -> list[np.void]:
    """Return the structs in `value`, or those at the nested field path `fields` below them."""
    if not isinstance(value, np.ndarray | np.void):
        return []
    if value.dtype == object:
        return [struct for cell in value.flat for struct in list_structs(cell, *fields)]
    structs = list(value.flat) if value.dtype.names else []
    if not fields:
        return structs
    children = (_get_field(struct, fields[0]) for struct in structs)
    return [struct for child in children for struct in list_structs(child, *fields[1:])]


def get_scalars(struct: np.void, *names: str) -> list[float]:
    """Return the first number of each named field, or NaN if the field is missing or empty."""
    values = (_get_field(struct, name) for name in names)
    return [float(value.flat[0]) if value.size else np.nan for value in values]


def create_struct_array(**columns: Any) -> np.ndarray:
    """Return a (1, N) struct array for `savemat`, from N values for each field."""
    length = len(next(iter(columns.values())))
    array = np.empty((1, length), [(name, object) for name in columns])
    for name, values in columns.items():
        for index, value in enumerate(values):
            array[name][0, index] = value
    return array


def _get_field(struct: np.void, name: str) -> np.ndarray:
    return struct[name] if name in (struct.dtype.names or ()) else np.empty(0)
