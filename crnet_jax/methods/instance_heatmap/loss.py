"""The losses of a batch: on the whole-image heatmaps, the instance heatmaps and the descriptors."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import optax

from crnet_jax.methods.instance_heatmap.config import InstanceHeatmapLossConfig
from crnet_jax.methods.instance_heatmap.outputs import (
    InstanceHead,
    InstanceHeatmapOutputs,
    KeypointPrior,
)
from crnet_jax.methods.instance_heatmap.targets import Gaussians, InstanceHeatmapTargets
from crnet_jax.models.interface import Metrics

_TEMPERATURE = 0.05

type _HeadInputs = tuple[InstanceHead, jax.Array]  # with the descriptors (N, P, C)


def compute_losses(
    outputs: InstanceHeatmapOutputs,
    targets: InstanceHeatmapTargets,
    config: InstanceHeatmapLossConfig,
) -> Metrics:
    """Return `loss` and its terms. Each heatmap term is relative to the sum of its targets."""
    whole_image_targets = jax.vmap(InstanceHeatmapTargets.render_whole_image)(targets)
    cell_losses = compute_quality_focal_loss(outputs.logits, whole_image_targets)
    channel_losses = (cell_losses * targets.loss_mask[..., None]).sum(axis=(0, 1, 2))

    descriptors = jax.vmap(InstanceHeatmapOutputs.get_descriptors)(
        outputs, targets.descriptor_cells
    )
    instance_loss = _sum_slot_losses((outputs.instance_head, descriptors), targets, config)
    is_filled = jnp.asarray(targets.centers.is_present)
    contrastive_losses = jax.vmap(compute_contrastive_loss)(descriptors, is_filled)
    metrics = {
        "heatmap": channel_losses[:-1].sum() / _compute_mass(targets.keypoints),
        "center": channel_losses[-1] / _compute_mass(targets.centers),
        "instance": instance_loss / jnp.maximum(targets.keypoints.is_present.sum(), 1),
        "contrastive": contrastive_losses.sum() / jnp.maximum(is_filled.sum(), 1),
    }
    loss = (
        metrics["heatmap"]
        + config.center_weight * metrics["center"]
        + config.instance_weight * metrics["instance"]
        + config.contrastive_weight * metrics["contrastive"]
    )
    if (prior := outputs.instance_head.prior) is not None:
        metrics["position"] = _compute_position_loss(prior, descriptors, targets)
        loss += config.position_weight * metrics["position"]
    return {"loss": loss, **metrics}


def compute_quality_focal_loss(logits: jax.Array, targets: jax.Array) -> jax.Array:
    """Return the element-wise loss of Li et al. (2020), for `targets` in [0, 1].

    CenterNet's focal loss, which CID uses, needs each peak on a cell. This one is 0 at any target
    value, so the heatmaps keep sub-pixel positions.
    """
    cross_entropy = optax.sigmoid_binary_cross_entropy(logits, targets)
    return jnp.square(jax.nn.sigmoid(logits) - targets) * cross_entropy


def compute_contrastive_loss(descriptors: jax.Array, is_filled: jax.Array) -> jax.Array:
    """Return the summed InfoNCE loss of one image's `descriptors` (P, C), where `is_filled` (P,).

    Each descriptor is its own positive, and the other instances' are its negatives.
    """
    unit_vectors = descriptors * jax.lax.rsqrt(
        jnp.square(descriptors).sum(-1, keepdims=True) + 1e-8
    )
    similarities = jnp.matmul(unit_vectors, unit_vectors.T, precision="highest")
    is_candidate = is_filled | jnp.eye(len(is_filled), dtype=bool)
    log_probabilities = jax.nn.log_softmax(similarities / _TEMPERATURE, where=is_candidate)
    return -(log_probabilities.diagonal() * is_filled).sum()


def _compute_position_loss(
    prior: KeypointPrior, descriptors: jax.Array, targets: InstanceHeatmapTargets
) -> jax.Array:
    """Return the mean loss of the positions that `descriptors` (N, P, C) regress.

    The instance loss alone widens the prior if few samples have a second instance, as with small
    crops. In a whole image, an instance then takes the keypoints of distant others.
    """
    offsets = targets.keypoints.points - targets.descriptor_cells[:, :, None]
    compute_image_losses = jax.vmap(KeypointPrior.compute_position_losses, in_axes=(None, 0, 0))
    losses = jax.vmap(compute_image_losses)(prior, descriptors, offsets)
    is_present = targets.keypoints.is_present
    return jnp.where(is_present, losses, 0).sum() / jnp.maximum(is_present.sum(), 1)


def _get_masses(gaussians: Gaussians) -> jax.Array:
    """Return the integral of each Gaussian, as if it were present."""
    return 2 * math.pi * jnp.square(gaussians.sigmas)


def _compute_mass(gaussians: Gaussians) -> jax.Array:
    """Return the integral of all present Gaussians, or that of one if there is none."""
    masses = _get_masses(gaussians)
    return jnp.maximum((masses * gaussians.is_present).sum(), masses.min())


def _compute_slot_loss(
    inputs: _HeadInputs,
    targets: InstanceHeatmapTargets,
    config: InstanceHeatmapLossConfig,
    slot: jax.Array,
) -> jax.Array:
    """Return the summed loss of the instances that the images of a batch have in `slot`."""

    def compute_image_loss(inputs: _HeadInputs, targets: InstanceHeatmapTargets) -> jax.Array:
        head, descriptors = inputs
        logits = head.compute_logits(descriptors[slot], targets.descriptor_cells[slot])
        losses = compute_quality_focal_loss(logits, targets.render_instance(slot)).sum(axis=(1, 2))
        weights = jnp.where(targets.keypoints.is_present[slot], 1, config.absent_weight)
        weights *= targets.centers.is_present[slot] / _get_masses(targets.keypoints)[slot]
        return (weights * losses).sum()

    return jax.vmap(compute_image_loss)(inputs, targets).sum()


def _sum_slot_losses_and_gradients(
    inputs: _HeadInputs, targets: InstanceHeatmapTargets, config: InstanceHeatmapLossConfig
) -> tuple[jax.Array, _HeadInputs]:
    """Loop over the slots that any image fills, so that memory holds one instance per image.

    JAX cannot differentiate a loop of dynamic length, so each iteration adds its own gradient.
    """

    def add_slot(slot: jax.Array, total: tuple[jax.Array, _HeadInputs]) -> optax.Params:
        result = jax.value_and_grad(_compute_slot_loss)(inputs, targets, config, slot)
        return optax.tree.add(total, result)

    filled_slot_count = targets.centers.is_present.sum(axis=1).max()
    zeros = jnp.zeros(()), optax.tree.zeros_like(inputs)
    return jax.lax.fori_loop(0, filled_slot_count, add_slot, zeros)


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _sum_slot_losses(
    inputs: _HeadInputs, targets: InstanceHeatmapTargets, config: InstanceHeatmapLossConfig
) -> jax.Array:
    return _sum_slot_losses_and_gradients(inputs, targets, config)[0]


_sum_slot_losses.defvjp(
    _sum_slot_losses_and_gradients,
    lambda _config, gradients, cotangent: (optax.tree.scale(cotangent, gradients), None),
)
