"""Simulates the outputs of a trained HigherHRNet or HRNet for real annotations, with errors.

Keypoints are displaced, weak, missed, or swapped left for right. Heatmaps have false peaks and
background noise. Tags are noisy, blend between instances, and sometimes nearly coincide.

The reference AP in tests/slow/test_reference_decoder.py depends on the order of the random draws.
"""

import functools

import cv2
import jax
import jax.numpy as jnp
import numpy as np

from crnet_jax import geometry
from crnet_jax.methods.base import create_method
from crnet_jax.models.interface import NetworkOutputs
from crnet_jax.structures.known_skeletons import COCO

_FLIP_INDICES = list(COCO.mirror)
_KEYPOINT_COUNT = len(COCO)
_FALSE_PEAK_COUNT = 3


@functools.partial(jax.jit, static_argnames=("input_shape", "config"))
def decode_outputs(outputs, content_size, input_shape, config):
    """Return the poses that inference gives for one image, if the network returns `outputs`."""
    images = jnp.zeros((1, *input_shape, 3))
    poses = create_method(config).predict(lambda _: outputs, images, content_size[None])
    return jax.tree.map(lambda x: x[0], poses)


def simulate_outputs(image, letterbox, strides, seed=0):
    """Return heatmaps at `strides` and tags, each (2, H, W, 17): for the input and its flip."""
    rng = np.random.RandomState([image.id, seed])  # its stream is stable across NumPy releases
    labels = image.labelled_keypoints[(image.labelled_keypoints[..., 2] > 0).any(axis=1)]
    is_labelled = labels[..., 2] > 0
    instance_count = len(labels)
    shape = instance_count, _KEYPOINT_COUNT
    points = geometry.transform_points(letterbox.matrix, labels[..., :2].astype(float))
    labelled_points = np.where(is_labelled[..., None], points, np.nan)
    extents = np.nanmax(labelled_points, axis=1) - np.nanmin(labelled_points, axis=1)
    sizes = np.maximum(extents, 20).prod(axis=1) ** 0.5
    tolerances = 2 * np.array(COCO.sigmas) * 0.9 * sizes[:, None]

    centroids = np.nanmean(labelled_points, 1, keepdims=True)
    random_points = centroids + rng.randn(*shape, 2) * sizes[:, None, None] / 3
    points = np.where(is_labelled[..., None], points, random_points)
    points += rng.standard_t(3, (*shape, 2)) * 0.3 * tolerances[..., None]
    scores = np.select([labels[..., 2] == 2, is_labelled], [1, 0.5], 0.15) * rng.beta(4, 1.5, shape)
    scores *= np.where(rng.rand(*shape) < 0.07, 0.1, 1)
    swapped_scores = np.where(rng.rand(*shape) < 0.1, scores, 0) * rng.uniform(0.3, 1.1, shape)
    false_shape = _FALSE_PEAK_COUNT, _KEYPOINT_COUNT
    false_points = rng.rand(*false_shape, 2) * letterbox.shape[::-1]

    points = np.concatenate([points, points[:, _FLIP_INDICES], false_points])
    scores = np.concatenate([scores, swapped_scores, rng.exponential(0.06, false_shape)])
    blurs = 0.2 * np.concatenate([tolerances, tolerances, np.full(false_shape, 10)])
    instance_tags = 1.6 * rng.permutation(instance_count) + 0.5 * rng.randn(instance_count)
    false_tags = rng.uniform(-2, 1.6 * instance_count + 2, _FALSE_PEAK_COUNT)
    tags = np.concatenate([instance_tags, instance_tags, false_tags])

    views = []
    for is_flipped in (False, True):
        view_points = points + rng.randn(*points.shape) * 0.5 * blurs[..., None]
        peaks = [view_points, scores * rng.uniform(0.85, 1.15, scores.shape), blurs]
        if is_flipped:
            view_points[..., 0] = letterbox.shape[1] - 1 - view_points[..., 0]
            peaks = [values[:, _FLIP_INDICES] for values in peaks]
        view_tags = tags[:, None] + 0.2 * rng.randn(len(tags), 1)
        keypoint_tags = view_tags + 0.2 * rng.randn(len(tags), _KEYPOINT_COUNT)
        heatmaps = [_render_heatmaps(rng, letterbox.shape, stride, *peaks) for stride in strides]
        views.append([*heatmaps, _render_tags(rng, letterbox.shape, *peaks, keypoint_tags)])
    *heatmaps, tag_maps = (np.stack(pair).astype(np.float32) for pair in zip(*views, strict=True))
    return NetworkOutputs(tuple(heatmaps), tag_maps)


def _render_gaussians(shape, stride, points, sigmas):
    """Return (N, 17, H, W) Gaussians, at the mean position of HigherHRNet's training targets.

    Its training code truncates x / stride, and flips half of the samples on the heatmap's grid.
    """
    centers = points / stride - 0.5 - np.array([(1 - 1 / stride) / 2, 0])

    def compute_profiles(axis, length):
        distances = (np.arange(length // stride) - centers[..., [axis]]) * stride
        return np.exp(-0.5 * (distances / sigmas[..., None]) ** 2).astype(np.float32)

    height, width = shape
    return compute_profiles(1, height)[..., :, None] * compute_profiles(0, width)[..., None, :]


def _render_heatmaps(rng, shape, stride, points, scores, blurs):
    points = points + 0.4 * rng.randn(*points.shape)
    gaussians = _render_gaussians(shape, stride, points, np.hypot(2 * stride, blurs))
    maps = (gaussians * scores[..., None, None].astype(np.float32)).max(axis=0).transpose(1, 2, 0)
    gain = 1 + 0.04 * _sample_smooth_noise(rng, maps.shape)
    return maps * gain + 0.005 * _sample_smooth_noise(rng, maps.shape)


def _render_tags(rng, shape, points, scores, blurs, keypoint_tags):
    weights = _render_gaussians(shape, 4, points, np.hypot(8, blurs)) * scores[..., None, None]
    maps = (weights * keypoint_tags[..., None, None]).sum(axis=0) / (weights.sum(axis=0) + 1e-3)
    maps = maps.transpose(1, 2, 0)
    return maps + 0.1 * _sample_smooth_noise(rng, maps.shape)


def _sample_smooth_noise(rng, shape):
    """Return noise with a standard deviation of about 1, correlated over a few cells."""
    coarse = rng.randn(shape[0] // 2, shape[1] // 2, shape[2]).astype(np.float32)
    return 1.5 * cv2.resize(coarse, (shape[1], shape[0]))
