"""Reads boxes for a top-down model from a COCO detections list or annotation file."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

import msgspec
import numpy as np

from crnet_jax.errors import InputError, check_input
from crnet_jax.io.files import read_json
from crnet_jax.log import logger
from crnet_jax.structures.annotations import AnnotatedImage, ImageId
from crnet_jax.structures.boxes import parse_boxes
from crnet_jax.structures.skeleton import Skeleton
from input_pipeline.formats.coco_schema import CocoCategory, CocoImage
from input_pipeline.formats.image_files import locate_images
from input_pipeline.formats.image_matching import ImageReference, match_images


class _Detection(msgspec.Struct):
    bbox: tuple[float, float, float, float]
    image_id: ImageId | None = None
    file_name: str | None = None
    score: float = 1.0
    category_id: int | None = None
    iscrowd: bool = False


class _AnnotationFile(msgspec.Struct):
    images: list[CocoImage]
    annotations: list[_Detection]
    categories: list[CocoCategory] = []


class BoxFileReader:
    """The non-crowd boxes of a file, which may cover more or fewer images than are requested.

    Args:
        path: a COCO detections list or annotation file.
        category_ids: the categories to read.
        skeleton: also read the categories of an annotation file that declare these keypoints.

    Raises:
        InputError: if the file is invalid, or has boxes of other categories only.
    """

    def __init__(
        self, path: Path, category_ids: Collection[int], skeleton: Skeleton | None = None
    ) -> None:
        self._path = path
        content = read_json(path, list[_Detection] | _AnnotationFile)  # type: ignore[arg-type]
        if isinstance(content, list):
            entries = content
            references = [ImageReference(entry.image_id, entry.file_name) for entry in entries]
        else:
            entries = content.annotations
            references = _resolve_references(content, path)
            category_ids = {*category_ids}
            for category in content.categories:
                if skeleton and category.has_keypoints_of(skeleton):
                    category_ids.add(category.id)

        self._entries: dict[ImageReference, list[_Detection]] = defaultdict(list)
        skipped_category_ids = []
        for index, (entry, reference) in enumerate(zip(entries, references, strict=True)):
            check_input(
                reference.name or reference.id is not None,
                f"{path}: entry {index} has neither an image_id nor a file_name",
            )
            if entry.category_id not in (None, *category_ids):
                skipped_category_ids.append(str(entry.category_id))
            elif not entry.iscrowd:
                self._entries[reference].append(entry)
        check_input(
            not 0 < max((max(entry.bbox) for entry in entries), default=0) <= 1,
            f"{path}: boxes must be in pixels, but all are fractions of the image size",
        )
        if skipped_category_ids:
            expected_ids = " or ".join(map(str, category_ids))
            skipped_ids = ", ".join(sorted(set(skipped_category_ids)))
            check_input(
                self._entries,
                f"{path}: has no box of category {expected_ids}, only of {skipped_ids}",
            )
            logger.warning(
                f"{path}: {len(skipped_category_ids)} boxes not of category {expected_ids} "
                "are unused"
            )

    def get_image_boxes(self, images: Sequence[AnnotatedImage]) -> list[np.ndarray]:
        """Return the boxes of each dataset image, with shape (N, 5): x1, y1, x2, y2 and score.

        Raises:
            InputError: if no entry matches any image, a match is ambiguous or a box is invalid.
        """
        return self._match_boxes(list(map(ImageReference.from_image, images)))

    def get_file_boxes(self, paths: Sequence[Path]) -> list[np.ndarray]:
        """Return the boxes of each image file. Shapes and errors are as in `get_image_boxes`."""
        return self._match_boxes(list(map(ImageReference.from_path, paths)))

    def _match_boxes(self, images: list[ImageReference]) -> list[np.ndarray]:
        try:
            matches = match_images(self._entries, images)
        except InputError as error:
            raise InputError(f"{self._path}: {error}") from error
        if self._entries and images and not matches:
            raise InputError(
                f"{self._path}: has no box for any of these images, such as {images[0].name}. "
                "Entries are matched by file_name, or else by image_id"
            )
        entries_by_image: list[list[_Detection]] = [[] for _ in images]
        for reference, index in matches.items():
            entries_by_image[index] += self._entries[reference]
        return list(map(self._parse_boxes, entries_by_image, images, strict=True))

    def _parse_boxes(self, entries: list[_Detection], image: ImageReference) -> np.ndarray:
        try:
            return parse_boxes([(*entry.bbox, entry.score) for entry in entries], "xywh")
        except InputError as error:
            raise InputError(f"{self._path}: for {image.name}, {error}") from error


def _resolve_references(content: _AnnotationFile, path: Path) -> list[ImageReference]:
    """Return a reference to each annotation's image, with its path if the image file exists."""
    files = locate_images([image.file_name for image in content.images], path, None)
    references_by_id = {}
    for image, (name, file) in zip(content.images, files, strict=True):
        if Path(file).is_file():
            reference = ImageReference(image.id, name, str(Path(file).absolute()))
        else:
            reference = ImageReference(image.id, image.file_name)
        references_by_id[str(image.id)] = reference
    return [
        references_by_id.get(str(entry.image_id), ImageReference(entry.image_id, None))
        for entry in content.annotations
    ]
