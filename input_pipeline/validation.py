"""Checks a dataset's annotations and image files before they are used."""

from collections.abc import Sequence

from crnet_jax import geometry
from crnet_jax.errors import InputError, check_input, escape_line
from crnet_jax.io.images import read_image_shape
from crnet_jax.log import logger
from crnet_jax.progress import track_progress
from crnet_jax.structures.annotations import AnnotatedImage
from crnet_jax.threads import map_in_threads
from input_pipeline.dataset import Dataset, Problem, check_image_shape, read_pixels
from input_pipeline.transforms.masks import rasterize_regions

_MAX_LISTED_PROBLEMS = 5


def find_image_problems(dataset: Dataset, thorough: bool) -> list[Problem]:
    """Return the problems of the dataset's images, at most one for each.

    Args:
        dataset: the split to check.
        thorough: whether to decode the pixels and look for keypoints outside the image.
            Otherwise only the file headers are read.

    Raises:
        InputError: if the annotations name no image files.
    """
    check_input(
        all(image.file for image in dataset.images),
        f"{dataset.source}: names no image files, so it can be used only with `crnet score`",
    )
    problems = map_in_threads(lambda image: _find_problem(image, thorough), dataset.images)
    return [
        problem for problem in track_progress(problems, "checking", len(dataset.images)) if problem
    ]


def check_images(dataset: Dataset, thorough: bool = False, hint: str = "") -> None:
    """Check that every image is usable, unless the dataset was verified when it was prepared.

    Args:
        dataset: the split to check.
        thorough: as in `find_image_problems`.
        hint: a remedy for the error message, which is used if only some images are unusable.

    Raises:
        InputError: if any image has a fatal problem.
    """
    if dataset.is_verified:
        return
    problems = [problem for problem in find_image_problems(dataset, thorough) if problem.is_fatal]
    summary = f"{dataset.source}: {len(problems)} of {len(dataset.images)} images cannot be used"
    if len(problems) == len(dataset.images):
        summary += "; if they are in another directory, pass --images DIR"
    elif hint:
        summary += f"; {hint}"
    _raise_for_problems(problems, summary)


def check_labels(dataset: Dataset) -> None:
    """Log the dataset's notes and the non-fatal problems of its annotations.

    Raises:
        InputError: if the annotations have a fatal problem.
    """
    fatal_problems = [problem for problem in dataset.problems if problem.is_fatal]
    _raise_for_problems(
        fatal_problems, f"{dataset.source}: {len(fatal_problems)} of its entries cannot be used"
    )
    for line in [*dataset.notes, *_format_problems(dataset.problems)]:
        logger.warning(escape_line(line))


def _raise_for_problems(problems: Sequence[Problem], summary: str) -> None:
    if problems:
        raise InputError("\n  ".join(map(escape_line, [summary, *_format_problems(problems)])))


def _format_problems(problems: Sequence[Problem]) -> list[str]:
    lines = [problem.message for problem in problems[:_MAX_LISTED_PROBLEMS]]
    if len(problems) > _MAX_LISTED_PROBLEMS:
        lines.append("`crnet data check` lists them all")
    return lines


def _find_problem(image: AnnotatedImage, thorough: bool) -> Problem | None:
    try:
        shape = read_pixels(image).shape[:2] if thorough else read_image_shape(image.file)
        check_image_shape(image, shape)
    except InputError as error:
        return Problem(f"image {image.id}: {error}")
    prefix = f"image {image.id}: {image.file}"
    if image.packed_regions:
        try:
            rasterize_regions(image.unlabelled_regions, shape)
        except InputError as error:
            return Problem(f"{prefix}: {error}")
    if thorough and (outside_count := _count_outside_keypoints(image, shape)):
        message = f"{prefix}: {outside_count} labelled keypoints lie outside the image"
        return Problem(message, is_fatal=False)
    return None


def _count_outside_keypoints(image: AnnotatedImage, shape: geometry.Shape) -> int:
    keypoints = image.labelled_keypoints[image.labelled_keypoints[..., 2] > 0]
    # The tolerance is one pixel, because COCO itself has keypoints at x = width.
    is_inside = geometry.is_inside(keypoints[:, :2] + 1, (shape[0] + 2, shape[1] + 2))
    return int((~is_inside).sum())
