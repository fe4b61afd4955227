"""Records which images a run trained on, so that `eval` never scores them as held out.

An image is identified by its file's size and SHA-256, whatever its name and its dataset's format.
With several processes, all must call the functions that read a record or identify images.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import msgspec

from crnet_jax import distributed
from crnet_jax.errors import check_input
from crnet_jax.io.files import AnyPath, parse_path, read_json, write_json
from crnet_jax.io.model_io import list_saved_models
from crnet_jax.log import logger
from crnet_jax.structures.annotations import AnnotatedImage
from crnet_jax.training.run_settings import find_workdir, read_settings
from input_pipeline.dataset import Dataset
from input_pipeline.holdout import HELD_OUT_IDS_FILE, split_holdout
from input_pipeline.overlap import compute_file_digest, get_file_size
from input_pipeline.splits import Splits

RECORD_FILE = "training_images.json"

_FileKey = tuple[int, str]
"""An image file's size in bytes, and its SHA-256."""


class ImageRecord(msgspec.Struct):
    """The content of `RECORD_FILE`: the files that a run trained on, and those that it held out."""

    trained: set[_FileKey] = set()
    held_out: set[_FileKey] = set()


def read_image_record(workdir: AnyPath | None) -> ImageRecord | None:
    """Return the record in the primary process's `workdir`. Runs up to release 0.5 have none."""

    def read_file() -> ImageRecord | None:
        if workdir is None or not (workdir / RECORD_FILE).is_file():
            return None
        return read_json(workdir / RECORD_FILE, ImageRecord)

    return distributed.broadcast_from_primary(read_file, ImageRecord | None)


def create_image_record(
    splits: Splits, workdir: AnyPath, init: str, is_resuming: bool
) -> ImageRecord:
    """Return the record of a run, including the images that its initial weights were trained on.

    Args:
        splits: the run's data.
        workdir: the run's directory.
        init: the recipe's `init`. If it is another run's model, that run's training images count.
        is_resuming: extend the record in `workdir`, instead of that of `init`.
    """
    previous_record = (
        read_image_record(workdir if is_resuming else _find_init_workdir(init)) or ImageRecord()
    )
    validation_images = splits.validation.images if splits.validation else ()
    if not is_resuming and (overlap := _match_images(validation_images, previous_record.trained)):
        logger.warning(
            f"{len(overlap)} of {len(validation_images)} validation images are training images "
            f"of {init}"
        )

    def add_images(keys: set[_FileKey], images: Sequence[AnnotatedImage]) -> set[_FileKey]:
        # A resume hashes only the files that were unreadable before, or have been replaced.
        skipped_sizes = {size for size, _ in keys} if is_resuming else set()
        new_keys = _compute_file_keys(images, lambda size: size not in skipped_sizes)
        return keys | {key for key in new_keys if key}

    held_out_images = validation_images if splits.is_held_out else ()
    return ImageRecord(
        trained=add_images(previous_record.trained, splits.train.images),
        held_out=add_images(previous_record.held_out if is_resuming else set(), held_out_images),
    )


def write_image_record(workdir: AnyPath, record: ImageRecord) -> None:
    """Write `record` to `RECORD_FILE` in `workdir`."""
    content = {"trained": sorted(record.trained), "held_out": sorted(record.held_out)}
    write_json(workdir / RECORD_FILE, content)


def find_trained_images(workdir: AnyPath | None, dataset: Dataset) -> set[AnnotatedImage] | None:
    """Return the images of `dataset` that the run in `workdir` trained on, or None if unknown."""
    if (record := read_image_record(workdir)) is not None:
        return set(_match_images(dataset.images, record.trained))
    if workdir is None:
        return None
    # Without a record, the fingerprints still identify the exact datasets that the run used.
    settings = read_settings(workdir)
    held_out_ids = _read_held_out_ids(workdir)
    remainder = _select_images(
        dataset, (image for image in dataset.images if str(image.id) not in held_out_ids)
    )
    for candidate in dataset.select_annotated(), remainder.select_annotated():
        if candidate.compute_fingerprint() == settings["data"]:
            return set(candidate.images)
    return set() if dataset.compute_fingerprint() == settings["validation_data"] else None


def select_held_out(workdir: AnyPath | None, train: Dataset) -> Dataset:
    """Return the images of the training split `train` that the run in `workdir` held out.

    If the run held out none of them, return the images that a new run would hold out. Either way,
    the images that the run trained on are excluded.

    Raises:
        InputError: if no image remains.
    """
    if record := read_image_record(workdir):
        candidates, trained = _find_recorded_holdout(record, train)
    else:
        ids = _read_held_out_ids(workdir) if workdir else set()
        listed_images = [image for image in train.images if str(image.id) in ids]
        candidates = _select_labelled(train, listed_images)
        if not candidates.images:
            candidates = split_holdout(train)[1]
        trained = find_trained_images(workdir, train) or set()
    held_out = _select_images(
        candidates, (image for image in candidates.images if image not in trained)
    )
    check_input(
        held_out.images,
        f"{train.source}: has no held-out images, because {workdir} trained on all candidates; "
        "pass other --data, or --split train to score training images",
    )
    if excluded_count := len(candidates.images) - len(held_out.images):
        logger.warning(
            f"{excluded_count} images of the held-out split were trained on, and are not scored"
        )
    return held_out


def _find_recorded_holdout(
    record: ImageRecord, train: Dataset
) -> tuple[Dataset, set[AnnotatedImage]]:
    """Return the held-out candidates of `train`, and those of them that were trained on."""
    keys = _match_images(train.images, record.held_out)
    candidates = _select_labelled(train, keys)
    if candidates.images:
        return candidates, {image for image, key in keys.items() if key in record.trained}
    candidates = split_holdout(train)[1]
    return candidates, set(_match_images(candidates.images, record.trained))


def _find_init_workdir(init: str) -> AnyPath | None:
    if not distributed.is_primary_process() or init in ("none", "imagenet"):
        return None
    return next(map(find_workdir, list_saved_models(parse_path(init))), None)


def _compute_file_keys(
    images: Sequence[AnnotatedImage], should_hash: Callable[[int], bool]
) -> list[_FileKey | None]:
    """Hash the readable images whose file size passes `should_hash`, sharded across processes."""

    def compute_key(image: AnnotatedImage) -> _FileKey | None:
        size = get_file_size(image)
        if size is None or not should_hash(size):
            return None
        return size, compute_file_digest(image)

    return distributed.map_across_processes(compute_key, images, _FileKey | None)


def _match_images(
    images: Sequence[AnnotatedImage], keys: set[_FileKey]
) -> dict[AnnotatedImage, _FileKey]:
    """Return those of `images` whose file is in `keys`, in order, each with its key."""
    if not keys:  # all processes return here together, since the record is broadcast
        return {}
    sizes = {size for size, _ in keys}
    image_keys = _compute_file_keys(images, lambda size: size in sizes)
    return {image: key for image, key in zip(images, image_keys, strict=True) if key in keys}


def _read_held_out_ids(workdir: AnyPath) -> set[str]:
    path = workdir / HELD_OUT_IDS_FILE
    return set(map(str, read_json(path, list))) if path.is_file() else set()


def _select_images(dataset: Dataset, images: Iterable[AnnotatedImage]) -> Dataset:
    return replace(dataset, images=tuple(images))


def _select_labelled(dataset: Dataset, images: Iterable[AnnotatedImage]) -> Dataset:
    return _select_images(dataset, (image for image in images if image.is_labelled_instance.any()))
