"""Reads a prepared dataset: a TFDS directory, plus an index of all labels without the images.

The index is an ArrayRecord file like the shards, so that one client reads both from gs://. Its
first record is a `Manifest` as JSON, and each later one is a split's `IndexEntry` list as
MessagePack. The field names of these structs are stored keys.
"""

import functools
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from crnet_jax.errors import InputError, check_input
from crnet_jax.geometry import Shape
from crnet_jax.io.files import convert_versioned_json
from crnet_jax.log import logger
from crnet_jax.structures.annotations import AnnotatedImage, Group, ImageId
from crnet_jax.structures.skeleton import Skeleton
from crnet_jax.threads import map_in_threads
from input_pipeline.dataset import Dataset
from input_pipeline.formats.base import DatasetFormat
from input_pipeline.formats.instances import repair_scales
from input_pipeline.formats.records import Record, open_records, read_record, write_records

FORMAT_VERSION = 1
INDEX_FILE = "crnet.index"

_ARRAY_DTYPES = {
    "keypoints": "<f8",
    "boxes": "<f8",
    "areas": "<f8",
    "is_crowd": "?",
    "category_ids": "<i8",
}


class SplitInfo(msgspec.Struct):
    """The stored metadata of a split. Fields other than `name` and `shards` are `Dataset`'s."""

    name: str
    skeleton: Skeleton | None
    category_ids: tuple[int, ...]
    protocol: str
    shards: dict[str, int]
    """The example count of each shard file, in the order of the index entries."""
    declared_category_ids: tuple[int, ...] = ()
    excluded_image_ids: frozenset[str] = frozenset()


class Manifest(msgspec.Struct):
    """The first record of the index."""

    format_version: int
    splits: list[SplitInfo]


class IndexEntry(msgspec.Struct, gc=False):
    """The stored labels of one `AnnotatedImage`, and the size and digest of its image file."""

    id: ImageId
    file_name: str
    shape: Shape | None
    video: str | None
    groups: tuple[Group, ...]
    arrays: dict[str, bytes]
    regions: tuple[bytes, ...]
    size: int
    sha256: str
    ignore_polygons: tuple[tuple[float, ...], ...] = ()


class PreparedFormat(DatasetFormat):
    """The output of `crnet data prepare`, on disk or in a bucket."""

    @classmethod
    def can_read(cls, path: Path) -> bool:
        """Accept any TFDS directory, so that one without an index is reported as incomplete."""
        return (path / INDEX_FILE).exists() or (path / "dataset_info.json").exists()

    @classmethod
    def can_read_url(cls, url: str) -> bool:
        """Accept any URL, since no other built-in format is read from a bucket."""
        return True

    def list_splits(self) -> list[str]:
        """Return the splits in the manifest."""
        if self.image_directory is not None:
            logger.warning(
                f"{self.location}: a prepared dataset contains its images, "
                f"so {self.image_directory} is not read for it"
            )
        return [split_info.name for split_info in self._manifest.splits]

    def read_split(self, split: str) -> Dataset:
        """Read the index entries of `split`. Raise `InputError` if a shard is incomplete."""
        split_index = [split_info.name for split_info in self._manifest.splits].index(split)
        split_info = self._manifest.splits[split_index]
        shards = {f"{self._directory}/{name}": count for name, count in split_info.shards.items()}
        list(map_in_threads(_check_shard, shards.items()))
        entries = msgspec.msgpack.decode(
            self._read_index_record(split_index + 1), type=list[IndexEntry]
        )
        addresses = ((shard, index) for shard, count in shards.items() for index in range(count))
        keypoint_count = len(split_info.skeleton) if split_info.skeleton else 0
        images = [
            _decode_entry(entry, shard, index, keypoint_count)
            for entry, (shard, index) in zip(entries, addresses, strict=True)
        ]
        return Dataset(
            f"{self._directory} ({split})",
            _repair_stored_scales(images),
            split_info.skeleton,
            split_info.category_ids,
            split_info.protocol,
            is_verified=True,
            declared_category_ids=split_info.declared_category_ids,
            excluded_image_ids=split_info.excluded_image_ids,
        )

    @property
    def _directory(self) -> str:
        return self.location.rstrip("/")

    @functools.cached_property
    def _manifest(self) -> Manifest:
        content = json.loads(self._read_index_record(0))
        index_path = f"{self._directory}/{INDEX_FILE}"
        return convert_versioned_json(content, Manifest, index_path, FORMAT_VERSION)

    def _read_index_record(self, index: int) -> bytes:
        try:
            return read_record(open_records(f"{self._directory}/{INDEX_FILE}"), index)
        except OSError as error:
            raise InputError(
                f"{self._directory}: is not a complete output of `crnet data prepare`: {error}"
            ) from error


def create_index_entry(image: AnnotatedImage, size: int, sha256: str) -> IndexEntry:
    """Return the entry of `image`, whose file has `size` bytes and the hex digest `sha256`."""
    arrays = {
        name: getattr(image, name).astype(dtype).tobytes() for name, dtype in _ARRAY_DTYPES.items()
    }
    return IndexEntry(
        id=image.id,
        file_name=image.file_name,
        shape=image.shape,
        video=image.video,
        groups=image.groups,
        arrays=arrays,
        regions=image.packed_regions,
        size=size,
        sha256=sha256,
        ignore_polygons=image.ignore_polygons,
    )


def write_index(
    directory: Path, splits: list[SplitInfo], entries: Sequence[list[IndexEntry]]
) -> None:
    """Write the index file into `directory`. `entries` has one list for each of `splits`."""
    manifest = msgspec.json.encode(Manifest(FORMAT_VERSION, splits))
    write_records(directory / INDEX_FILE, [manifest, *map(msgspec.msgpack.encode, entries)])


def _repair_stored_scales(images: list[AnnotatedImage]) -> tuple[AnnotatedImage, ...]:
    """Repair the placeholder boxes and areas that releases up to 0.5 stored unchanged."""
    boxes, areas = repair_scales(
        np.concatenate([image.keypoints for image in images]),
        np.concatenate([image.boxes for image in images]),
        np.concatenate([image.areas for image in images]),
    )
    offsets = np.cumsum([len(image.areas) for image in images])[:-1]
    return tuple(
        replace(image, boxes=image_boxes, areas=image_areas)
        for image, image_boxes, image_areas in zip(
            images, np.split(boxes, offsets), np.split(areas, offsets), strict=True
        )
    )


def _check_shard(shard_and_count: tuple[str, int]) -> None:
    shard, expected_count = shard_and_count
    try:
        example_count = len(open_records(shard))
    except OSError as error:
        raise InputError(f"{error}; copy or prepare the dataset again") from error
    check_input(
        example_count == expected_count,
        f"{shard}: has {example_count} examples, but the index lists {expected_count}",
    )


def _decode_entry(entry: IndexEntry, shard: str, index: int, keypoint_count: int) -> AnnotatedImage:
    arrays: dict[str, Any] = {
        name: np.frombuffer(entry.arrays[name], dtype) for name, dtype in _ARRAY_DTYPES.items()
    }
    arrays["keypoints"] = arrays["keypoints"].reshape(len(arrays["areas"]), keypoint_count, 3)
    arrays["boxes"] = arrays["boxes"].reshape(-1, 4)
    return AnnotatedImage(
        id=entry.id,
        file_name=entry.file_name,
        file=Record(shard, index, entry.file_name, entry.size, entry.sha256),
        shape=entry.shape,
        video=entry.video,
        groups=entry.groups,
        packed_regions=entry.regions,
        ignore_polygons=entry.ignore_polygons,
        **arrays,
    )
