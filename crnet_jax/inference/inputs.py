"""Pairs a user's images with their boxes, and reads them in threads."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from crnet_jax.errors import InputError
from crnet_jax.io.images import ImageLike
from crnet_jax.structures.boxes import WHOLE_IMAGE, BoxFormat, parse_boxes
from crnet_jax.threads import map_in_threads

type ImageBoxes = np.ndarray | str | None
"""(N, 5) boxes, `WHOLE_IMAGE`, or None to run the detector or a bottom-up model."""

_MISSING = object()


def map_inputs[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    on_error: Callable[[InputError], object] | None,
) -> Iterator[tuple[int, Result]]:
    """Yield each item's index and `function(item)`, computed in threads.

    An item that raises `InputError` goes to `on_error` and is skipped. With None, it is raised.
    """

    def try_function(item: Item) -> Result | InputError:
        try:
            return function(item)
        except InputError as error:
            return error

    for index, result in enumerate(map_in_threads(try_function, items)):
        if not isinstance(result, InputError):
            yield index, result
        elif on_error is None:
            raise result
        else:
            on_error(result)


def parse_box_argument(boxes: Any, box_format: BoxFormat) -> ImageBoxes:
    """Validate the `boxes` of one image, as `Estimator.__call__` describes them."""
    if boxes is None or (isinstance(boxes, str) and boxes == WHOLE_IMAGE):
        return boxes
    return parse_boxes(boxes, box_format)


def zip_images_and_boxes(
    images: Iterable[ImageLike], boxes: Iterable[Any] | None, box_format: BoxFormat
) -> Iterator[tuple[ImageLike, ImageBoxes]]:
    """Yield each image with its boxes. Raise `InputError` if their lengths differ."""
    if boxes is None or isinstance(boxes, str):
        yield from zip(images, itertools.repeat(parse_box_argument(boxes, box_format)))
        return
    if not isinstance(boxes, Iterable):
        raise InputError(f"boxes must have one entry for each image, got {boxes!r}")
    pairs: Iterator[tuple[Any, Any]] = itertools.zip_longest(images, boxes, fillvalue=_MISSING)
    for index, (image, image_boxes) in enumerate(pairs):
        if image is _MISSING or image_boxes is _MISSING:
            shorter_argument = "images" if image is _MISSING else "boxes"
            raise InputError(
                "boxes must have one entry for each image, "
                f"but the length of {shorter_argument} is only {index}"
            )
        yield image, parse_boxes(image_boxes, box_format)
