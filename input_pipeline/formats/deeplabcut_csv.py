"""Parses the CSV files in which DeepLabCut and Lightning Pose store labels."""

import csv
import io
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from crnet_jax.errors import InputError, check_input
from crnet_jax.io.files import read_text

LABEL_FILE_PREFIX = "collecteddata"

# The delimiter follows the name of the last header row. A spreadsheet may have quoted that name.
_COORDS_ROW = re.compile(r'(?:^|\r)[ "]*coords[ "]*([,;\t])', re.MULTILINE | re.IGNORECASE)
_MISSING_VALUES = "", "nan", "na", "n/a", "#n/a", "null", "none"


class LabelTable(NamedTuple):
    """The R rows of a CSV file, which has C pairs of x and y columns."""

    columns: list[tuple[str, str]]
    """The individual and the body part of each pair. A single-animal file's individual is ""."""
    image_names: list[str]
    points: np.ndarray
    """(R, C, 2) x and y, with NaN where unlabelled."""


def read_label_table(path: Path) -> LabelTable:
    """Read a file whose header rows are scorer, optionally individuals, bodyparts and coords.

    Raises:
        InputError: if the file has another layout, an invalid value, or a model's predictions.
    """
    text = read_text(path)
    coords_row = _COORDS_ROW.search(text)
    if coords_row is None:
        raise InputError(
            f"{path}: is not a DeepLabCut or Lightning Pose file: it has no header row `coords`"
        )
    delimiter = coords_row[1]
    rows = _read_rows(path, text, delimiter)
    header: dict[str, list[str]] = {}
    for _, row in rows:
        header[row[0].lower()] = row
        if "coords" in header:
            break
    column_indices = _find_point_columns(path, header)
    value_indices = [index for pair in column_indices.values() for index in pair]
    name_length = next(index for index, cell in enumerate(header["coords"]) if index and cell)

    image_names, values = [], []
    number_rows = [(line_number, _pad_row(row, len(header["coords"]))) for line_number, row in rows]
    has_decimal_comma = delimiter != "," and any(
        "," in row[index] for _, row in number_rows for index in value_indices
    )
    for line_number, row in number_rows:
        location = f"{path}, line {line_number}"
        check_input(
            not any(row[len(header["coords"]) :]), f"{location}: has more values than the header"
        )
        check_input(row[name_length - 1], f"{location}: has no image name")
        image_names.append("/".join(filter(None, row[:name_length])).replace("\\", "/"))
        values.append([_parse_value(row[i], has_decimal_comma, location) for i in value_indices])
    points = np.reshape(values, (len(values), len(column_indices), 2))
    columns = list(column_indices)
    for row_index, column in np.argwhere(np.isnan(points).sum(axis=-1) == 1):
        line_number, body_part = number_rows[row_index][0], columns[column][1]
        raise InputError(f"{path}, line {line_number}: {body_part} has only one of x and y")
    return LabelTable(columns, image_names, points)


def _read_rows(path: Path, text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the stripped cells of each row that has a value."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield reader.line_num, cells
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}") from error


def _pad_row(row: list[str], length: int) -> list[str]:
    return row + [""] * (length - len(row))


def _find_point_columns(
    path: Path, header: dict[str, list[str]]
) -> dict[tuple[str, str], tuple[int, int]]:
    """Return the indices of the x and y columns, by individual and body part."""
    for name in ("bodyparts", "coords"):
        check_input(name in header, f"{path}: has no header row `{name}`")
    coords = [cell.lower() for cell in header["coords"]]
    # DeepLabCut's refinement tool can leave a likelihood column among a user's labels.
    check_input(
        "likelihood" not in coords or path.name.lower().startswith(LABEL_FILE_PREFIX),
        f"{path}: has likelihood columns, so it holds a model's predictions, not labels",
    )
    individuals, body_parts = (
        _pad_row(header.get(name, []), len(coords)) for name in ("individuals", "bodyparts")
    )
    indices: dict[tuple[str, str], dict[str, int]] = {}
    for index, axis in enumerate(coords):
        if axis in ("x", "y"):
            check_input(body_parts[index], f"{path}: column {index + 1} has no body part")
            axes = indices.setdefault((individuals[index], body_parts[index]), {})
            check_input(axis not in axes, f"{path}: has two {axis} columns for {body_parts[index]}")
            axes[axis] = index
    check_input(indices, f"{path}: has no x and y columns")
    for (_, body_part), axes in indices.items():
        check_input(len(axes) == 2, f"{path}: {body_part} needs both an x and a y column")
    return {key: (axes["x"], axes["y"]) for key, axes in indices.items()}


def _parse_value(cell: str, has_decimal_comma: bool, location: str) -> float:
    if cell.lower() in _MISSING_VALUES:
        return math.nan
    check_input(
        not (has_decimal_comma and "." in cell),
        f"{location}: {cell!r} is ambiguous, because other values have a decimal comma",
    )
    try:
        value = float(cell.replace(",", ".") if has_decimal_comma else cell)
    except ValueError:
        value = math.inf
    check_input(not math.isinf(value), f"{location}: expected a coordinate, got {cell!r}")
    return value
