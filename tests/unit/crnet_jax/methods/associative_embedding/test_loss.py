import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from crnet_jax.methods.associative_embedding.loss import compute_heatmap_loss, compute_tag_metrics
from crnet_jax.methods.gaussians import create_gaussian_patches


@pytest.mark.parametrize("size", [16, 64])
def test_missed_keypoint_has_equal_loss_at_both_strides(size):
    """The squares of a Gaussian with a peak of 1 and a sigma of 1 sum to pi."""
    patches = create_gaussian_patches(np.array([[[4.3, 5.6]]]), np.ones((1, 1)), 1)
    heatmaps = np.zeros((size, size, 1))
    mask = np.ones((16, 16), bool)
    assert compute_heatmap_loss(heatmaps, patches, mask) == pytest.approx(np.pi / 16**2, rel=1e-3)
    mask[:10, :10] = False
    assert compute_heatmap_loss(heatmaps, patches, mask) == 0


@given(st.integers(0, 5), st.integers(0, 1000))
def test_tag_metrics_match_loop_implementation(instance_count, seed):
    rng = np.random.default_rng(seed)
    tags = rng.normal(300, 1, (4, 5, 3)).astype(np.float32)
    cells = np.where(rng.random((5, 3)) < 0.7, rng.integers(0, 20, (5, 3)), -1)
    cells[instance_count:] = -1

    means, variances = [], []
    for instance_cells in cells:
        instance_tags = [
            float(tags[cell // 5, cell % 5, keypoint_index])
            for keypoint_index, cell in enumerate(instance_cells)
            if cell >= 0
        ]
        if instance_tags:
            means.append(np.mean(instance_tags))
            variances.append(np.var(instance_tags))
    distances = np.array([abs(a - b) for a, b in itertools.combinations(means, 2)])
    pull = np.mean(variances) if variances else 0
    push = 0.5 * np.mean(np.exp(-(distances**2))) if len(distances) else 0
    np.testing.assert_allclose(
        compute_tag_metrics(tags, cells, 0.7),
        [pull, push, len(distances), (distances > 0.7).sum()],
        atol=1e-4,
    )
