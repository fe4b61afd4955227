"""The predicted poses of one image."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from crnet_jax.drawing import draw_poses
from crnet_jax.errors import InputError
from crnet_jax.io.images import ImageLike, encode_image, read_image
from crnet_jax.structures.render_context import RenderContext

MAX_DISPLAY_SIZE = 720
"""The maximum height and width of an image displayed in a notebook, in pixels."""


@dataclass(frozen=True, eq=False)
class Poses:
    """N instances with K keypoints each, in descending order of score."""

    keypoints: np.ndarray
    """(N, K, 2) x and y in pixels of the original image, after its EXIF orientation is applied."""
    keypoint_scores: np.ndarray
    """(N, K) scores in [0, 1]. Every keypoint has a position; a low score marks it unreliable."""
    scores: np.ndarray
    """(N,) instance scores in [0, 1]."""
    boxes: np.ndarray | None = None
    """(N, 4) left, top, right and bottom of each instance: its input box in a top-down model, and
    the box around its detected keypoints in a bottom-up one. An estimator sets them."""
    box_indices: np.ndarray | None = None
    """(N,) indices of `boxes` among the input boxes. None for bottom-up."""
    track_ids: np.ndarray | None = None
    """(N,) 1-based ids that identify each instance across frames. None outside a video."""
    scene: RenderContext | None = field(default=None, repr=False)
    """The image reference and skeleton that `draw` uses. An estimator sets it."""
    reached_max_people: bool = False
    """Whether confident poses filled all `max_people` slots, so instances may be missing."""

    def __len__(self) -> int:
        return len(self.scores)

    def select(self, people: np.ndarray) -> Poses:
        """Return the instances that `people` selects: an (N,) bool mask or an array of indices."""
        selected_arrays = {
            name: value[people]
            for name, value in vars(self).items()
            if isinstance(value, np.ndarray)
        }
        return replace(self, **selected_arrays)

    def draw(self, image: ImageLike | None = None, min_score: float | None = None) -> np.ndarray:
        """Draw the poses on an image.

        Args:
            image: the background. The default is the image that the poses were predicted on.
            min_score: instances and keypoints with a lower score are omitted. The default is the
                model's `min_drawn_score`.

        Returns:
            A new (H, W, 3) RGB uint8 array.

        Raises:
            InputError: if no estimator produced these poses, or `image` cannot be read.
        """
        if self.scene is None:
            raise InputError(
                "cannot draw poses with scene=None: only an estimator's poses have a skeleton"
            )
        background = self.scene.load_image() if image is None else read_image(image)
        if min_score is None:
            min_score = self.scene.min_score
        return draw_poses(background, self, self.scene.skeleton, min_score)

    def _repr_png_(self) -> bytes | None:
        """Return the PNG that Jupyter displays, or None if the poses cannot be drawn."""
        if self.scene is None:
            return None
        return encode_image(self.draw(), "PNG", MAX_DISPLAY_SIZE)

    def to_coco(self, image_id: int | str, category_id: int = 1) -> list[dict[str, Any]]:
        """Return one entry of a COCO results list per instance, with the specified ids."""
        scored_keypoints = np.concatenate(
            [self.keypoints, self.keypoint_scores[..., None]], axis=-1
        )
        return [
            {
                "image_id": image_id,
                "category_id": category_id,
                "keypoints": keypoints.astype(float).round(3).ravel().tolist(),
                "score": round(float(score), 6),
            }
            for keypoints, score in zip(scored_keypoints, self.scores, strict=True)
        ]
