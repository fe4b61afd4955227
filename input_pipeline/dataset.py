"""One split of a dataset, in the form that every format is read into."""

import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from crnet_jax.errors import InputError, check_input
from crnet_jax.geometry import Shape
from crnet_jax.io.images import read_image
from crnet_jax.log import logger
from crnet_jax.structures.annotations import AnnotatedImage
from crnet_jax.structures.known_skeletons import create_skeleton_from_names
from crnet_jax.structures.skeleton import Skeleton
from crnet_jax.structures.wholebody import count_body_keypoints


class Problem(NamedTuple):
    """A defect in a dataset's annotations or images."""

    message: str
    """Names the file, and the id if there is one."""
    is_fatal: bool = True
    """If false, the data is usable as it is: commands report the problem and continue."""


@dataclass(frozen=True, eq=False)
class Dataset:
    """The annotated images of one split, with their skeleton and evaluation protocol."""

    source: str
    """The annotation file, for messages."""
    images: tuple[AnnotatedImage, ...]
    skeleton: Skeleton | None
    """None for a list of images without keypoint categories, such as COCO's test-dev."""
    category_ids: tuple[int, ...] = (1,)
    """The categories that have this skeleton."""
    protocol: str = "coco"
    """The registered name of the evaluator that scores this split."""
    problems: tuple[Problem, ...] = ()
    """Those found in the annotations. Entries with a fatal problem are omitted from `images`."""
    is_verified: bool = False
    """Whether every image passed the thorough check when the dataset was prepared."""
    notes: tuple[str, ...] = ()
    """Messages on what the reader skipped by a documented rule. They are not problems."""
    declared_category_ids: tuple[int, ...] = ()
    """The categories that the source lists, with or without instances in this split."""
    excluded_image_ids: frozenset[str] = frozenset()
    """The images that the source marks as unlabelled. Predictions on them are not scored."""

    @property
    def instance_count(self) -> int:
        """The number of labelled instances."""
        return sum(int(image.is_labelled_instance.sum()) for image in self.images)

    @property
    def max_instance_count(self) -> int:
        """The largest number of labelled instances in one image."""
        return max((int(image.is_labelled_instance.sum()) for image in self.images), default=0)

    @property
    def has_scale(self) -> bool:
        """Whether any labelled instance has the area that OKS needs."""
        return any(image.has_scale.any() for image in self.images)

    def get_labelled_skeleton(self) -> Skeleton:
        """Return the skeleton of a dataset that must have labels.

        Raises:
            InputError: if the dataset has no labelled keypoints.
        """
        if self.skeleton is None or not any(len(image.labelled_keypoints) for image in self.images):
            raise InputError(f"{self.source}: has no labelled keypoints")
        return self.skeleton

    def with_sigmas(self, sigmas: Sequence[float] | None) -> Dataset:
        """Return a copy with the OKS `sigmas`: one for all keypoints, or one for each.

        If `sigmas` is None, the copy has the same sigmas.

        Raises:
            InputError: if `sigmas` are not valid for the skeleton.
        """
        skeleton = None if self.skeleton is None else self.skeleton.with_sigmas(sigmas)
        return replace(self, skeleton=skeleton)

    def with_fallback_sigmas(self, model_skeleton: Skeleton) -> Dataset:
        """Return the dataset with the sigmas of `model_skeleton`, unless it specifies any."""
        if self.skeleton and self.skeleton.has_default_sigmas:
            return self.with_sigmas(model_skeleton.sigmas)
        return self

    def select_body_keypoints(self, keypoint_count: int) -> Dataset:
        """Return the dataset without COCO-WholeBody's foot, face and hand keypoints, for scoring.

        The dataset is returned unchanged unless exactly `keypoint_count` keypoints precede those.
        """
        skeleton = self.skeleton
        if (
            skeleton is None
            or keypoint_count == len(skeleton)
            or keypoint_count != count_body_keypoints(skeleton)
        ):
            return self
        logger.warning(
            f"{self.source}: only the body's {keypoint_count} of its {len(skeleton)} keypoints "
            "are scored"
        )
        limbs = [limb for limb in skeleton.limbs if max(limb) < keypoint_count]
        body_skeleton = create_skeleton_from_names(
            skeleton.names[:keypoint_count], limbs, skeleton.sigmas[:keypoint_count]
        )
        images = tuple(
            replace(image, keypoints=image.keypoints[:, :keypoint_count]) for image in self.images
        )
        return replace(self, images=images, skeleton=body_skeleton)

    def select_annotated(self) -> Dataset:
        """Return the images to train on: those with an instance, even one without keypoints."""
        return replace(self, images=tuple(image for image in self.images if len(image.keypoints)))

    def list_training_samples(self) -> list[AnnotatedImage]:
        """Return the samples of an epoch: each image once, or once with each of its groups."""
        samples = []
        for image in self.images:
            if image.groups:
                samples += [replace(image, groups=(group,)) for group in image.groups]
            else:
                samples.append(image)
        return samples

    def compute_fingerprint(self) -> str:
        """Return a digest of the image ids, keypoints and groups, in order, but not of paths."""
        digest = hashlib.sha256()
        for image in self.images:
            digest.update(str(image.id).encode(errors="replace") + image.keypoints.tobytes())
            digest.update("".join(str(group.members) for group in image.groups).encode())
        return f"{len(self.images)} images with labels {digest.hexdigest()[:12]}"

    def compute_region_fingerprint(self) -> str:
        """Return a digest of the other labels: boxes, areas, crowd flags, categories and masks."""
        digest = hashlib.sha256()
        for image in self.images:
            for column in image.boxes, image.areas, image.is_crowd, image.category_ids:
                digest.update(column.astype("<f8").tobytes())
            digest.update(b"".join(image.packed_regions))
        return digest.hexdigest()[:12]


