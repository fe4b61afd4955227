"""The optimizers. Their updates exclude the learning rate, which `TrainStep` applies."""

import functools
import re
from collections import defaultdict
from typing import Any

import jax
import jax.numpy as jnp
import optax

from crnet_jax.backbones.base import Backbone
from crnet_jax.models.interface import split_variable_path
from crnet_jax.training.config import OptimizerConfig

MUON_MOMENTUM = 0.95
_NEWTON_SCHULZ_STEPS = 4
_MUON_EPSILON = 1e-20  # after a warm start, zero-initialized paths have no gradient at first
_ADAM_UPDATE_RMS = 0.2  # Muon's updates are scaled to this, so that one learning rate suits both
_IMAGE_CHANNEL_COUNT = 3


def create_optimizer(config: OptimizerConfig, backbone: Backbone) -> optax.GradientTransformation:
    """Return the optimizer of `config` for a network with `backbone`, without its learning rate.

    Gradient clipping and the learning rate factors add nothing to its state.
    """
    if config.name == "rmsprop":
        # As in PyTorch. Inside the root, epsilon would bound the denominator below by 1e-4.
        optimizer = optax.scale_by_rms(decay=0.99, eps_in_sqrt=False)
    elif config.name == "muon":
        optimizers = {"muon": _create_muon(), "adam": optax.scale_by_adam()}
        optimizer = optax.partition(optimizers, _assign_optimizers)
    else:
        optimizer = optax.scale_by_adam()

    def has_weight_decay(key_path: jax.tree_util.KeyPath, param: jax.Array) -> bool:
        path, pattern = _get_backbone_path(key_path), backbone.no_weight_decay_pattern
        return param.ndim > 1 and not (path and pattern and re.search(pattern, path))

    if config.weight_decay:
        create_mask = functools.partial(jax.tree.map_with_path, has_weight_decay)
        decay = optax.add_decayed_weights(config.weight_decay, create_mask)
        optimizer = optax.chain(optimizer, decay)

    def scale_update(key_path: jax.tree_util.KeyPath, update: jax.Array) -> jax.Array:
        path = _get_backbone_path(key_path)
        if path is None:
            return update
        layer_scale = config.layer_decay ** backbone.count_later_layers(path)
        scale = config.backbone_scale * layer_scale * backbone.get_learning_rate_scale(path)
        return update if scale == 1 else scale * update

    def compute_updates(gradients: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        if config.clip_norm is not None:
            norm = jnp.maximum(compute_global_norm(gradients), config.clip_norm)
            gradients = optax.tree.scale(config.clip_norm / norm, gradients)
        updates, state = optimizer.update(gradients, state, params)
        return jax.tree.map_with_path(scale_update, updates), state

    return optax.GradientTransformation(optimizer.init, compute_updates)


def compute_global_norm(tree: Any) -> jax.Array:
    """Return the L2 norm of all leaves, as one reduction.

    `optax.tree.norm` is a chain of scalar additions, which XLA copies into the update of every
    parameter. Compilation then takes time and memory quadratic in the number of layers.
    """
    return jnp.sqrt(jnp.array([jnp.square(x).sum() for x in jax.tree.leaves(tree)]).sum())


def stack_by_shape(kernels: Any) -> dict[str, jax.Array]:
    """Stack the leaves of each shape along a new first axis. Muon's state has this layout."""
    groups = defaultdict(list)
    for kernel in jax.tree.leaves(kernels):
        groups[_format_shape(kernel)].append(kernel)
    return {key: jnp.stack(group) for key, group in groups.items()}


def select_muon_kernels(params: Any) -> Any:
    """Return `params` as Muon receives them, with the other leaves masked."""
    return jax.tree.map(
        lambda label, param: param if label == "muon" else optax.MaskedNode(),
        _assign_optimizers(params),
        params,
    )


def _format_shape(kernel: jax.Array) -> str:
    return "x".join(map(str, kernel.shape))


def _create_muon() -> optax.GradientTransformation:
    """Return Muon for convolution kernels (H, W, I, O), each treated as an (H x W x I, O) matrix.

    Kernels of one shape are orthogonalized as a batch, so CRNet-W32 needs about 20 loops instead
    of 300. `optax.contrib.muon` is not used, because it includes the learning rate and an Adam.
    """
    kernel_axes = optax.contrib.MuonDimensionNumbers(reduction_axis=(1, 2, 3), output_axis=4)
    muon = optax.contrib.scale_by_muon(
        ns_steps=_NEWTON_SCHULZ_STEPS,
        beta=MUON_MOMENTUM,
        eps=_MUON_EPSILON,
        weight_dimension_numbers=lambda stacks: jax.tree.map(lambda _: kernel_axes, stacks),
    )

    def compute_updates(gradients: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        with jax.default_matmul_precision("highest"):
            stacks, state = muon.update(stack_by_shape(gradients), state)
        updates = {key: iter(jnp.unstack(stack)) for key, stack in stacks.items()}
        return jax.tree.map(
            lambda gradient: _scale_to_adam_rms(next(updates[_format_shape(gradient)])), gradients
        ), state

    return optax.GradientTransformation(
        lambda kernels: muon.init(stack_by_shape(kernels)), compute_updates
    )


def _scale_to_adam_rms(update: jax.Array) -> jax.Array:
    """Scale a semi-orthogonal `update`, whose RMS is 1 / sqrt(longer side), to Adam's RMS."""
    fan_out = update.shape[-1]
    fan_in = update.size // fan_out
    return update * (_ADAM_UPDATE_RMS * max(fan_in, fan_out) ** 0.5)


def _get_backbone_path(key_path: jax.tree_util.KeyPath) -> str | None:
    """Return a parameter's path within the backbone, or None for one of the head."""
    path = jax.tree_util.keystr(key_path, simple=True, separator="/")
    is_backbone, module_path = split_variable_path(f"params/{path}")
    return module_path if is_backbone else None


def _assign_optimizers(params: Any) -> Any:
    """Label hidden convolution kernels `muon`, and all other parameters `adam`."""

    def get_label(path: jax.tree_util.KeyPath, param: jax.Array) -> str:
        is_wide_kernel = param.ndim == 4 and min(param.shape[2:]) > _IMAGE_CHANNEL_COUNT
        is_output_layer = jax.tree_util.DictKey("head") in path
        return "muon" if is_wide_kernel and not is_output_layer else "adam"

    return jax.tree.map_with_path(get_label, params)
