"""Reads the config of a YOLO-pose dataset: a YAML file, or Label Studio's `notes.json`."""

from pathlib import Path
from typing import Any

import msgspec

from crnet_jax.errors import check_input
from crnet_jax.io.files import convert_json, read_json, read_yaml
from crnet_jax.structures.known_skeletons import COCO, create_skeleton_from_names
from crnet_jax.structures.skeleton import MAX_KEYPOINTS, Limbs, Skeleton, create_numbered_names
from input_pipeline.formats.coco_schema import CocoCategory
from input_pipeline.formats.split_names import SPLIT_ALIASES

LABEL_STUDIO_FILE = "notes.json"

_Names = list[str | int]


class YoloConfig(msgspec.Struct):
    """The keys of a YOLO-pose YAML file, other than its splits."""

    kpt_shape: tuple[int, int]
    path: str | None = None
    names: Any = None  # class names, as a list or a dict by index
    kpt_names: dict[int | str, _Names] | list[str | int | _Names] | None = None
    node_names: _Names | None = None  # SLEAP's key for the keypoint names
    skeleton: list[tuple[int | str, int | str]] | None = None
    flip_idx: list[int] | None = None
    kpt_oks_sigmas: list[float] | None = None

    @property
    def category_ids(self) -> tuple[int, ...]:
        """The category id of each declared class. Class N is category N + 1."""
        class_count = len(self.names) if isinstance(self.names, list | dict) else 0
        return tuple(range(1, class_count + 1))


class _LabelStudioNotes(msgspec.Struct):
    categories: list[CocoCategory]


def read_yaml_config(path: Path) -> tuple[YoloConfig, dict[str, list[str]]]:
    """Read a YOLO-pose YAML file.

    Returns:
        The config, and each split's unresolved image directories or list files.

    Raises:
        InputError: if the file is invalid, or has no split.
    """
    content = read_yaml(path)
    config = convert_json(content, YoloConfig, path)
    locations: dict[str, list[str]] = {}
    for key, value in content.items():
        split = SPLIT_ALIASES.get(str(key).lower())
        # CVAT writes `NAME: NAME.txt` for each subset, whatever the user named it.
        if value and (split or value == f"{key}.txt"):
            values = convert_json(
                value if isinstance(value, list) else [value], list[str], f"{path}: {key}"
            )
            locations.setdefault(split or str(key), []).extend(values)
    check_input(locations, f"{path}: specifies no images; it requires a train, val or test key")
    return config, locations


def read_label_studio_config(path: Path) -> YoloConfig:
    """Read Label Studio's `notes.json`. Raise `InputError` if it declares no keypoints."""
    categories = read_json(path, _LabelStudioNotes).categories
    names: dict[int | str, _Names] = {
        category.id: category.keypoints for category in categories if category.keypoints
    }
    check_input(names, f"{path}: no category has keypoints, so this is not a pose dataset")
    keypoint_count = len(next(iter(names.values())))
    return YoloConfig((keypoint_count, 3), names=categories, kpt_names=names)


def create_skeleton(config: YoloConfig) -> Skeleton:
    """Create the skeleton of `config`. Unnamed keypoints are COCO's if `flip_idx` is COCO's.

    Raises:
        InputError: if `kpt_shape` is invalid, or the other keys disagree with it.
    """
    keypoint_count, dimension_count = config.kpt_shape
    check_input(
        1 <= keypoint_count <= MAX_KEYPOINTS and dimension_count in (2, 3),
        f"kpt_shape must be 1 to {MAX_KEYPOINTS} keypoints of 2 or 3 numbers, "
        f"got {list(config.kpt_shape)}",
    )
    names = _get_keypoint_names(config)
    if not names:
        is_coco = tuple(config.flip_idx or ()) == COCO.mirror
        names = COCO.names if is_coco else create_numbered_names(keypoint_count)
    check_input(
        len(names) == keypoint_count,
        f"kpt_shape has {keypoint_count} keypoints, but {len(names)} are named",
    )
    limbs = _resolve_limbs(config, names)
    return create_skeleton_from_names(names, limbs, config.kpt_oks_sigmas, config.flip_idx)


def _get_keypoint_names(config: YoloConfig) -> tuple[str, ...]:
    raw_names: Any = config.kpt_names or config.node_names or []
    names_by_class = list(raw_names.values()) if isinstance(raw_names, dict) else raw_names
    if not all(isinstance(names, list) for names in names_by_class):
        names_by_class = [names_by_class]
    unique_names = {tuple(map(str, names)) for names in names_by_class}
    check_input(
        len(unique_names) <= 1, "its classes have different kpt_names, but a model has one skeleton"
    )
    return unique_names.pop() if unique_names else ()


def _resolve_limbs(config: YoloConfig, names: tuple[str, ...]) -> Limbs:
    """Resolve limbs given as names or indices. SLEAP is 0-based, and Ultralytics 1-based."""
    endpoints = [end for limb in config.skeleton or () for end in limb]
    index_base = 0 if 0 in endpoints or (config.node_names and len(names) not in endpoints) else 1
    index_by_endpoint: dict[int | str, int] = {name: index for index, name in enumerate(names)}
    index_by_endpoint |= {index + index_base: index for index in range(len(names))}
    return tuple(
        (index_by_endpoint[start], index_by_endpoint[end])
        for start, end in config.skeleton or ()
        if start in index_by_endpoint and end in index_by_endpoint
    )
