import jax
import numpy as np
import pytest
import scipy.special

from crnet_jax.methods.instance_heatmap.config import (
    InstanceHeatmapLossConfig,
    InstanceHeatmapTargetConfig,
)
from crnet_jax.methods.instance_heatmap.loss import (
    compute_contrastive_loss,
    compute_quality_focal_loss,
)
from crnet_jax.methods.instance_heatmap.outputs import KeypointPrior, Linear
from tests.helpers.instance_heads import (
    INPUT_SHAPE,
    create_instance_method,
    create_random_outputs,
    stack_samples,
)

METHOD = create_instance_method()
LOSS_CONFIG = InstanceHeatmapLossConfig(absent_weight=0.5)


def create_targets(instance_counts, slot_count=4, loss_mask=None):
    rng = np.random.default_rng(0)
    config = InstanceHeatmapTargetConfig(relative_sigma=0.1, max_people=slot_count)
    keypoints = [rng.uniform([0, 0, -0.3], [95, 63, 1], (count, 5, 3)) for count in instance_counts]
    return stack_samples(
        METHOD.encode_targets(x, INPUT_SHAPE, loss_mask, config) for x in keypoints
    )


@jax.jit
def compute_metrics_and_gradients(outputs, targets):
    def compute_loss(outputs):
        metrics = METHOD.compute_loss(outputs, targets, LOSS_CONFIG)
        return metrics["loss"], metrics

    return jax.grad(compute_loss, has_aux=True)(outputs)[::-1]


def test_quality_focal_loss_matches_closed_form():
    scores, targets = np.array([[0.5, 0.3, 0.9, 0.2], [1, 0.3, 0, 0.6]], np.float32)
    cross_entropy = -targets * np.log(scores) - (1 - targets) * np.log(1 - scores)
    actual = compute_quality_focal_loss(scipy.special.logit(scores), targets)
    np.testing.assert_allclose(actual, (scores - targets) ** 2 * cross_entropy, atol=1e-6)


def test_contrastive_loss_counts_only_filled_slots():
    descriptors = np.array([[2, 0], [1, 0], [0, 3], [1, 0]], np.float32)
    loss = compute_contrastive_loss(descriptors, np.array([True, True, True, False]))
    assert loss == pytest.approx(2 * np.log(2), abs=1e-5)


def test_position_loss_matches_closed_form():
    # In cells, the keypoints are regressed at (8, 0) with a width of 4, and at (0, -16) with 1.
    bias = np.array([1, 0, 0, -2, 0, np.log(1 / 4)], np.float32)
    prior = KeypointPrior(None, Linear(np.zeros((1, 6), np.float32), bias), None)
    losses = prior.compute_position_losses(np.zeros(1), np.array([[11, 0], [0.75, -16]]))
    np.testing.assert_allclose(losses, [0.25 + 2 * np.log(2), 0.25], atol=1e-5)


def test_instance_loss_and_gradient_match_autodiff_of_each_instance():
    instance_counts = 2, 0, 1
    outputs, targets = create_random_outputs(METHOD, 3), create_targets(instance_counts)

    def compute_expected_loss(outputs):
        total = 0
        for image_index, instance_count in enumerate(instance_counts):
            image_outputs, image_targets = jax.tree.map(
                lambda x, index=image_index: x[index], (outputs, targets)
            )
            for slot in range(instance_count):
                points, sigmas, is_present = (x[slot] for x in image_targets.keypoints)
                squared_distances = np.square(np.mgrid[:16, :24][::-1] - points[..., None, None])
                gaussians = np.exp(-squared_distances.sum(axis=1) / (2 * sigmas[0] ** 2))
                cell = image_targets.descriptor_cells[slot]
                descriptor = image_outputs.descriptors[cell[1], cell[0]]
                losses = compute_quality_focal_loss(
                    image_outputs.instance_head.compute_logits(descriptor, cell),
                    gaussians * is_present[:, None, None],
                )
                weights = np.where(is_present, 1, 0.5) / (2 * np.pi * sigmas**2)
                total += losses.sum(axis=(1, 2)) @ weights
        return 3 * total / targets.keypoints.is_present.sum()

    def compute_actual_loss(outputs):
        return 3 * METHOD.compute_loss(outputs, targets, LOSS_CONFIG)["instance"]

    actual, expected = (
        jax.jit(jax.value_and_grad(function))(outputs)
        for function in (compute_actual_loss, compute_expected_loss)
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-3, 1e-4), actual, expected)


def test_masked_cells_and_empty_images_have_zero_gradient():
    loss_mask = np.ones((16, 24), bool)
    loss_mask[:, :10] = False
    outputs = create_random_outputs(METHOD, 2)
    metrics, gradients = compute_metrics_and_gradients(
        outputs, create_targets([0, 0], 4, loss_mask)
    )
    assert 0 < metrics["loss"] < np.inf and metrics["instance"] == metrics["contrastive"] == 0
    np.testing.assert_array_equal((gradients.logits != 0).all(axis=(0, 3)), loss_mask)
    assert not any(
        x.any() for x in jax.tree.leaves((gradients.descriptors, gradients.instance_head))
    )


def test_memory_does_not_hold_hidden_maps_of_every_slot():
    outputs, slot_count = create_random_outputs(METHOD, 2), 100
    program = compute_metrics_and_gradients.lower(outputs, create_targets([1, 2], slot_count))
    hidden_bytes_per_slot = outputs.instance_head.features.nbytes
    temporary_bytes = program.compile().memory_analysis().temp_size_in_bytes
    assert temporary_bytes < slot_count / 2 * hidden_bytes_per_slot
