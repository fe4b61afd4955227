"""The top-down head whose heatmaps are distributions."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from crnet_jax.io.model_io import Model
from crnet_jax.methods.base import create_method
from crnet_jax.methods.topdown_heatmap.config import TopDownHeatmapLossConfig
from crnet_jax.models.network import build_network
from crnet_jax.structures.skeleton import derive_skeleton
from crnet_jax.weights.warm_start import transfer_weights
from experiments.api.initialization import create_random_weights
from tests.helpers.support import create_tiny_top_down_config

PLAIN_CONFIG = create_tiny_top_down_config(derive_skeleton(["nose", "tail"]), input_size=128)
CONFIG = replace(PLAIN_CONFIG, head=replace(PLAIN_CONFIG.head, spatial_softmax=True))
SHAPE = CONFIG.preprocessing.input_shape


def test_loss_is_kl_divergence_of_labelled_keypoints():
    method = create_method(CONFIG)

    def encode_batch(keypoints):
        targets = method.encode_targets(np.array([keypoints]), SHAPE, None, None)
        outputs = method.render_targets(targets, SHAPE)
        return jax.tree.map(lambda x: x[None], (outputs, targets))

    def compute_loss(outputs):
        return method.compute_loss(outputs, targets, TopDownHeatmapLossConfig())["loss"]

    _, targets = encode_batch([[45.5, 61.5, 2], [0, 0, 0]])
    outputs, _ = encode_batch([[47.0, 61.5, 2], [10, 10, 2]])
    loss, gradients = jax.value_and_grad(compute_loss)(outputs)
    # Between two Gaussians with one sigma, it is half the squared distance in sigmas.
    divergence = 0.5 * (1.5 / 4 / CONFIG.heatmaps.sigma) ** 2
    assert loss == pytest.approx(divergence / 2, abs=2e-3)  # the mean of two keypoints
    assert np.isfinite(gradients.heatmaps[0]).all()
    assert not gradients.heatmaps[0][..., 1].any()


def test_each_heatmap_has_mass_of_target_gaussian():
    images = np.random.default_rng(0).standard_normal((2, *SHAPE, 3), np.float32)
    variables = create_random_weights(CONFIG, seed=0).variables
    [heatmaps] = jax.jit(build_network(CONFIG).apply)(variables, images).heatmaps
    expected = 2 * np.pi * CONFIG.heatmaps.sigma**2
    np.testing.assert_allclose(heatmaps.sum(axis=(1, 2)), expected, rtol=1e-5)


def test_warm_start_replaces_output_layer_of_other_kind():
    source = Model(PLAIN_CONFIG, create_random_weights(PLAIN_CONFIG, seed=0).variables)
    assert transfer_weights(source, CONFIG, seed=0).reinitialized == ["stride-4 head"]
