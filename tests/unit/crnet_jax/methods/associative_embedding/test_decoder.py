import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from crnet_jax.methods.associative_embedding.decoder import DecoderInputs, decode_poses
from crnet_jax.structures.known_skeletons import create_skeleton_from_names
from tests.helpers.support import create_tiny_config

INPUT_SHAPE = (96, 128)
decode_poses_jit = jax.jit(decode_poses, static_argnums=2)


def render_maps(keypoints, tags, peak_scores=1.0, shape=INPUT_SHAPE):
    """Return closed-form maps for `keypoints` (P, K, 2), with one of `tags` for each instance."""
    peak_scores = np.broadcast_to(peak_scores, keypoints.shape[:2])

    def render_gaussians(stride):
        grid = (np.mgrid[: shape[0] // stride, : shape[1] // stride][::-1] + 0.5) * stride - 0.5
        offsets = grid.transpose(1, 2, 0)[:, :, None, None] - keypoints
        return (peak_scores * np.exp(-(offsets**2).sum(-1) / (2 * stride**2))).astype(np.float32)

    coarse = render_gaussians(4)
    tag_maps = np.where(coarse.max(axis=2) > 1e-3, np.float32(tags)[coarse.argmax(axis=2)], -99)
    return DecoderInputs(coarse.max(axis=2), render_gaussians(1).max(axis=2), tag_maps[..., None])


def decode_maps(maps, content_size=None, **decoder_settings):
    """Return the filled slots."""
    if content_size is None:
        content_size = maps.refined.shape[:2]
    skeleton = create_skeleton_from_names("abcd"[: maps.coarse.shape[-1]])
    config = create_tiny_config(skeleton, **decoder_settings)
    poses = jax.device_get(decode_poses_jit(maps, np.float32(content_size), config))
    return jax.tree.map(lambda x: x[poses.scores > 0], poses)


def create_instance_grid(instance_count):
    """Return keypoints (instance_count, 3, 2), with the instances in rows of 8."""
    rows, columns = np.divmod(np.arange(instance_count), 8)
    origins = np.stack([8 + 14 * columns, 8 + 16 * rows], axis=-1)
    return origins[:, None] + np.array([[0.3, 0.4], [3.2, 1.7], [1.1, 5.8]])


@pytest.mark.parametrize(
    ("subpixel", "tolerance"), [("none", 2), ("quarter", 1), ("dark", 0.05), ("refined", 0.05)]
)
@given(x=st.floats(4, 123), y=st.floats(4, 91))
def test_subpixel_error_is_within_bound(subpixel, tolerance, x, y):
    poses = decode_maps(render_maps(np.array([[[x, y]]]), [0]), subpixel=subpixel)
    assert poses.keypoints.shape == (1, 1, 2)
    np.testing.assert_allclose(poses.keypoints[0, 0], [x, y], atol=tolerance + 1e-3)


@pytest.mark.parametrize("shape", [(192, 256), (256, 192)])
@pytest.mark.parametrize(
    "settings", [{"subpixel": "dark"}, {"subpixel": "refined"}, {"peaks_from": "refined"}]
)
def test_keypoints_in_image_corners_are_decoded(shape, settings):
    right, bottom = shape[1] - 1.2, shape[0] - 0.7
    keypoints = np.array([[[0.2, -0.3], [right, 0.6], [1.4, bottom], [right, bottom]]])
    poses = decode_maps(render_maps(keypoints, [0], shape=shape), **settings)
    np.testing.assert_allclose(poses.keypoints, keypoints, atol=0.05)


def test_peaks_from_refined_ignores_coarse_heatmaps():
    keypoints = create_instance_grid(1)
    maps = render_maps(keypoints, [0])
    poses = decode_maps(maps._replace(coarse=np.zeros_like(maps.coarse)), peaks_from="refined")
    np.testing.assert_allclose(poses.keypoints, keypoints, atol=0.05)


@given(st.integers(1, 30), st.integers(0, 1000))
def test_instances_are_grouped_by_tag_and_sorted_by_score(instance_count, seed):
    rng = np.random.default_rng(seed)
    peak_scores = np.linspace(1, 0.4, instance_count)[:, None]
    keypoints = create_instance_grid(30)[rng.permutation(30)[:instance_count]]
    maps = render_maps(keypoints, 300 + 1.5 * rng.permutation(instance_count), peak_scores)
    tag_noise = rng.uniform(-0.2, 0.2, maps.tags.shape).astype(np.float32)

    poses = decode_maps(maps._replace(tags=maps.tags + tag_noise))

    assert (np.diff(poses.scores) <= 0).all()
    assert len(poses.scores) == instance_count
    distances = np.abs(poses.keypoints[:, None] - keypoints).max(axis=(2, 3))
    assert distances.min(axis=0).max() < 0.05


@pytest.mark.parametrize("max_people", [30, 40])
def test_max_people_keeps_highest_scores(max_people):
    keypoints = create_instance_grid(40).round()
    maps = render_maps(keypoints, 3 * np.arange(40), np.linspace(1, 0.3, 40)[:, None])
    poses = decode_maps(maps, max_people=max_people, peaks_from="refined")
    np.testing.assert_allclose(poses.keypoints, keypoints[:max_people], atol=0.05)


def test_instances_with_equal_tags_are_not_merged():
    assert len(decode_maps(render_maps(create_instance_grid(2), [5, 5])).scores) == 2


def test_keypoint_below_threshold_is_recovered_by_tag_but_not_scored():
    keypoints = create_instance_grid(2)
    poses = decode_maps(render_maps(keypoints, [0, 4], np.array([[1, 1, 1], [1, 1, 0.05]])))
    np.testing.assert_allclose(poses.keypoints, keypoints, atol=0.05)
    assert poses.scores[1] == pytest.approx(poses.keypoint_scores[1, :2].sum() / 3)


def test_zero_maps_and_padding_give_no_poses():
    maps = render_maps(create_instance_grid(1), [0])
    assert len(decode_maps(jax.tree.map(np.zeros_like, maps)).scores) == 0
    assert len(decode_maps(maps, content_size=(96, 64)).scores) == 0


def test_random_maps_give_finite_poses():
    rng = np.random.default_rng(0)
    maps = render_maps(create_instance_grid(1), [0])
    random_maps = jax.tree.map(lambda x: rng.standard_normal(x.shape, np.float32), maps)
    poses = decode_maps(random_maps, subpixel="dark")
    assert len(poses.scores) == 30
    assert np.isfinite(poses.keypoints).all()
