"""The heatmap and tag losses of one image."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from crnet_jax.methods.gaussians import GaussianPatches, render_heatmaps

Array = np.ndarray | jax.Array


def compute_heatmap_loss(heatmaps: jax.Array, patches: GaussianPatches, mask: Array) -> jax.Array:
    """Return the squared error of `heatmaps` (H/S, W/S, K), at any stride S, in `mask` (H/4, W/4).

    The CRNet paper sums over pixels at both scales, so both sums are divided by the stride-4 cell
    count: a mean over each map would make the refined map's loss 16 times smaller.
    """
    height, width, keypoint_count = heatmaps.shape
    repeats = height // mask.shape[0]
    weights = mask.repeat(repeats, axis=0).repeat(repeats, axis=1)[..., None]
    errors = jnp.square(heatmaps - render_heatmaps(patches, (height, width)))
    return (errors * weights).sum() / (mask.size * keypoint_count)


class TagMetrics(NamedTuple):
    """The tag losses of one image, and how well its tags separate its instances."""

    pull: jax.Array  # the variance of each instance's tags
    push: jax.Array  # the similarity of the instances' mean tags
    instance_pairs: jax.Array  # the number of pairs of instances
    separated_pairs: jax.Array  # the number of those whose mean tags are over the threshold apart


def compute_tag_metrics(tags: jax.Array, keypoint_cells: Array, tag_threshold: float) -> TagMetrics:
    """Return the metrics of `tags` (H/4, W/4, K) at the flat `keypoint_cells` (P, K)."""
    slot_count, keypoint_count = keypoint_cells.shape
    is_present = jnp.asarray(keypoint_cells) >= 0
    keypoint_tags = tags.reshape(-1, keypoint_count)[keypoint_cells, jnp.arange(keypoint_count)]
    means = _compute_masked_mean(keypoint_tags, is_present, axis=1)
    variances = _compute_masked_mean(jnp.square(keypoint_tags - means[:, None]), is_present, axis=1)
    is_filled = is_present.any(axis=1)
    is_pair = ~jnp.eye(slot_count, dtype=bool) & is_filled[:, None] & is_filled
    differences = means[:, None] - means
    return TagMetrics(
        pull=_compute_masked_mean(variances, is_filled),
        push=0.5 * _compute_masked_mean(jnp.exp(-jnp.square(differences)), is_pair),
        instance_pairs=is_pair.sum() / 2,
        separated_pairs=(is_pair & (jnp.abs(differences) > tag_threshold)).sum() / 2,
    )


def _compute_masked_mean(values: jax.Array, mask: Array, axis: int | None = None) -> jax.Array:
    """Return the mean of the `values` that `mask` selects, or 0 where it selects none."""
    return (values * mask).sum(axis) / jnp.maximum(mask.sum(axis), 1)
