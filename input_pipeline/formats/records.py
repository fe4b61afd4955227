"""Reads and writes ArrayRecord files, such as the shards of a prepared dataset."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True, slots=True)
class Record:
    """A `StoredImage` that is the `image` feature of a TFDS example.

    Attributes:
        shard: the path or `gs://` URL of the ArrayRecord file.
        index: the index of the example in that shard.
        file_name: the image's name in the source dataset.
        size: the size of the encoded image, in bytes.
        sha256: the hexadecimal digest of the encoded image.
    """

    shard: str
    index: int
    file_name: str
    size: int
    sha256: str

    def __str__(self) -> str:
        return f"{self.file_name} in {self.shard}"

    @property
    def is_remote(self) -> bool:
        """Whether the shard is in a bucket."""
        return "://" in self.shard

    def read_bytes(self) -> bytes:
        """Return the encoded image. Raise `OSError` if the record cannot be read."""
        from tensorflow_datasets.proto import tf_example_pb2

        example = tf_example_pb2.Example.FromString(
            read_record(_open_cached_records(self.shard), self.index)
        )
        return example.features.feature["image"].bytes_list.value[0]


def open_records(path: str) -> Any:
    """Open the ArrayRecord file at a local path or a `gs://` URL.

    Returns:
        A thread-safe, picklable sequence of `bytes`.

    Raises:
        OSError: if the file is missing, unreachable, truncated or empty.
    """
    from array_record.python.array_record_data_source import ArrayRecordDataSource

    try:
        records = ArrayRecordDataSource([path])
    except (RuntimeError, ValueError) as error:
        raise OSError(f"{path}: {error}") from error
    if not len(records):
        raise OSError(f"{path}: is missing, unreachable or truncated")
    return records


_open_cached_records = functools.cache(open_records)


def read_record(records: Any, index: int) -> bytes:
    """Return record `index` of an `open_records` sequence. Raise `OSError` if that fails."""
    try:
        return records[index]
    except (RuntimeError, ValueError, IndexError) as error:
        raise OSError(f"record {index} cannot be read: {error}") from error


def write_records(path: Path, records: Iterable[bytes]) -> None:
    """Write `records` uncompressed, for random access. Raise `OSError` if that fails."""
    from array_record.python.array_record_module import ArrayRecordWriter

    try:
        writer = ArrayRecordWriter(str(path), "group_size:1,uncompressed")
        for record in records:
            writer.write(record)
        writer.close()
    except RuntimeError as error:
        raise OSError(f"{path}: {error}") from error
