"""Splits an image with an aspect ratio above 2:1 into overlapping tiles, and merges their poses."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import scipy  # loads `scipy.optimize`, which is slow to import, on first use

from crnet_jax.config import BottomUpConfig
from crnet_jax.evaluation.oks import compute_oks, estimate_areas
from crnet_jax.geometry import Shape
from crnet_jax.inference.letterbox import MIN_SCALE_RATIO
from crnet_jax.inference.limits import limit_poses
from crnet_jax.structures.poses import Poses

MAX_ASPECT_RATIO = 128

_MIN_MERGE_OKS = 0.5
_MIN_INSTANCE_SIZE = 24  # in input pixels; it gives a pose with one keypoint a nonzero OKS area
_CENTER_MARGIN = 0.1  # in tile lengths; it makes the central regions of adjacent tiles overlap


@dataclass(frozen=True)
class Tiling:
    """Tiles of 2:1 that overlap by at least the short side. An image up to 2:1 is one tile."""

    axis: int
    """The coordinate along the image's long side: 0 for x, 1 for y."""
    length: int
    """The size of each tile along `axis`, in pixels."""
    starts: tuple[int, ...]
    """The offset of each tile along `axis`, in pixels."""

    def split_image(self, image: np.ndarray) -> list[np.ndarray]:
        """Return each tile of `image` (H, W, 3), as a view."""
        if self.axis == 0:
            return [image[:, start : start + self.length] for start in self.starts]
        return [image[start : start + self.length] for start in self.starts]

    def merge_poses(self, tile_poses: Sequence[Poses], config: BottomUpConfig) -> Poses:
        """Merge the poses of all tiles into the poses of the image.

        Poses of consecutive tiles whose common keypoints match are one instance, which takes each
        keypoint from the tile with the higher score. An instance that is in the central region of
        none of its tiles is a fragment at a tile border, and is dropped.

        Args:
            tile_poses: the poses of each tile, in that tile's coordinates.
            config: the model's config.

        Returns:
            The poses in image coordinates, in descending order of score.
        """
        if len(self.starts) == 1:
            return tile_poses[0]
        instances: list[np.ndarray] = []  # each (K, 3): x, y and score
        scores: list[float] = []
        is_central: list[bool] = []
        previous_indices: list[int] = []  # the instances of the previous tile
        for tile_index, poses in enumerate(tile_poses):
            candidates = np.dstack([poses.keypoints, poses.keypoint_scores])
            candidates[..., self.axis] += self.starts[tile_index]
            previous_poses = [instances[index] for index in previous_indices]
            matches = self._match_poses(candidates, previous_poses, config)
            central_mask = self._create_central_mask(candidates, tile_index)
            current_indices = []
            for row, candidate in enumerate(candidates):
                if row in matches:
                    index = previous_indices[matches[row]]
                else:
                    index = len(instances)
                    instances.append(candidate)
                    scores.append(0)
                    is_central.append(False)
                has_higher_score = candidate[:, 2:] > instances[index][:, 2:]
                instances[index] = np.where(has_higher_score, candidate, instances[index])
                scores[index] = max(scores[index], poses.scores[row])
                is_central[index] |= central_mask[row]
                current_indices.append(index)
            previous_indices = current_indices

        merged = np.reshape(instances, (-1, len(config.skeleton), 3)).astype(np.float32)
        poses = Poses(merged[..., :2], merged[..., 2], np.array(scores, np.float32))
        order = [index for index in np.argsort(-poses.scores, kind="stable") if is_central[index]]
        poses = poses.select(np.array(order, int))
        reached_max_people = any(tile.reached_max_people for tile in tile_poses)
        poses = replace(poses, reached_max_people=reached_max_people)
        is_limit_per_tile = config.decoder.max_people_per_tile and config.decoder.max_people > 1
        return poses if is_limit_per_tile else limit_poses(poses, config)

    def _match_poses(
        self, poses: np.ndarray, previous_poses: list[np.ndarray], config: BottomUpConfig
    ) -> dict[int, int]:
        """Match rows of `poses` (N, K, 3) one-to-one to indices of `previous_poses`, by OKS."""
        if not len(poses) or not previous_poses:
            return {}
        current, previous = poses[:, None], np.array(previous_poses)[None]
        is_common = np.minimum(current[..., 2], previous[..., 2]) > config.min_keypoint_score
        areas = np.maximum(
            _estimate_pose_areas(current, config), _estimate_pose_areas(previous, config)
        )
        input_pixel_size = self.length / 2 / config.preprocessing.input_size
        areas = areas.clip(min=(_MIN_INSTANCE_SIZE * input_pixel_size) ** 2)
        sigmas = config.skeleton.sigmas
        oks = compute_oks(current[..., :2], previous[..., :2], areas, sigmas, is_common)
        # Weighting by the common keypoint count prefers a complete pose to a fragment of it.
        similarities = np.where(oks > _MIN_MERGE_OKS, oks * is_common.sum(axis=-1), 0)
        pairs = zip(*scipy.optimize.linear_sum_assignment(similarities, maximize=True), strict=True)
        return {row: column for row, column in pairs if similarities[row, column] > 0}

    def _create_central_mask(self, poses: np.ndarray, tile_index: int) -> np.ndarray:
        """Return (N,) bool: the `poses` (N, K, 3) whose nearest tile center is this tile's."""
        weights = np.square(poses[..., 2]) + 1e-12
        positions = (poses[..., self.axis] * weights).sum(axis=1) / weights.sum(axis=1)
        distances = np.abs(positions[:, None] - (np.array(self.starts) + self.length / 2))
        return distances[:, tile_index] <= distances.min(axis=1) + _CENTER_MARGIN * self.length


def compute_tiling(image_shape: Shape) -> Tiling:
    """Return the tiles of an image of `image_shape`.

    Above `MAX_ASPECT_RATIO`, this issues a warning and returns tiles longer than 2:1, which the
    letterbox scales down.
    """
    short_side, long_side = sorted(image_shape)
    if long_side > MAX_ASPECT_RATIO * short_side:
        # The text is constant, so that Python shows the warning only once.
        warnings.warn(f"an image longer than {MAX_ASPECT_RATIO}:1 is scaled down", stacklevel=2)
        short_side = math.ceil(long_side / MAX_ASPECT_RATIO)
    axis = 1 if image_shape[0] > image_shape[1] else 0
    length = 2 * short_side
    if MIN_SCALE_RATIO * long_side <= length:
        return Tiling(axis, long_side, (0,))
    starts = np.linspace(0, long_side - length, math.ceil(long_side / short_side) - 1)
    return Tiling(axis, length, tuple(starts.round().astype(int).tolist()))


def _estimate_pose_areas(poses: np.ndarray, config: BottomUpConfig) -> np.ndarray:
    """Return the areas (...) of `poses` (..., K, 3), from the extent of the detected keypoints."""
    points = np.ma.masked_array(poses[..., :2], poses[..., [2, 2]] <= config.min_keypoint_score)
    return estimate_areas(np.ma.ptp(points, axis=-2).filled(0))
