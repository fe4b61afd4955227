"""Assigns the JSON files of a COCO-style dataset directory to splits."""

from collections import defaultdict
from pathlib import Path

from crnet_jax.errors import check_input
from crnet_jax.io.files import is_results_list
from input_pipeline.formats.file_search import list_by_suffix, list_subdirectories
from input_pipeline.formats.image_files import COCO_FILE_NAME
from input_pipeline.formats.split_names import SPLIT_ALIASES, WHOLE_SPLIT, find_split_name

# These mark a workdir or a model directory, which users often keep beside their data.
_OUTPUT_MARKER_FILES = ("run.json", "model.safetensors")


def find_split_files(directory: Path) -> dict[str, list[Path]]:
    """Find the annotation files in `directory` and its immediate subdirectories.

    Returns:
        The candidate files of each split. A split with several candidates is ambiguous.

    Raises:
        InputError: if there is no annotation file.
    """
    files = list_by_suffix(directory, ".json")
    for subdirectory in list_subdirectories(directory):
        if not any((subdirectory / name).exists() for name in _OUTPUT_MARKER_FILES):
            files += list_by_suffix(subdirectory, ".json")

    files_by_split = _group_by_coco_name(files)
    if files_by_split:
        files = sorted({split_files[0] for split_files in files_by_split.values()})
    else:
        files = [file for file in files if file.is_file() and not is_results_list(file)]
        files_by_split = _group_by_split_name(files, directory)
    check_input(
        files,
        f"{directory}: contains no COCO or MPII annotations, and no YOLO-pose YAML file, "
        "CollectedData CSV file or .slp file",
    )
    if "train" not in files_by_split and "val" not in files_by_split:
        files_by_split[WHOLE_SPLIT] = files
    return files_by_split


def _group_by_coco_name(files: list[Path]) -> dict[str, list[Path]]:
    """Map `val2017` to `person_keypoints_val2017.json`, and `val` to the latest year's file."""
    files_by_split = {}
    for file in files:
        if match := COCO_FILE_NAME.fullmatch(file.name):
            split = SPLIT_ALIASES.get(match["split"].lower(), match["split"])
            files_by_split[split + (match["year"] or "")] = [file]
            files_by_split[split] = [file]
    return files_by_split


def _group_by_split_name(files: list[Path], directory: Path) -> dict[str, list[Path]]:
    """Group by the split in a path, as in `annot/valid.json` or `train/_annotations.coco.json`."""
    files_by_split = defaultdict(list)
    for file in files:
        if split := find_split_name(str(file.relative_to(directory))):
            files_by_split[split].append(file)
    return dict(files_by_split)