def concatenate_datasets(datasets: Sequence[Dataset]) -> Dataset:
    """Combine `datasets` into one, with the skeleton and the protocol of the first.

    If there are several, each image id is prefixed with its dataset's number, as in `2/17`.

    Raises:
        InputError: if the datasets have different keypoints, or the first has no labels.
    """
    first, *others = datasets
    if not others:
        return first
    skeleton = first.get_labelled_skeleton()
    for other in others:
        check_same_keypoints(skeleton, other, first.source)
        if (
            other.skeleton
            and not other.skeleton.has_default_sigmas
            and other.skeleton.sigmas != skeleton.sigmas
        ):
            logger.warning(
                f"{other.source} has other sigmas than {first.source}, whose sigmas are used"
            )
    # A group's row in the results file must be unique across the datasets.
    rows = itertools.count()

    def renumber_image(image: AnnotatedImage, dataset_number: int) -> AnnotatedImage:
        groups = tuple(
            group if group.row is None else group._replace(row=next(rows)) for group in image.groups
        )
        return replace(image, id=f"{dataset_number}/{image.id}", groups=groups)

    category_ids = itertools.chain.from_iterable(dataset.category_ids for dataset in datasets)
    return replace(
        first,
        source=" and ".join(dataset.source for dataset in datasets),
        images=tuple(
            renumber_image(image, dataset_number)
            for dataset_number, dataset in enumerate(datasets, start=1)
            for image in dataset.images
        ),
        category_ids=tuple(dict.fromkeys(category_ids)),
        is_verified=all(dataset.is_verified for dataset in datasets),
    )


def check_same_keypoints(
    skeleton: Skeleton, dataset: Dataset, skeleton_source: str = "the model"
) -> None:
    """Check that `dataset` has the keypoints of `skeleton`, if it has a skeleton.

    Args:
        skeleton: the expected keypoints.
        dataset: the dataset to check.
        skeleton_source: what `skeleton` belongs to, for the error message.

    Raises:
        InputError: if the keypoints differ.
    """
    if dataset.skeleton is not None:
        check_input(
            skeleton.has_same_keypoints(dataset.skeleton.names),
            f"{dataset.source} has the keypoints {', '.join(dataset.skeleton.names)}, "
            f"but {skeleton_source} has {', '.join(skeleton.names)}",
        )


def read_pixels(image: AnnotatedImage) -> np.ndarray:
    """Return the (H, W, 3) uint8 RGB pixels of `image`.

    Raises:
        InputError: if the file cannot be read, or its size differs from the annotated one.
    """
    pixels = read_image(image.file)
    check_image_shape(image, (pixels.shape[0], pixels.shape[1]))
    return pixels


def check_image_shape(image: AnnotatedImage, actual_shape: Shape) -> None:
    """Check that the annotated height and width of `image`, if any, equal `actual_shape`.

    Raises:
        InputError: if they differ, as the labels are then for another size or orientation.
    """
    if image.shape is None or image.shape == actual_shape:
        return
    message = (
        f"{image.file}: is {actual_shape[1]}x{actual_shape[0]} after EXIF orientation, "
        f"but its annotations say {image.shape[1]}x{image.shape[0]}"
    )
    if image.shape == actual_shape[::-1]:
        message += "; the annotation tool may have ignored its EXIF rotation"
    raise InputError(message)
