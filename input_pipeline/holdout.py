"""Holds out a validation split from a dataset that has none.

The split depends only on file names, so it is the same on every run and for any order of the
images. Frames of one video are near duplicates that would inflate the score if they were in both
splits, so they stay together.
"""

import hashlib
import math
import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from crnet_jax.errors import InputError
from crnet_jax.structures.annotations import AnnotatedImage
from input_pipeline.dataset import Dataset
from input_pipeline.evaluators.registry import create_evaluator

HELD_OUT_IDS_FILE = "held_out.json"
"""The file in a workdir that lists the ids of its held-out images."""

_SEGMENT_COUNT = 3  # runs of consecutive frames that are held out from a single long video
_ROBOFLOW_SUFFIX = re.compile(r"(_[a-zA-Z]+)?\.rf\.\w+$")  # differs between an image's variants


def split_holdout(dataset: Dataset) -> tuple[Dataset, Dataset]:
    """Split `dataset` for training and validation. Its evaluator sets the held-out size.

    Returns:
        The training split and the held-out split. An image that cannot be validated on is in
        neither if it belongs with held-out images.

    Raises:
        InputError: if the dataset has too few labelled images for two splits.
    """
    evaluator = create_evaluator(dataset)
    weights = [
        evaluator.get_holdout_weight(image) if image.is_labelled_instance.any() else 0
        for image in dataset.images
    ]
    target_size = evaluator.compute_holdout_size(sum(weights))

    for cluster_keys in _generate_clusterings(dataset.images, target_size):
        cluster_sizes: Counter[str] = Counter()
        for key, weight in zip(cluster_keys, weights, strict=True):
            if weight:
                cluster_sizes[key] += weight
        if held_out_keys := _select_clusters(cluster_sizes, target_size):
            break
    else:
        raise InputError(
            f"{dataset.source}: too few labelled images to hold out a validation split, "
            f"got {sum(weight > 0 for weight in weights)}; pass --val-data none"
        )

    training, held_out = [], []
    for image, key, weight in zip(dataset.images, cluster_keys, weights, strict=True):
        if key not in held_out_keys:
            training.append(image)
        elif weight:
            held_out.append(image)
    return replace(dataset, images=tuple(training)), replace(dataset, images=tuple(held_out))


def _generate_clusterings(
    images: Sequence[AnnotatedImage], target_size: int
) -> Iterator[list[str]]:
    """Yield lists of a key per image, coarsest first. Images with one key stay in one split.

    They cluster by video or directory, by name prefix, by segment of consecutive frames, and by
    frame.
    """
    yield [image.video or posixpath.dirname(image.file_name) for image in images]
    frames = [_parse_frame_name(image) for image in images]
    yield [prefix for prefix, _ in frames]
    frame_ranks = {frame: rank for rank, frame in enumerate(sorted(set(frames)))}
    for segment_length in (math.ceil(target_size / _SEGMENT_COUNT), 1):
        yield [str(frame_ranks[frame] // segment_length) for frame in frames]


def _parse_frame_name(image: AnnotatedImage) -> tuple[str, int]:
    """Return the name prefix and the frame number or -1: `a/clip2_017.jpg` -> (`a/clip2_`, 17)."""
    stem = _ROBOFLOW_SUFFIX.sub("", posixpath.splitext(image.file_name)[0])
    prefix = stem.rstrip("0123456789")
    digits = stem[len(prefix) :][-18:]
    return (image.video or "") + prefix, int(digits) if digits else -1


def _select_clusters(cluster_sizes: Counter[str], target_size: int) -> set[str]:
    """Return the keys of clusters, taken in the order of their hashes, that total `target_size`.

    The total is above half the target and at most twice it, and leaves at least one cluster for
    training. The result is empty if the clusters are too large for that.
    """
    keys = sorted(
        cluster_sizes, key=lambda key: hashlib.sha256(key.encode(errors="replace")).digest()
    )
    for size_limit in (target_size, 2 * target_size):
        capacity = min(size_limit, cluster_sizes.total() - 1)
        selected_keys = set()
        selected_size = 0
        for key in keys:
            if selected_size < target_size and selected_size + cluster_sizes[key] <= capacity:
                selected_keys.add(key)
                selected_size += cluster_sizes[key]
        if selected_size > target_size / 2:
            return selected_keys
    return set()
