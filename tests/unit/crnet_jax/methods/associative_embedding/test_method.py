"""The flip test, the multi-scale test and peak offsets, with analytic network outputs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from crnet_jax.inference.letterbox import compute_letterbox
from crnet_jax.io.images import warp_image
from crnet_jax.methods.base import create_method
from crnet_jax.models.interface import NetworkOutputs
from crnet_jax.structures.known_skeletons import create_skeleton_from_names
from crnet_jax.weights.model_zoo import PRETRAINED_MODELS
from tests.helpers.noisy_network import decode_outputs
from tests.helpers.support import create_tiny_config

HANDS = create_skeleton_from_names(["left_hand", "right_hand"])


def apply_centroid_network(images):
    """Return heatmaps of the centroids of two channels. The one with the larger x is left_hand."""
    _, height, width, _ = images.shape
    weights = images[..., :2] / images[..., :2].sum(axis=(1, 2), keepdims=True)
    grid = jnp.mgrid[:height, :width][::-1].astype(float)
    points = jnp.einsum("nhwk,chw->nkc", weights, grid)
    points = jnp.where(points[:, :1, :1] > points[:, 1:, :1], points, points[:, ::-1])

    def render_gaussians(stride):
        cells = jnp.mgrid[: height // stride, : width // stride][::-1].transpose(1, 2, 0)
        centers = (points[:, None, None] + 0.5) / stride - 0.5
        return jnp.exp(-0.5 * jnp.square(cells[:, :, None] - centers).sum(axis=-1))

    coarse = render_gaussians(4)
    return NetworkOutputs((coarse, render_gaussians(1)), jnp.zeros_like(coarse))


@functools.partial(jax.jit, static_argnames="config")
def predict_centroids(images, content_sizes, config):
    return create_method(config).predict(apply_centroid_network, images, content_sizes)


@pytest.mark.parametrize("shape", [(120, 161), (120, 160), (201, 150)])
@pytest.mark.parametrize("subpixel", ["dark", "refined"])
@pytest.mark.parametrize(
    ("flip", "scales", "tolerance"),
    [(False, (1,), 0.025), (True, (1,), 0.025), (True, (0.5, 1, 2), 0.3)],
)
def test_test_time_augmentation_preserves_positions(shape, subpixel, flip, scales, tolerance):
    keypoints = np.array([[100.3, 57.8], [40.6, 71.1]])
    grid = np.mgrid[: shape[0], : shape[1]][::-1].transpose(1, 2, 0)
    image = np.exp(-np.square(grid[:, :, None] - keypoints).sum(axis=-1) / 72).astype(np.float32)
    config = create_tiny_config(
        HANDS, 128, flip=flip, scales=scales, subpixel=subpixel, max_people=2
    )
    letterbox = compute_letterbox(shape, config)
    pixels = warp_image(image, letterbox.matrix, letterbox.shape)

    pose_arrays = predict_centroids(pixels[None], letterbox.content_size[None], config)

    poses = letterbox.to_poses(jax.tree.map(lambda x: x[0], pose_arrays))
    np.testing.assert_allclose(poses.keypoints, [keypoints], atol=tolerance)
    assert poses.scores[0] > 0.6


@pytest.mark.parametrize("name", ["higherhrnet-w32-coco", "hrnet-w32-coco"])
@pytest.mark.parametrize("flip", [False, True])
def test_peak_offset_cancels_bias_of_higherhrnet_targets(name, flip):
    """A network learns the mean of its targets: here, over keypoints spread around one point."""
    config = PRETRAINED_MODELS[name].config.with_decoder(flip=flip, subpixel="dark")
    keypoint = np.array([29.3, 34.6])
    input_size = 64
    jitter = (np.mgrid[:16, :16].reshape(2, -1).T - 7.5) / 4

    def flip_points(points, width):
        return points * [-1, 1] + [width - 1, 0]

    def compute_mean_target(point, stride):
        """HigherHRNet flips half of the samples on the heatmap's grid, then truncates to cells."""
        points = point + jitter
        width = input_size // stride
        flipped_cells = flip_points(flip_points(points, input_size) / stride, width)
        cells = np.floor([*points / stride, *flipped_cells])
        grid = np.mgrid[:width, :width][::-1].transpose(1, 2, 0)
        return np.exp(-np.square(grid[:, :, None] - cells).sum(axis=-1) / 8).mean(axis=-1)

    views = [keypoint, flip_points(keypoint, input_size)] if flip else [keypoint]
    heatmaps = []
    for stride in config.head.heatmap_strides:
        targets = np.stack([compute_mean_target(view, stride) for view in views])
        heatmaps.append(targets[..., None].repeat(17, axis=-1))
    outputs = NetworkOutputs(tuple(heatmaps), np.zeros_like(heatmaps[0]))
    input_shape = input_size, input_size
    poses = decode_outputs(outputs, np.float32(input_shape), input_shape, config)
    np.testing.assert_allclose(poses.keypoints[0, 0], keypoint, atol=0.2)
