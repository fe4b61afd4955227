"""Sub-pixel refinement of heatmap peaks: the methods of Table 5 of the CRNet paper.

A `heatmap` is the (H, W) map of one keypoint. Cells and positions are (2,) arrays of x and y.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from crnet_jax.config import HEATMAP_STRIDE

_REFINED_SEARCH_MARGIN = 2  # in pixels, on each side of the coarse cell
_BLUR_RADIUS = 5  # in cells
_BLURRED_VALUE_RANGE = 1e-3, 50


def refine_quarter_offset(heatmap: jax.Array, cell: jax.Array) -> jax.Array:
    """Return `cell`, shifted by 0.25 on each axis toward its higher neighbor in `heatmap`."""
    last_cell = jnp.array(heatmap.shape[::-1]) - 1
    x, y = cell
    left, up = jnp.maximum(cell - 1, 0)
    right, down = jnp.minimum(cell + 1, last_cell)
    gradient = jnp.stack([heatmap[y, right] - heatmap[y, left], heatmap[down, x] - heatmap[up, x]])
    return cell + 0.25 * jnp.sign(gradient)


def refine_dark(heatmap: jax.Array, cell: jax.Array) -> jax.Array:
    """Return the position of the peak at `cell`, in cells, with DARK (Zhang et al., 2020).

    The position is the maximum of a quadratic fitted to the logarithm of the smoothed `heatmap`.
    If the fit has no maximum within one cell, the result is that of `refine_quarter_offset`.
    """
    # Within two cells of the border, the fit uses unsmoothed values at the nearest interior cell.
    raw_patch, corner = _extract_patch(heatmap, cell - 1, 3)
    wide_patch, wide_corner = _extract_patch(heatmap, cell - 2, 5)
    smoothed = wide_patch[:-2] + 2 * wide_patch[1:-1] + wide_patch[2:]
    smoothed = smoothed[:, :-2] + 2 * smoothed[:, 1:-1] + smoothed[:, 2:]
    patch = jnp.where((wide_corner == cell - 2).all(), smoothed, raw_patch)
    log_patch = jnp.log(jnp.maximum(patch, 1e-10))

    dx = (log_patch[1, 2] - log_patch[1, 0]) / 2
    dy = (log_patch[2, 1] - log_patch[0, 1]) / 2
    dxx = log_patch[1, 2] - 2 * log_patch[1, 1] + log_patch[1, 0]
    dyy = log_patch[2, 1] - 2 * log_patch[1, 1] + log_patch[0, 1]
    dxy = (log_patch[2, 2] - log_patch[2, 0] - log_patch[0, 2] + log_patch[0, 0]) / 4
    determinant = dxx * dyy - dxy**2
    position = corner + 1 - jnp.stack([dyy * dx - dxy * dy, dxx * dy - dxy * dx]) / determinant
    # A recovered keypoint may be on a slope or another instance's peak, where the fit is invalid.
    is_valid = (dxx < 0) & (determinant > 0) & (jnp.abs(position - cell) <= 1).all()
    return jnp.where(is_valid, position, refine_quarter_offset(heatmap, cell))


def refine_blurred_dark(heatmap: jax.Array, cell: jax.Array, sigma: float) -> jax.Array:
    """Return the position of the peak at `cell`, in cells, with DARK as UDP and ViTPose apply it.

    That is one Newton step on the logarithm of `heatmap`, after an 11x11 Gaussian blur with the
    standard deviation `sigma`. The step is limited to the blur's radius.
    """
    height, width = heatmap.shape
    row_weights = jnp.asarray(_create_blur_matrix(height, sigma))
    column_weights = jnp.asarray(_create_blur_matrix(width, sigma))
    patch = jnp.einsum(
        "yh,hw,xw->yx",
        jax.lax.dynamic_slice_in_dim(row_weights, cell[1], 3),
        heatmap,
        jax.lax.dynamic_slice_in_dim(column_weights, cell[0], 3),
        precision=jax.lax.Precision.HIGHEST,
    )
    log_patch = jnp.log(patch.clip(*_BLURRED_VALUE_RANGE))

    dx = (log_patch[1, 2] - log_patch[1, 0]) / 2
    dy = (log_patch[2, 1] - log_patch[0, 1]) / 2
    dxx = log_patch[1, 2] - 2 * log_patch[1, 1] + log_patch[1, 0]
    dyy = log_patch[2, 1] - 2 * log_patch[1, 1] + log_patch[0, 1]
    dxy = (log_patch[2, 2] - 2 * log_patch[1, 1] + log_patch[0, 0] - dxx - dyy) / 2
    determinant = dxx * dyy - dxy**2
    step = jnp.stack([dyy * dx - dxy * dy, dxx * dy - dxy * dx]) / determinant
    return cell - jnp.where(determinant == 0, 0, step.clip(-_BLUR_RADIUS, _BLUR_RADIUS))


def _create_blur_matrix(size: int, sigma: float) -> np.ndarray:
    """Return the matrix (size + 2, size) that blurs one axis, and repeats its two outer cells."""
    import scipy.ndimage

    identity = np.eye(size, dtype=np.float32)
    matrix = scipy.ndimage.gaussian_filter1d(identity, sigma, axis=0, radius=_BLUR_RADIUS)
    return np.pad(matrix, [(1, 1), (0, 0)], mode="edge")


REFINEMENTS: dict[str, Callable[[jax.Array, jax.Array], jax.Array]] = {
    "none": lambda _, cell: cell,
    "quarter": refine_quarter_offset,
    "dark": refine_dark,
}
"""For each value of `decoder.subpixel`, a function from a heatmap and a cell to a position."""


def locate_in_refined_map(refined_heatmap: jax.Array, coarse_cell: jax.Array) -> jax.Array:
    """Return the peak of the stride-1 `refined_heatmap` near a stride-4 cell, in pixels."""
    peak = find_local_maximum(refined_heatmap, coarse_cell, HEATMAP_STRIDE, _REFINED_SEARCH_MARGIN)
    return refine_dark(refined_heatmap, peak)


def find_local_maximum(
    heatmap: jax.Array, coarse_cell: jax.Array, stride: int, margin: int = 0
) -> jax.Array:
    """Return the cell with the highest value in the region that a coarser cell covers.

    Args:
        heatmap: (H, W).
        coarse_cell: (2,): x and y on a grid with `stride` cells of `heatmap` per cell.
        stride: the size of `coarse_cell`, in cells of `heatmap`.
        margin: the number of cells of `heatmap` by which to extend the region on each side.
    """
    size = stride + 2 * margin
    patch, corner = _extract_patch(heatmap, stride * coarse_cell - margin, size)
    row, column = jnp.divmod(patch.argmax(), size)
    return corner + jnp.stack([column, row])


def _extract_patch(heatmap: jax.Array, corner: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    """Return a (size, size) patch and its top-left `corner`, clamped so that the patch fits."""
    corner = jnp.clip(corner, 0, jnp.array(heatmap.shape[::-1]) - size)
    return jax.lax.dynamic_slice(heatmap, (corner[1], corner[0]), (size, size)), corner
