"""The ground truth of an image, as all dataset formats produce it for training and evaluation."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import msgspec
import numpy as np

from crnet_jax.geometry import Shape
from crnet_jax.io.images import ImageFile

ImageId = int | str

GROUP_CROP_SCALE = 1.8
"""The side length of the crop around an MPII group, as a multiple of `Group.height`."""

_INSTANCE_FIELDS = "keypoints", "boxes", "areas", "is_crowd", "category_ids"


class Group(NamedTuple):
    """MPII's unit of training and testing: several adjacent people, or a single person."""

    members: tuple[int, ...]
    """The indices of the members among the image's instances."""
    head_sizes: tuple[float, ...]
    """The head size of each member in pixels, by which MPII's metrics normalize errors."""
    bounds: tuple[float, float, float, float]
    """The left, top, right and bottom of the members' approximate positions."""
    height: float
    """The mean height of the members, in pixels."""
    row: int | None
    """The index of the group in a results file, or None if it is used only for training."""

    @property
    def center(self) -> np.ndarray:
        """The (2,) x and y of the center of `bounds`."""
        return np.reshape(self.bounds, (2, 2)).mean(axis=0)


@dataclass(frozen=True, eq=False, slots=True)
class AnnotatedImage:
    """An image and its N annotations: labelled instances, unlabelled instances and crowds."""

    id: ImageId
    file_name: str
    """The name of the image in the annotations."""
    file: ImageFile
    """The path or record that the image is read from."""
    shape: Shape | None
    """The height and width according to the annotations, or None if they give none."""
    video: str | None
    """The video that the image is a frame of, or None if the annotations give none."""
    groups: tuple[Group, ...]
    """The MPII groups. Empty if training and evaluation use the whole image."""
    keypoints: np.ndarray
    """(N, K, 3) x, y and a visibility flag, which is positive for a labelled keypoint."""
    boxes: np.ndarray
    """(N, 4) x, y, width and height."""
    areas: np.ndarray
    """(N,) areas in square pixels."""
    is_crowd: np.ndarray
    """(N,) bool: whether the annotation covers a crowd instead of one instance."""
    category_ids: np.ndarray
    """(N,) category ids."""
    packed_regions: tuple[bytes, ...]
    """`unlabelled_regions` encoded as JSON, which uses far less memory than Python lists."""
    ignore_polygons: tuple[tuple[float, ...], ...] = ()
    """Unlabelled regions, each as x1, y1, x2, y2, ... `packed_regions` also contains them."""

    @property
    def is_labelled_instance(self) -> np.ndarray:
        """(N,) bool: the instances with a labelled keypoint, which training and evaluation use."""
        return (self.keypoints[..., 2] > 0).any(axis=1) & ~self.is_crowd

    @property
    def has_scale(self) -> np.ndarray:
        """(N,) bool: the labelled instances with a positive area, which OKS requires."""
        return self.is_labelled_instance & (self.areas > 0)

    @property
    def labelled_keypoints(self) -> np.ndarray:
        """The (M, K, 3) keypoints of the M labelled instances."""
        return self.keypoints[self.is_labelled_instance]

    @property
    def corners(self) -> np.ndarray:
        """The (N, 4) boxes as left, top, right and bottom."""
        return np.hstack([self.boxes[:, :2], self.boxes[:, :2] + self.boxes[:, 2:]])

    @property
    def unlabelled_regions(self) -> list[Any]:
        """The COCO segmentations (polygons or RLE) of the crowds and the unlabelled instances."""
        return [msgspec.json.decode(region) for region in self.packed_regions]

    def select_instance(self, index: int) -> AnnotatedImage:
        """Return a copy with only the instance at `index`, and no groups or unlabelled regions."""
        arrays = {name: getattr(self, name)[index : index + 1] for name in _INSTANCE_FIELDS}
        return replace(self, groups=(), packed_regions=(), ignore_polygons=(), **arrays)
