"""Decodes a batch: center detection, each center's keypoints, then pose NMS."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from crnet_jax import geometry
from crnet_jax.config import HEATMAP_STRIDE
from crnet_jax.methods import subpixel
from crnet_jax.methods.instance_heatmap.config import InstanceHeatmapConfig
from crnet_jax.methods.instance_heatmap.outputs import InstanceHeatmaps
from crnet_jax.methods.instance_heatmap.suppression import select_distinct_poses
from crnet_jax.methods.peaks import create_content_mask, find_peaks
from crnet_jax.models.interface import PoseArrays

_SPARE_CANDIDATE_COUNT = 4  # so that a duplicate center does not take another instance's slot


def decode_poses(
    outputs: InstanceHeatmaps, content_sizes: jax.Array, config: InstanceHeatmapConfig
) -> PoseArrays:
    """Implement `PoseMethod.decode`, with `decoder.max_people` slots."""
    center_scores, cells = jax.vmap(partial(_find_centers, config=config))(outputs, content_sizes)
    locate_keypoints = partial(jax.vmap(partial(_locate_keypoints, config=config)), outputs)
    filled_slot_count = (center_scores > 0).sum(axis=1).max()
    positions, peaks = _map_slots(
        partial(locate_keypoints, content_sizes), cells, filled_slot_count
    )
    keypoint_scores = peaks * center_scores[..., None]
    if config.decoder.geometric_mean_scores:
        keypoint_scores = jnp.sqrt(keypoint_scores)
    candidates = PoseArrays(
        keypoints=geometry.to_pixels(positions, HEATMAP_STRIDE) + jnp.array(config.peak_offset),
        keypoint_scores=keypoint_scores,
        scores=keypoint_scores.mean(axis=-1),
    )
    select_poses = partial(
        select_distinct_poses,
        sigmas=config.skeleton.sigmas,
        threshold=config.decoder.nms_threshold,
        slot_count=config.decoder.max_people,
    )
    return jax.vmap(select_poses)(candidates)


def _find_centers(
    outputs: InstanceHeatmaps, content_size: jax.Array, config: InstanceHeatmapConfig
) -> tuple[jax.Array, jax.Array]:
    """Return the descending scores (M,), 0 in unused slots, and the cells (M, 2) of the centers."""
    heatmaps = _prepare_heatmaps(outputs.get_center_heatmap()[None], config)
    scores, flat_cells = find_peaks(
        _mask_padding(heatmaps, content_size), config.decoder.max_people + _SPARE_CANDIDATE_COUNT
    )
    scores = jnp.where(scores > config.decoder.threshold, scores, 0)
    return scores[0], _to_cells(flat_cells[0], heatmaps.shape[-1])


def _locate_keypoints(
    outputs: InstanceHeatmaps,
    content_size: jax.Array,
    center_cell: jax.Array,
    config: InstanceHeatmapConfig,
) -> tuple[jax.Array, jax.Array]:
    """Return the positions (K, 2) in cells and the peak values (K,) of one instance."""
    heatmaps = _prepare_heatmaps(outputs.predict_instance(center_cell), config)
    scores = _mask_padding(heatmaps, content_size)
    # A maximum is vectorized on the CPU and an argmax is not, so the latter reads only one row.
    row_maxima = scores.max(axis=2)
    rows = row_maxima.argmax(axis=1)
    columns = scores[jnp.arange(len(scores)), rows].argmax(axis=1)
    refine_positions = jax.vmap(subpixel.REFINEMENTS[config.decoder.subpixel])
    positions = refine_positions(heatmaps, jnp.stack([columns, rows], axis=-1))
    return positions.astype(jnp.float32), row_maxima.max(axis=1)


def _map_slots(
    function: Callable[[jax.Array], Any], cells: jax.Array, filled_slot_count: jax.Array
) -> Any:
    """Apply `function` to the cells (N, 2) of each slot, and stack its results as (N, M, ...).

    On JAX's platforms, a loop visits only the first `filled_slot_count` slots, and holds one
    instance per image in memory. Elsewhere, as in ONNX, all slots are computed at once.
    """
    map_all_slots = jax.vmap(function, in_axes=1, out_axes=1)

    def map_filled_slots(cells: jax.Array) -> Any:
        def set_slot(slot: jax.Array, results: Any) -> Any:
            values = function(cells[:, slot])
            return jax.tree.map(lambda x, value: x.at[:, slot].set(value), results, values)

        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(map_all_slots, cells))
        return jax.lax.fori_loop(0, filled_slot_count, set_slot, zeros)

    loops = dict.fromkeys(["cpu", "cuda", "rocm", "tpu"], map_filled_slots)
    return jax.lax.platform_dependent(cells, default=map_all_slots, **loops)


def _prepare_heatmaps(heatmaps: jax.Array, config: InstanceHeatmapConfig) -> jax.Array:
    """Return `heatmaps` (K, H, W), averaged with their 3x3 box blur if `decoder.smooth` is set."""
    if not config.decoder.smooth:
        return heatmaps
    padded = jnp.pad(heatmaps, [(0, 0), (1, 1), (1, 1)])
    rows = padded[:, :-2] + padded[:, 1:-1] + padded[:, 2:]
    return (heatmaps + (rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:]) / 9) / 2


def _mask_padding(heatmaps: jax.Array, content_size: jax.Array) -> jax.Array:
    _, height, width = heatmaps.shape
    return jnp.where(create_content_mask((height, width), content_size), heatmaps, -jnp.inf)


def _to_cells(flat_cells: jax.Array, width: int) -> jax.Array:
    rows, columns = jnp.divmod(flat_cells, width)
    return jnp.stack([columns, rows], axis=-1)
