import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment

from crnet_jax.methods.associative_embedding.grouping import group_keypoints

group_keypoints_jit = jax.jit(group_keypoints, static_argnums=(3, 4, 5))


def test_duplicate_peak_does_not_split_instance():
    """The tag of the low-scoring duplicate is slightly nearer to those of the later keypoints."""
    scores = np.float32([[0.9, 0.2], [0.9, -np.inf], [0.9, -np.inf]])
    tags = np.float32([[[0.0], [0.2]], [[0.2], [0]], [[0.2], [0]]])
    instances = group_keypoints_jit(scores, np.tile(np.arange(2), (3, 1)), tags, (0, 1, 2), 0.1, 2)
    assert instances.cells.tolist() == [[0, 0, 0], [1, -1, -1]]


@given(st.integers(0, 1000))
def test_matching_minimizes_squared_tag_distance(seed):
    """All pairs are within half of the threshold, so their rounded distances are equal."""
    tags = np.random.default_rng(seed).uniform(0, 0.49, (2, 6, 1)).astype(np.float32)
    cells = np.tile(np.arange(6), (2, 1))
    instances = group_keypoints_jit(np.ones((2, 6), np.float32), cells, tags, (0, 1), 0.1, 6)

    squared_distances = (tags[0] - tags[1].T) ** 2
    first_cells, second_cells = np.asarray(instances.cells).T
    assert sorted(second_cells) == list(range(6))
    expected = squared_distances[linear_sum_assignment(squared_distances)].sum()
    assert squared_distances[first_cells, second_cells].sum() == pytest.approx(expected, abs=1e-4)
