"""Writes a dataset as a TFDS dataset in ArrayRecord shards, without TensorFlow."""

import contextlib
import hashlib
import io
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

from crnet_jax.errors import InputError, check_input, summarize_error
from crnet_jax.io.images import read_file_bytes
from crnet_jax.io.outputs import claim_output
from crnet_jax.progress import track_progress
from crnet_jax.structures.annotations import AnnotatedImage
from crnet_jax.threads import map_in_threads
from input_pipeline.dataset import Dataset
from input_pipeline.formats.prepared import IndexEntry, SplitInfo, create_index_entry, write_index
from input_pipeline.validation import check_images

_KEY_RANGE = 2**128  # TFDS example keys are 128-bit integers


class Keypoints(tfds.core.GeneratorBasedBuilder):
    """A TFDS builder of unmodified image files and their instances, in source order.

    TFDS derives the stored dataset name and the shard names from the name of this class.

    Attributes:
        entries: each split's index entries, which are collected as its examples are generated.
    """

    VERSION = tfds.core.Version("1.0.0")

    def __init__(self, splits: dict[str, Dataset], data_dir: Path) -> None:
        self._splits = splits
        self.entries: dict[str, list[IndexEntry]] = {name: [] for name in splits}
        super().__init__(data_dir=data_dir, file_format="array_record")

    def _info(self) -> tfds.core.DatasetInfo:
        skeleton = next(filter(None, (dataset.skeleton for dataset in self._splits.values())), None)
        features: dict[str, Any] = {
            "id": tfds.features.Text(),
            "file_name": tfds.features.Text(),
            "image": tfds.features.Image(),
        }
        if skeleton:
            features["instances"] = tfds.features.Sequence(
                {
                    "keypoints": tfds.features.Tensor(shape=(len(skeleton), 3), dtype=np.float32),
                    "box": tfds.features.Tensor(shape=(4,), dtype=np.float32),
                    "area": np.float32,
                    "is_crowd": np.bool_,
                    "category_id": np.int64,
                }
            )
        return tfds.core.DatasetInfo(
            builder=self,
            description=f"Keypoints: {', '.join(skeleton.names) if skeleton else 'none'}.",
            features=tfds.features.FeaturesDict(features),
            disable_shuffling=True,
        )

    def _split_generators(self, _download_manager: Any) -> dict[str, Any]:
        return {name: self._generate_examples(name) for name in self._splits}

    def _generate_examples(self, split: str) -> Iterator[tuple[int, dict[str, Any]]]:
        images = self._splits[split].images
        contents = track_progress(
            map_in_threads(lambda image: read_file_bytes(image.file), images), split, len(images)
        )
        for index, (image, content) in enumerate(zip(images, contents, strict=True)):
            digest = hashlib.sha256(content).hexdigest()
            self.entries[split].append(create_index_entry(image, len(content), digest))
            # TFDS sorts in memory within each thousandth of the key range, so the keys span it.
            yield index * (_KEY_RANGE // len(images)), self._create_example(image, content)

    def _create_example(self, image: AnnotatedImage, content: bytes) -> dict[str, Any]:
        example = {"id": str(image.id), "file_name": image.file_name, "image": content}
        if "instances" not in self.info.features:
            return example
        keypoint_count = self.info.features["instances"]["keypoints"].shape[0]
        instances = {
            "keypoints": image.keypoints.astype(np.float32).reshape(-1, keypoint_count, 3),
            "box": image.boxes.astype(np.float32),
            "area": image.areas.astype(np.float32),
            "is_crowd": image.is_crowd,
            "category_id": image.category_ids,
        }
        return example | {"instances": instances}


def write_prepared_dataset(splits: dict[str, Dataset], output_directory: Path) -> None:
    """Validate the images of `splits`, and write them as a prepared dataset.

    Args:
        splits: the dataset of each split name.
        output_directory: a new or empty directory. It is created atomically, by one rename.

    Raises:
        InputError: if a split is empty, an image is unusable, or the output cannot be written.
    """
    with claim_output(output_directory, "an empty directory", _is_empty_directory):
        for dataset in splits.values():
            check_input(dataset.images, f"{dataset.source}: has no images")
            check_images(dataset, thorough=True)
        resolved_directory = output_directory.resolve()
        partial_directory = resolved_directory.with_name(f".{resolved_directory.name}.partial")
        try:
            shutil.rmtree(partial_directory, ignore_errors=True)  # left by a killed process
            _build_dataset(splits, partial_directory).replace(resolved_directory)
        except (OSError, RuntimeError) as error:  # ArrayRecord reports a full disk as the latter
            raise InputError(
                f"{output_directory}: cannot be written: {summarize_error(error)}"
            ) from error
        finally:
            shutil.rmtree(partial_directory, ignore_errors=True)


def _is_empty_directory(path: Path) -> bool:
    return path.is_dir() and not any(path.iterdir())


def _build_dataset(splits: dict[str, Dataset], data_dir: Path) -> Path:
    tfds.disable_progress_bar()
    builder = Keypoints(splits, data_dir)
    config = tfds.download.DownloadConfig(try_download_gcs=False)
    with contextlib.redirect_stdout(io.StringIO()):  # TFDS prints the temporary directory
        builder.download_and_prepare(download_config=config)
    split_infos = []
    for name, dataset in splits.items():
        tfds_split = builder.info.splits[name]
        shards = dict(zip(tfds_split.filenames, tfds_split.shard_lengths, strict=True))
        split_infos.append(
            SplitInfo(
                name,
                dataset.skeleton,
                dataset.category_ids,
                dataset.protocol,
                shards,
                dataset.declared_category_ids,
                dataset.excluded_image_ids,
            )
        )
    write_index(Path(builder.data_dir), split_infos, list(builder.entries.values()))
    return Path(builder.data_dir)
