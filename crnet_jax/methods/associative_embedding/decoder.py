"""Decodes one image's maps: peak detection, grouping, recovery, then sub-pixel refinement."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from crnet_jax import geometry
from crnet_jax.config import HEATMAP_STRIDE
from crnet_jax.methods import subpixel
from crnet_jax.methods.associative_embedding.config import AssociativeEmbeddingConfig
from crnet_jax.methods.associative_embedding.grouping import (
    group_keypoints,
    recover_missed_keypoints,
)
from crnet_jax.methods.peaks import create_content_mask, find_peaks
from crnet_jax.models.interface import PoseArrays


class DecoderInputs(NamedTuple):
    """The maps of one image. S is the head's `peak_stride`."""

    coarse: jax.Array  # (H/S, W/S, K)
    refined: jax.Array | None  # (H, W, K)
    tags: jax.Array  # (H/4, W/4, K, T); T is 2 with the flip test, else 1


def decode_poses(
    maps: DecoderInputs, content_size: jax.Array, config: AssociativeEmbeddingConfig
) -> PoseArrays:
    """Return `decoder.max_people` slots, in input pixels.

    Args:
        maps: the heatmaps and tags of one image.
        content_size: (2,): the height and width of the centered image, without its padding.
        config: the model's config.
    """
    decoder = config.decoder
    height, width, keypoint_count, _ = maps.tags.shape
    heatmaps = maps.coarse
    if decoder.peaks_from == "refined":
        assert maps.refined is not None
        heatmaps = _apply_max_pool(maps.refined, HEATMAP_STRIDE)

    # Keypoints are detected and grouped on the tags' grid.
    cell_scores = _apply_max_pool(heatmaps, len(heatmaps) // height).transpose(2, 0, 1)
    is_content = create_content_mask((height, width), content_size)
    masked_scores = jnp.where(is_content, cell_scores, -jnp.inf)
    tags = maps.tags.transpose(3, 2, 0, 1) / decoder.tag_threshold

    peak_scores, peak_cells = find_peaks(masked_scores, decoder.max_people)
    keypoint_indices = jnp.arange(keypoint_count)
    peak_rows, peak_columns = jnp.divmod(peak_cells, width)
    peak_tags = tags[:, keypoint_indices[:, None], peak_rows, peak_columns].transpose(1, 2, 0)
    instances = group_keypoints(
        peak_scores,
        peak_cells,
        peak_tags,
        config.skeleton.grouping_order,
        decoder.threshold,
        decoder.max_people,
    )

    rows, columns = jnp.divmod(recover_missed_keypoints(instances, masked_scores, tags), width)
    peaks = _refine_positions(heatmaps, maps.refined, jnp.stack([columns, rows], axis=-1), config)
    return PoseArrays(
        keypoints=peaks + jnp.array(config.peak_offset) * decoder.max_scale,
        keypoint_scores=jnp.clip(cell_scores[keypoint_indices, rows, columns], 0, 1),
        # Recovered keypoints add nothing, so that a partial pose ranks below a complete one.
        scores=jnp.minimum(instances.score_sums / keypoint_count, 1),
    )


def _apply_max_pool(heatmaps: jax.Array, size: int) -> jax.Array:
    """Pool `heatmaps` (H, W, K) in non-overlapping windows, to (H / size, W / size, K)."""
    rows = functools.reduce(jnp.maximum, (heatmaps[start::size] for start in range(size)))
    return functools.reduce(jnp.maximum, (rows[:, start::size] for start in range(size)))


def _refine_positions(
    heatmaps: jax.Array,
    refined: jax.Array | None,
    cells: jax.Array,
    config: AssociativeEmbeddingConfig,
) -> jax.Array:
    """Convert stride-4 `cells` (P, K, 2) to input pixels. `heatmaps` are at `peak_stride`."""
    refinement, stride = config.decoder.subpixel, config.head.peak_stride

    def refine_position(heatmap: jax.Array, cell: jax.Array) -> jax.Array:
        if refinement == "refined":
            return subpixel.locate_in_refined_map(heatmap, cell)
        peak = subpixel.find_local_maximum(heatmap, cell, HEATMAP_STRIDE // stride)
        return geometry.to_pixels(subpixel.REFINEMENTS[refinement](heatmap, peak), stride)

    source = refined if refinement == "refined" else heatmaps
    assert source is not None
    return jax.vmap(jax.vmap(refine_position, (2, 0)), (None, 0))(source, cells)
