"""The interface of a dataset format."""

from abc import ABC, abstractmethod
from pathlib import Path

from input_pipeline.dataset import Dataset
from input_pipeline.formats.split_names import WHOLE_SPLIT


class DatasetFormat(ABC):
    """A reader of one annotation format. An instance is bound to one dataset.

    A subclass implements `can_read` and `read_split`, and `list_splits` if its datasets have
    splits. `functools.cached_property` suits anything that several splits share.
    docs/extending.md has an example.

    Attributes:
        location: the accepted path or URL, as text.
        image_directory: the value of `--images`, which replaces the default image directories.
        legacy: whether to select images, instances and keypoints as releases up to 0.5 did.
            Only the formats that those releases could read use it.
    """

    def __init__(
        self, location: str | Path, image_directory: Path | None = None, legacy: bool = False
    ) -> None:
        self.location = str(location)
        self.image_directory = image_directory
        self.legacy = legacy

    @property
    def path(self) -> Path:
        """The local file or directory. A format that reads URLs uses `location` instead."""
        return Path(self.location)

    @classmethod
    @abstractmethod
    def can_read(cls, path: Path) -> bool:
        """Return whether the existing file or directory `path` is in this format.

        It is called for datasets of other formats too, so it should check only names or a file's
        header, and must not raise for unexpected content.
        """

    @classmethod
    def can_read_url(cls, url: str) -> bool:
        """Return whether the `gs://` URL is in this format. By default, none is."""
        return False

    @classmethod
    def find_root_files(cls, directory: Path) -> list[Path]:
        """Return the files in `directory` that each describe a whole dataset. By default, none.

        An example is YOLO's `data.yaml`. A directory with exactly one root file, counted over all
        formats, is opened as that file. A directory with several is rejected as ambiguous.
        """
        return []

    def list_splits(self) -> list[str]:
        """Return the split names, without reading the splits' annotations where possible.

        Training reads `train` and `val`. The default, `[WHOLE_SPLIT]`, is an undivided dataset,
        which is read for any requested split name.

        Raises:
            InputError: if the dataset's description is invalid.
        """
        return [WHOLE_SPLIT]

    @abstractmethod
    def read_split(self, split: str) -> Dataset:
        """Read the annotations of `split`, which is one of `list_splits()`.

        Returns:
            The dataset. An invalid entry should be omitted and listed in `Dataset.problems`, so
            that `crnet data check` reports all of them at once.

        Raises:
            InputError: if the split cannot be read at all. The message names the file and cause.
        """
