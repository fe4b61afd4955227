"""Encodes instances as the targets of associative embedding, and renders them as perfect maps."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from crnet_jax import geometry
from crnet_jax.config import HEATMAP_STRIDE
from crnet_jax.geometry import Shape
from crnet_jax.methods.gaussians import (
    GaussianPatches,
    create_gaussian_patches,
    render_heatmaps,
    round_to_cell,
)
from crnet_jax.methods.instance_slots import assign_slots


class AssociativeEmbeddingTargets(NamedTuple):
    """The targets of one image, with P instance slots and K keypoints."""

    loss_mask: np.ndarray  # (H/4, W/4) bool: the cells that the heatmap loss covers
    patches: tuple[GaussianPatches, ...]  # one for each heatmap, coarse to fine
    keypoint_cells: np.ndarray  # (P, K) int32: flat stride-4 indices; -1 for an absent keypoint


def encode_instances(
    keypoints: np.ndarray,
    shape: Shape,
    loss_mask: np.ndarray | None,
    strides: tuple[int, ...],
    sigma: float,
    slot_count: int,
) -> AssociativeEmbeddingTargets:
    """Return the targets of `PoseMethod.encode_targets`, for heatmaps at each of `strides`.

    The `slot_count` instances with the most keypoints inside the image get targets. `loss_mask` is
    set to False around the others.
    """
    points, is_present, loss_mask = assign_slots(keypoints, shape, loss_mask, sigma, slot_count)
    patches = tuple(
        create_gaussian_patches(geometry.to_cells(points, stride), is_present, sigma)
        for stride in strides
    )
    cells = round_to_cell(geometry.to_cells(points, HEATMAP_STRIDE))
    flat_cells = cells[..., 1] * loss_mask.shape[1] + cells[..., 0]
    return AssociativeEmbeddingTargets(loss_mask, patches, np.where(is_present, flat_cells, -1))


def render_tags(patches: GaussianPatches, heatmaps: jax.Array, spacing: float) -> jax.Array:
    """Return perfect tags (H, W, K) for the `heatmaps` (H, W, K) that `patches` render to.

    Each cell has the tag of the instance whose Gaussian is highest there, and the tags of
    different instances are at least `spacing` apart.
    """
    patches = jax.tree.map(jnp.asarray, patches)
    shape = heatmaps.shape[0], heatmaps.shape[1]

    def add_instance(slot: jax.Array, tags: jax.Array) -> jax.Array:
        gaussians = render_heatmaps(jax.tree.map(lambda x: x[slot][None], patches), shape)
        return jnp.where((gaussians > 0) & (gaussians >= heatmaps), spacing * (slot + 1), tags)

    is_filled = patches.profiles.any(axis=(1, 2, 3))
    used_slot_count = (is_filled * jnp.arange(1, len(is_filled) + 1)).max()  # most are empty
    return jax.lax.fori_loop(0, used_slot_count, add_instance, jnp.zeros_like(heatmaps))
