"""The registry of dataset formats, and access to a dataset's splits in any of them."""

from pathlib import Path

from crnet_jax.errors import InputError, check_input
from crnet_jax.log import logger
from crnet_jax.registry import Registry
from input_pipeline.dataset import Dataset
from input_pipeline.formats.base import DatasetFormat
from input_pipeline.formats.file_search import require_single_file
from input_pipeline.formats.split_names import HELD_OUT_SPLIT, WHOLE_SPLIT
from input_pipeline.holdout import split_holdout
from input_pipeline.validation import check_labels

# In order of precedence. The last one accepts every local path.
_BUILTIN_FORMATS = {
    "prepared": "input_pipeline.formats.prepared:PreparedFormat",
    "deeplabcut": "input_pipeline.formats.deeplabcut:DeepLabCutFormat",
    "sleap": "input_pipeline.formats.sleap:SleapFormat",
    "yolo": "input_pipeline.formats.yolo:YoloFormat",
    "mpii": "input_pipeline.formats.mpii.annotations:MpiiFormat",
    "coco": "input_pipeline.formats.coco:CocoFormat",
}

DATASET_FORMATS: Registry[DatasetFormat] = Registry("dataset format", _BUILTIN_FORMATS)
"""Add a format with `@DATASET_FORMATS.register("name")`. It precedes the built-in formats."""


class DatasetSource:
    """The splits of the dataset that `--data` names. `split in source` tests for a split.

    Args:
        data: a directory, an annotation file or a `gs://` URL.
        images: a directory that replaces the format's default image directories.
        legacy: select images, instances and keypoints as releases up to 0.5 did, so that the
            labels match the fingerprint of a run that one of those releases started.

    Raises:
        InputError: if `data` or `images` does not exist, or the splits cannot be listed.
    """

    def __init__(self, data: str | Path, images: Path | None = None, legacy: bool = False) -> None:
        check_input(images is None or images.is_dir(), f"{images}: no such directory")
        self._data = data
        self._reader = create_reader(data, images, legacy)
        self._splits = list(self._reader.list_splits())
        check_input(self._splits, f"{data}: has no splits")

    def __contains__(self, split: str) -> bool:
        return split in self._splits

    @property
    def default_splits(self) -> list[str]:
        """The splits that training reads, or all splits if the dataset has none of those."""
        training_splits = [split for split in ("train", "val", WHOLE_SPLIT) if split in self]
        return training_splits or list(self._splits)

    def is_held_out(self, split: str) -> bool:
        """Return whether `split` means the held-out fraction of the training split.

        That is true of `held-out`, and of `val` in a dataset that has `train` but no `val`.
        """
        return split == HELD_OUT_SPLIT or (split == "val" and "val" not in self and "train" in self)

    def open(self, split: str) -> Dataset:
        """Read `split`, and log its notes and non-fatal problems.

        Raises:
            InputError: if the split does not exist, cannot be read or has a fatal problem.
        """
        dataset = self.open_unchecked(split)
        check_labels(dataset)
        return dataset

    def open_unchecked(self, split: str) -> Dataset:
        """Read `split`, and leave its `problems` to the caller.

        Raises:
            InputError: if the split does not exist or cannot be read.
        """
        if self.is_held_out(split):
            return split_holdout(self.open_unchecked("train"))[1]
        if split in self:
            return self._reader.read_split(split)
        check_input(
            WHOLE_SPLIT in self,
            f"{self._data}: has no split {split}; it has {', '.join(sorted(self._splits))}",
        )
        if split not in ("train", "val"):
            logger.info(f"{self._data} has no splits, so all of it is used as {split}")
        return self._reader.read_split(WHOLE_SPLIT)


def open_dataset(data: str | Path, split: str, images: Path | None = None) -> Dataset:
    """Read and validate one split of a dataset in any registered format.

    Args:
        data: a directory, an annotation file or a `gs://` URL.
        split: the split name. An undivided dataset is returned whole.
        images: a directory that replaces the format's default image directories.

    Raises:
        InputError: if the split does not exist, cannot be read or has a fatal problem.
    """
    return DatasetSource(data, images).open(split)


def create_reader(
    data: str | Path, image_directory: Path | None = None, legacy: bool = False
) -> DatasetFormat:
    """Return an instance of the first format that accepts `data`.

    Users' formats are tried in order of registration, and then the built-in formats. The
    arguments are as in `DatasetSource`.

    Raises:
        InputError: if `data` does not exist, is an unsupported URL or has several root files.
    """
    names = sorted(DATASET_FORMATS.list_names(), key=lambda name: name in _BUILTIN_FORMATS)
    format_classes = map(DATASET_FORMATS.get_class, names)  # lazy, to import only those tried
    if "://" in (url := str(data)):
        check_input(url.startswith("gs://"), f"{url}: only local paths and gs:// are read")
        for format_class in format_classes:
            if format_class.can_read_url(url):
                return format_class(url, image_directory, legacy)
    else:
        path = Path(data)
        check_input(path.exists(), f"{path}: no such file or directory")
        for format_class in format_classes:
            if format_class.can_read(path):
                return format_class(path, image_directory, legacy)
            if path.is_dir() and (root_files := list(format_class.find_root_files(path))):
                for later_class in format_classes:
                    root_files += later_class.find_root_files(path)
                root_file = require_single_file(list(dict.fromkeys(root_files)))
                return format_class(root_file, image_directory, legacy)
    raise InputError(f"{data}: matches none of the dataset formats {', '.join(names)}")
