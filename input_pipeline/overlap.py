"""Finds the images that are in two splits, by their content."""

import contextlib
import hashlib
import os
from pathlib import Path

from crnet_jax.io.images import read_file_bytes
from crnet_jax.structures.annotations import AnnotatedImage
from crnet_jax.threads import map_in_threads
from input_pipeline.dataset import Dataset
from input_pipeline.evaluators.registry import create_evaluator
from input_pipeline.formats.records import Record


def find_shared_images(train: Dataset, validation: Dataset) -> dict[AnnotatedImage, AnnotatedImage]:
    """Map each training image to the validation image whose file has the same bytes, if any.

    Unreadable files are skipped, since the image checks report them. The result is empty if both
    splits have a protocol that allows shared images.
    """
    if train.protocol == validation.protocol and create_evaluator(train).allows_shared_images:
        return {}
    train_sizes = {image: get_file_size(image) for image in train.images}
    validation_sizes = {image: get_file_size(image) for image in validation.images}
    common_sizes = (set(train_sizes.values()) & set(validation_sizes.values())) - {None}

    def hash_candidates(sizes: dict[AnnotatedImage, int | None]) -> dict[AnnotatedImage, str]:
        candidates = [image for image, size in sizes.items() if size in common_sizes]
        return dict(zip(candidates, map_in_threads(compute_file_digest, candidates), strict=True))

    validation_by_digest = {
        digest: image for image, digest in hash_candidates(validation_sizes).items() if digest
    }
    return {
        image: validation_by_digest[digest]
        for image, digest in hash_candidates(train_sizes).items()
        if digest in validation_by_digest
    }


def get_file_size(image: AnnotatedImage) -> int | None:
    """Return the size of the image's file in bytes, or None if the file cannot be accessed."""
    if isinstance(image.file, Record):
        return image.file.size
    with contextlib.suppress(OSError, ValueError):
        if isinstance(image.file, str | os.PathLike):
            return Path(image.file).stat().st_size
        return len(image.file.read_bytes())
    return None


def compute_file_digest(image: AnnotatedImage) -> str:
    """Return the hexadecimal SHA-256 of the image's file, or "" if the file cannot be read."""
    if isinstance(image.file, Record):
        return image.file.sha256
    with contextlib.suppress(OSError):
        return hashlib.sha256(read_file_bytes(image.file)).hexdigest()
    return ""
