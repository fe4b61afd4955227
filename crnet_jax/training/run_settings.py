"""A workdir's run.json, which records the settings that determine the run's weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from crnet_jax.errors import check_input
from crnet_jax.io.files import AnyPath, read_versioned_json, write_json
from crnet_jax.io.model_io import BEST_DIRECTORY, LAST_DIRECTORY
from crnet_jax.settings import find_differences

FORMAT_VERSION = 2
"""The version of run.json and of the checkpoints beside it."""

RUN_FILE = "run.json"
SNAPSHOTS_DIRECTORY = "snapshots"


@dataclass(frozen=True)
class _RunFile:
    format_version: int
    settings: dict[str, Any]


def read_settings(workdir: AnyPath) -> dict[str, Any]:
    """Return the settings of the run in `workdir`.

    Raises:
        InputError: if its run.json is missing, is invalid, or has a later format version.
    """
    settings = read_versioned_json(workdir / RUN_FILE, _RunFile, FORMAT_VERSION).settings
    # Releases up to 0.6 stored neither name. Only their top-down recipes had an input width, and
    # only their ResNets had depths.
    implied_names = {
        "method": "topdown_heatmap" if "input_width" in settings else "associative_embedding",
        "trunk": "resnet" if "depths" in settings.get("network", {}) else "hrnet",
    }
    return implied_names | settings


def write_settings(workdir: AnyPath, settings: dict[str, Any]) -> None:
    """Write `settings` to the run.json of `workdir`."""
    write_json(workdir / RUN_FILE, _RunFile(FORMAT_VERSION, settings), indent=2)


def upgrade_format_version(workdir: AnyPath) -> None:
    """Raise the version of an older run.json, keeping its settings, before the run resumes.

    An earlier release then rejects the workdir, instead of treating new checkpoints as corrupt.
    """
    run_file = read_versioned_json(workdir / RUN_FILE, _RunFile, FORMAT_VERSION)
    if run_file.format_version < FORMAT_VERSION:
        write_settings(workdir, run_file.settings)


def check_settings_unchanged(
    workdir: AnyPath, stored: dict[str, Any], settings: dict[str, Any], defaults: dict[str, Any]
) -> None:
    """Raise `InputError` if `settings` differ from the `stored` settings of the run in `workdir`.

    A setting that is missing from `stored` was added in a later release, and is compared with its
    value in `defaults`.
    """
    changes = [
        f"{name} was {stored_value} and is now {value}"
        for name, stored_value, value in find_differences(stored, settings, defaults)
    ]
    check_input(
        not changes,
        f"{workdir} contains a run with other settings: {'; '.join(changes)}. "
        "Repeat its command to resume it, or choose another --workdir",
    )


def find_workdir(model_directory: AnyPath) -> AnyPath | None:
    """Return the workdir that has `model_directory` as its `best`, `last` or a snapshot, if any."""
    if isinstance(model_directory, Path):
        model_directory = model_directory.resolve()
    if model_directory.parent.name == SNAPSHOTS_DIRECTORY:
        workdir = model_directory.parent.parent
    elif model_directory.name in (BEST_DIRECTORY, LAST_DIRECTORY):
        workdir = model_directory.parent
    else:
        return None
    return workdir if (workdir / RUN_FILE).is_file() else None
