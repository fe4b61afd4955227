"""Selects the training and validation images of a run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from crnet_jax import distributed
from crnet_jax.errors import check_input
from crnet_jax.log import logger
from input_pipeline.dataset import Dataset, check_same_keypoints, concatenate_datasets
from input_pipeline.formats.registry import DatasetSource
from input_pipeline.holdout import split_holdout
from input_pipeline.overlap import find_shared_images
from input_pipeline.validation import check_images


@dataclass(frozen=True)
class Splits:
    """The training split of a run, and its validation split if it has one."""

    train: Dataset
    validation: Dataset | None
    is_held_out: bool = False
    """Whether any validation images were held out from a training split."""

    @property
    def max_instance_count(self) -> int:
        """The largest number of labelled instances in one image of either split."""
        return max(split.max_instance_count for split in (self.train, self.validation) if split)


def open_splits(
    data: Sequence[str | Path],
    val_data: Sequence[str] = (),
    images: Sequence[Path] = (),
    val_images: Sequence[Path] = (),
    sigmas: Sequence[float] | None = None,
    legacy: bool = False,
) -> Splits:
    """Open and combine the datasets of a run. All processes must call this together.

    Images without annotations, and copies of validation images, are removed from training.

    Args:
        data: the training datasets, which must have the same keypoints.
        val_data: the validation datasets, or `["none"]` to disable validation. By default, each
            training dataset's validation split is used, or else a held-out split of it.
        images: the image directories: none, one for all of `data`, or one for each.
        val_images: likewise for validation. The default is `images`, unless `val_data` is given
            and `images` has several directories.
        sigmas: OKS sigmas that replace those of the datasets.
        legacy: as in `DatasetSource`.

    Raises:
        InputError: if a dataset is invalid or unlabelled, the datasets differ in their keypoints,
            the validation datasets differ in their protocol, or the arguments conflict.
    """
    is_validation_disabled = list(val_data) == ["none"]
    check_input(
        not (val_images and is_validation_disabled),
        "--val-images has no effect with --val-data none",
    )
    sources = _create_sources(data, images, "--images", legacy)
    full_datasets = [source.open("train") for source in sources]
    for dataset in full_datasets:
        dataset.get_labelled_skeleton()  # raises for a dataset without labels
    if not val_images and (not val_data or len(images) == 1):
        val_images = images

    train_parts = list(full_datasets)
    validation_parts = []
    if not val_data:
        if val_images != images:
            sources = _create_sources(data, val_images, "--val-images", legacy)
        for index, source in enumerate(sources):
            if "val" in source:
                validation_parts.append(source.open("val"))
            else:
                train_parts[index], held_out = split_holdout(full_datasets[index])
                validation_parts.append(held_out)
    elif not is_validation_disabled:
        sources = _create_sources(val_data, val_images, "--val-images", legacy)
        validation_parts = [source.open("val") for source in sources]

    train = _merge_training_parts(train_parts, sigmas)
    if not validation_parts:
        return Splits(train, None)
    validation = _merge_validation_parts(validation_parts, train).with_sigmas(sigmas)
    # Shared images are removed from training rather than from validation, so that a later
    # `crnet eval` on the whole validation split has no leakage either.
    shared_indices = distributed.broadcast_from_primary(
        lambda: _find_shared_indices(train, validation), set[int]
    )
    remaining_images = tuple(
        image for index, image in enumerate(train.images) if index not in shared_indices
    )
    if remaining_images:
        if shared_indices:
            logger.warning(
                f"{len(shared_indices)} images are also validation images, and are not trained on"
            )
        is_held_out = train_parts != full_datasets
        return Splits(replace(train, images=remaining_images), validation, is_held_out)
    if val_data:
        logger.warning(
            "every training image is a validation image, so the score measures only memorization"
        )
        return Splits(train, validation)
    logger.warning(
        "every training image has a copy among the validation images, so validation is disabled"
    )
    return Splits(concatenate_datasets(full_datasets).with_sigmas(sigmas).select_annotated(), None)


def check_local_images(dataset: Dataset, hint: str = "") -> None:
    """Run `check_images` on this process's shard of the images, with the same hint and errors."""
    local_images = tuple(distributed.get_local_shard(dataset.images))
    check_images(replace(dataset, images=local_images), hint=hint)


def _find_shared_indices(train: Dataset, validation: Dataset) -> set[int]:
    shared_images = find_shared_images(train, validation)
    return {index for index, image in enumerate(train.images) if image in shared_images}


def _create_sources(
    data: Sequence[str | Path], image_directories: Sequence[Path], flag: str, legacy: bool
) -> list[DatasetSource]:
    """Pair each dataset with its image directory. `flag` is the directories' flag, for errors."""
    if len(image_directories) == len(data):
        pairs = zip(data, image_directories, strict=True)
        return [DatasetSource(path, directory, legacy) for path, directory in pairs]
    check_input(
        len(image_directories) <= 1,
        f"{flag} takes one directory, or one for each dataset; "
        f"got {len(image_directories)} directories for {len(data)} datasets",
    )
    directory = image_directories[0] if image_directories else None
    return [DatasetSource(path, directory, legacy) for path in data]


def _merge_training_parts(parts: list[Dataset], sigmas: Sequence[float] | None) -> Dataset:
    merged = concatenate_datasets(parts).with_sigmas(sigmas)
    train = merged.select_annotated()
    if skipped_count := len(merged.images) - len(train.images):
        logger.warning(
            f"{skipped_count} images of {train.source} have no annotations, and are not trained on"
        )
    return train


def _merge_validation_parts(parts: list[Dataset], train: Dataset) -> Dataset:
    train_skeleton = train.get_labelled_skeleton()
    for part in parts:
        check_input(
            part.skeleton and part.instance_count,
            f"{part.source}: has no labelled keypoints to validate on; "
            "pass other --val-data, or none",
        )
        check_same_keypoints(train_skeleton, part, train.source)
    validation = concatenate_datasets(parts)
    protocols = sorted({part.protocol for part in parts})
    check_input(
        len(protocols) == 1,
        f"{validation.source} have different evaluation protocols ({', '.join(protocols)}); "
        "pass one of them as --val-data",
    )
    return validation.with_fallback_sigmas(train_skeleton)
