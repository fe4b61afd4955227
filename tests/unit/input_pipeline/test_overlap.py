from dataclasses import dataclass, replace
from pathlib import Path

from input_pipeline.formats.registry import open_dataset
from input_pipeline.overlap import find_shared_images
from tests.helpers.support import write_dataset


@dataclass(frozen=True)
class InMemoryImage:
    content: bytes

    def read_bytes(self):
        return self.content


def test_copy_is_found_in_custom_image_container(tmp_path):
    dataset = open_dataset(write_dataset(tmp_path), "train")
    original = dataset.images[2]
    copy = replace(original, file=InMemoryImage(Path(original.file).read_bytes()))
    assert find_shared_images(dataset, replace(dataset, images=(copy,))) == {original: copy}
