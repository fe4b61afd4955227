"""The problems and statistics that `crnet data check` reports."""

import itertools
from collections.abc import Sequence

import numpy as np

from crnet_jax.errors import InputError
from crnet_jax.structures.skeleton import DEFAULT_SIGMA, Skeleton
from input_pipeline.dataset import Dataset, Problem, check_same_keypoints
from input_pipeline.evaluators.registry import create_evaluator
from input_pipeline.overlap import find_shared_images
from input_pipeline.validation import find_image_problems

_PERCENTILES = {"least": 0, "p10": 10, "median": 50, "p90": 90, "most": 100}  # by `--json` key


def collect_issues(splits: Sequence[Dataset], needs_labels: bool) -> list[Problem]:
    """Return the problems within and between `splits`, the fatal ones first.

    Args:
        splits: the splits of one dataset. Every image is decoded.
        needs_labels: whether a split without labelled keypoints is a fatal problem.

    Raises:
        InputError: if a split names no image files.
    """
    problems = []
    for split in splits:
        if not split.instance_count:
            message = f"{split.source}: has no labelled keypoints"
            problems.append(Problem(message, is_fatal=needs_labels))
        problems += [*split.problems, *find_image_problems(split, thorough=True)]
    for first, second in itertools.combinations(splits, 2):
        if first.skeleton:
            try:
                check_same_keypoints(first.skeleton, second, first.source)
            except InputError as error:
                problems.append(Problem(str(error)))
        for image, duplicate in find_shared_images(first, second).items():
            message = (
                f"image {image.id}: {image.file}: is in both splits, "
                f"also as {duplicate.file} ({duplicate.id})"
            )
            problems.append(Problem(message, is_fatal=False))
    return sorted(problems, key=lambda problem: not problem.is_fatal)


def compute_size_percentiles(splits: Sequence[Dataset]) -> dict[str, float]:
    """Return percentiles of the labelled instances' longer box side in pixels, if there are any."""
    boxes = [image.boxes[image.is_labelled_instance] for split in splits for image in split.images]
    long_sides = np.concatenate([np.empty((0, 4)), *boxes])[:, 2:].max(axis=1)
    if not len(long_sides):
        return {}
    return {name: float(np.percentile(long_sides, rank)) for name, rank in _PERCENTILES.items()}


def describe_split(split: Dataset) -> list[str]:
    """Return lines with the image and instance counts of `split`, followed by its notes."""
    instance_counts = [int(image.is_labelled_instance.sum()) for image in split.images]
    region_count = sum(len(image.packed_regions) for image in split.images)
    lines = [
        f"{split.source}: {len(split.images)} images, {sum(instance_counts)} instances",
        f"  at most {max(instance_counts, default=0)} instances per image; "
        f"{instance_counts.count(0)} images without instances; "
        f"{region_count} crowds or instances without keypoints",
    ]
    lines += [f"  {line}" for line in create_evaluator(split).describe_dataset()]
    point_count = sum(
        int((image.is_labelled_instance & ~image.has_scale).sum()) for image in split.images
    )
    if point_count:
        lines.append(
            f"  {point_count} instances are single points, which have pixel errors but no AP"
        )
    return [*lines, *split.notes]


def describe_skeleton(skeleton: Skeleton, splits: Sequence[Dataset]) -> list[str]:
    """Return lines with each keypoint's label count in `splits`, the flip pairs and the sigmas."""
    names = skeleton.names
    label_counts = np.zeros(len(skeleton), int)
    for split in splits:
        if split.skeleton and len(split.skeleton) == len(skeleton):
            for image in split.images:
                label_counts += (image.labelled_keypoints[..., 2] > 0).sum(axis=0)
    counts_text = ", ".join(
        f"{name} ({count})" for name, count in zip(names, label_counts, strict=True)
    )
    lines = [f"{len(skeleton)} keypoints, with their label counts: {counts_text}"]
    if skeleton.mirror is None:
        lines.append("the keypoint names have no left-right pairs, so images will not be flipped")
    else:
        pairs_text = ", ".join(
            f"{names[index]} and {names[flipped_index]}"
            for index, flipped_index in enumerate(skeleton.mirror)
            if index < flipped_index
        )
        lines.append(f"a flip swaps {pairs_text}")
    if skeleton.has_default_sigmas:
        sigmas_text = f"the default, {DEFAULT_SIGMA}"
    else:
        sigmas_text = str(list(skeleton.sigmas))
    return [*lines, f"{len(skeleton.limbs)} limbs; OKS sigmas: {sigmas_text}"]
