"""Encodes instances as center and keypoint targets, and renders them as heatmaps."""

import zlib
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from crnet_jax import geometry
from crnet_jax.config import HEATMAP_STRIDE
from crnet_jax.geometry import Shape
from crnet_jax.methods.gaussians import round_to_cell
from crnet_jax.methods.instance_heatmap.config import InstanceHeatmapTargetConfig
from crnet_jax.methods.instance_slots import assign_slots

_JITTER_STD = 0.5  # relative to the center's sigma


class Gaussians(NamedTuple):
    """Gaussians with a peak value of 1, in stride-4 cells."""

    points: np.ndarray  # (..., 2) float32: x and y
    sigmas: np.ndarray  # (...) float32
    is_present: np.ndarray  # (...) bool; an absent Gaussian is 0

    def render(self, shape: Shape) -> jax.Array:
        """Return each Gaussian on a map of its own: (..., *shape)."""
        columns, rows = (
            jnp.exp(-0.5 * ((jnp.arange(length) - point[..., None]) / self.sigmas[..., None]) ** 2)
            for length, point in zip(shape[::-1], jnp.unstack(self.points, axis=-1), strict=True)
        )
        return (rows * self.is_present[..., None])[..., None] * columns[..., None, :]


class InstanceHeatmapTargets(NamedTuple):
    """The targets of one image, with P slots and K keypoints. The filled slots come first."""

    loss_mask: np.ndarray  # (H/4, W/4) bool: the cells that the whole-image losses cover
    keypoints: Gaussians  # (P, K)
    centers: Gaussians  # (P,): the mean of each instance's present keypoints
    descriptor_cells: np.ndarray  # (P, 2) int32: a random cell near each center

    def render_whole_image(self) -> jax.Array:
        """Return the keypoints of all instances, then their centers: (H/4, W/4, K + 1)."""
        shape = self.loss_mask.shape[0], self.loss_mask.shape[1]
        keypoints, centers = self.keypoints.render(shape), self.centers.render(shape)
        return jnp.concatenate([keypoints.max(axis=0), centers.max(axis=0)[None]]).transpose(
            1, 2, 0
        )

    def render_instance(self, slot: jax.Array) -> jax.Array:
        """Return the heatmaps (K, H/4, W/4) of the instance in `slot`."""
        keypoints = jax.tree.map(lambda x: jnp.asarray(x)[slot], self.keypoints)
        return keypoints.render(self.loss_mask.shape)


class PerfectOutputs(NamedTuple):
    """The `InstanceHeatmaps` of a perfect network, which predicts the nearest center's instance."""

    heatmaps: tuple[jax.Array]  # (H/4, W/4, K + 1)
    targets: InstanceHeatmapTargets

    def get_center_heatmap(self) -> jax.Array:
        """As in `InstanceHeatmaps`."""
        return self.heatmaps[0][..., -1]

    def predict_instance(self, cell: jax.Array) -> jax.Array:
        """As in `InstanceHeatmaps`."""
        centers = self.targets.centers
        distances = jnp.square(centers.points - cell).sum(axis=-1)
        slot = jnp.where(centers.is_present, distances, jnp.inf).argmin()
        return self.targets.render_instance(slot)


def encode_instances(
    keypoints: np.ndarray,
    shape: Shape,
    loss_mask: np.ndarray | None,
    min_sigma: float,
    config: InstanceHeatmapTargetConfig,
) -> InstanceHeatmapTargets:
    """Return the targets of `PoseMethod.encode_targets`, with sigmas of `min_sigma` or more."""
    points, is_present, loss_mask = assign_slots(
        keypoints, shape, loss_mask, min_sigma, config.max_people
    )
    points = geometry.to_cells(points, HEATMAP_STRIDE).astype(np.float32)
    present_points = np.ma.masked_array(points, ~np.stack([is_present] * 2, axis=-1))
    centers = present_points.mean(axis=1).filled(0).astype(np.float32)
    diagonals = np.linalg.norm(np.ma.ptp(present_points, axis=1).filled(0), axis=-1)
    keypoint_sigmas = np.maximum(config.relative_sigma * diagonals, min_sigma)
    center_sigmas = np.maximum(config.center_sigma * diagonals, min_sigma)

    # A detected center is inexact, so descriptors are trained on the cells around the true one.
    # The augmented keypoints are random, and seeding with them keeps the sample reproducible.
    rng = np.random.default_rng(zlib.crc32(points.tobytes()))
    jittered = rng.normal(centers, _JITTER_STD * center_sigmas[:, None])
    last_cell = np.array(loss_mask.shape[::-1]) - 1
    return InstanceHeatmapTargets(
        loss_mask,
        Gaussians(points, np.broadcast_to(keypoint_sigmas[:, None], is_present.shape), is_present),
        Gaussians(centers, center_sigmas, is_present.any(axis=1)),
        round_to_cell(jittered.clip(0, last_cell)),
    )
