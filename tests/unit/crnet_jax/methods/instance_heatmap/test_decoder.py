import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from crnet_jax.methods.instance_heatmap.config import InstanceHeatmapTargetConfig
from input_pipeline.oracle import decode_targets
from tests.helpers.instance_heads import INPUT_SHAPE, create_instance_method, create_random_outputs

CONTENT_SIZE = np.array(INPUT_SHAPE, np.float32)
METHOD = create_instance_method(max_people=3)


def decode_keypoints(keypoints, content_size=CONTENT_SIZE):
    config = InstanceHeatmapTargetConfig(max_people=4)
    targets = METHOD.encode_targets(keypoints, INPUT_SHAPE, None, config)
    return jax.device_get(decode_targets(METHOD, targets, INPUT_SHAPE, content_size))


def create_instances(centers, seed=0):
    """Return labelled keypoints (N, 5, 3) within 10 pixels of `centers`, which are their means."""
    offsets = np.random.default_rng(seed).uniform(-5, 5, (len(centers), 5, 2))
    points = np.reshape(centers, (-1, 1, 2)) + offsets - offsets.mean(axis=1, keepdims=True)
    return np.dstack([points, np.ones((len(centers), 5))])


@given(st.integers(0, 3), st.integers(0, 1000))
def test_targets_decode_to_their_keypoints(instance_count, seed):
    rng = np.random.default_rng(seed)
    centers = np.array([[20, 20], [45, 40], [75, 25]]) + rng.uniform(-4, 4, (3, 2))
    keypoints = create_instances(centers[:instance_count], seed)
    keypoints[:, 4, 2] = 0
    poses = decode_keypoints(keypoints)
    assert (poses.scores > 0).sum() == instance_count
    assert (np.diff(poses.scores) <= 0).all()
    order = poses.keypoints[:instance_count, 0, 0].argsort()
    expected = keypoints[keypoints[:, 0, 0].argsort()]
    np.testing.assert_allclose(poses.keypoints[order, :4], expected[:, :4, :2], atol=0.1)
    assert (poses.keypoint_scores[order, :4] > 0.5).all()
    assert not poses.keypoint_scores[:, 4].any()


def test_instances_that_share_a_keypoint_position_both_get_it():
    keypoints = create_instances([[30, 30], [60, 30]])
    keypoints[:, 0, :2] = 45.3, 30.6
    poses = decode_keypoints(keypoints)
    np.testing.assert_allclose(poses.keypoints[:2, 0], keypoints[:, 0, :2], atol=0.1)


def test_center_in_padding_is_ignored():
    poses = decode_keypoints(create_instances([[10, 30], [48, 30]]), np.array([64, 32], np.float32))
    assert (poses.scores > 0).sum() == 1
    assert poses.keypoints[0, :, 0].mean() == pytest.approx(48, abs=0.1)


def test_flip_test_is_equivariant():
    """Exchanging the two views mirrors the poses, and exchanges left and right."""
    views = create_random_outputs(METHOD, 2, seed=0), create_random_outputs(METHOD, 2, seed=1)
    content_sizes = np.stack([CONTENT_SIZE] * 2)
    decode_views = jax.jit(
        lambda *views: METHOD.decode(METHOD.merge_flipped(*views), content_sizes)
    )
    poses, flipped_poses = decode_views(*views), decode_views(*views[::-1])
    assert (poses.scores > 0).all()
    mirror = np.array(METHOD.config.skeleton.mirror)
    unflipped = flipped_poses.keypoints[:, :, mirror] * np.array([-1, 1]) + np.array([95, 0])
    np.testing.assert_allclose(poses.keypoints, unflipped, atol=1e-2)
    np.testing.assert_allclose(poses.scores, flipped_poses.scores, atol=1e-6)


def test_geometric_mean_scores_are_square_roots_of_products():
    outputs = create_random_outputs(METHOD, 1)
    products, means = (
        jax.jit(create_instance_method(max_people=1, geometric_mean_scores=is_geometric).decode)(
            outputs, CONTENT_SIZE[None]
        ).keypoint_scores
        for is_geometric in (False, True)
    )
    assert ((products > 0) & (products < 1)).all()
    np.testing.assert_allclose(means**2, products, rtol=1e-5)


def test_memory_does_not_hold_hidden_maps_of_every_slot():
    method = create_instance_method(max_people=100)
    outputs = create_random_outputs(method, 1)
    program = jax.jit(method.decode).lower(outputs, CONTENT_SIZE[None]).compile()
    hidden_bytes_per_slot = outputs.instance_head.features.nbytes
    assert program.memory_analysis().temp_size_in_bytes < 100 / 4 * hidden_bytes_per_slot
