"""Residual blocks.

The residual branches are functions instead of modules, so that their parameters have the same
paths in a plain block and in the CFEM that replaces it.
"""

import functools

import flax.linen as nn
import jax

from crnet_jax import runtime
from crnet_jax.layers.convolution import ConvBN


@functools.cache
def jit_block[Block: type[nn.Module]](block: Block, remat: bool = False) -> Block:
    """Wrap a module class so that instances with equal fields and input shapes share one trace.

    Args:
        block: a module class whose `__call__` takes `(x, train)`.
        remat: whether to store only `x` for the backward pass, and recompute the activations.
    """
    if remat:
        block = nn.remat(block, static_argnums=(2,))
    return nn.jit(block, static_argnums=(2,))


def apply_residual_barrier(x: jax.Array) -> jax.Array:
    """Return the residual sum `x`, behind an optimization barrier on the CPU.

    Without the barrier, XLA fuses all earlier sums of a residual chain into each later one, in both
    the forward and the backward pass, at a cost that is quadratic in the depth.
    """
    return x if runtime.has_accelerator() else jax.lax.optimization_barrier(x)


def apply_output_relu(x: jax.Array) -> jax.Array:
    """Apply the final ReLU of a residual block, followed by `apply_residual_barrier`."""
    return apply_residual_barrier(nn.relu(x))


def apply_basic_branch(
    x: jax.Array, train: bool, features: int | None = None, stride: int = 1
) -> jax.Array:
    """Apply two 3x3 `ConvBN` layers, as submodules of the calling module.

    Args:
        x: (N, H, W, C).
        train: whether batch normalization is in training mode.
        features: the output channels of both layers. The default is C.
        stride: the stride of the first layer.

    Returns:
        (N, H / stride, W / stride, features), without a final activation.
    """
    if features is None:
        features = x.shape[-1]
    y = nn.relu(ConvBN(features, stride=stride, name="conv1")(x, train))
    return ConvBN(features, name="conv2")(y, train)


def apply_bottleneck_branch(
    x: jax.Array, hidden_features: int, features: int, train: bool, stride: int = 1
) -> jax.Array:
    """Apply 1x1, 3x3 and 1x1 `ConvBN` layers, as submodules of the calling module.

    Args:
        x: (N, H, W, C).
        hidden_features: the output channels of the first two layers.
        features: the output channels of the last layer.
        train: whether batch normalization is in training mode.
        stride: the stride of the 3x3 layer.

    Returns:
        (N, H / stride, W / stride, features), without a final activation.
    """
    y = nn.relu(ConvBN(hidden_features, kernel_size=1, name="conv1")(x, train))
    y = nn.relu(ConvBN(hidden_features, stride=stride, name="conv2")(y, train))
    return ConvBN(features, kernel_size=1, name="conv3")(y, train)


class BasicBlock(nn.Module):
    """ResNet's basic block, with an identity shortcut: (N, H, W, C) -> (N, H, W, C)."""

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        return apply_output_relu(x + apply_basic_branch(x, train))


class Bottleneck(nn.Module):
    """ResNet's bottleneck block, with stride 1: (N, H, W, C) -> (N, H, W, features)."""

    hidden_features: int
    features: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        residual = apply_bottleneck_branch(x, self.hidden_features, self.features, train)
        if x.shape[-1] != self.features:
            x = ConvBN(self.features, kernel_size=1, name="shortcut")(x, train)
        return apply_output_relu(x + residual)
