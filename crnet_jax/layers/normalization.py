"""Batch normalization."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from crnet_jax.layers import initializers

BN_MOMENTUM = 0.9  # equivalent to PyTorch's momentum of 0.1; Flax's default is 0.99
BN_EPSILON = 1e-5


def declare_norm_variables(
    layer: nn.Module, channels: int
) -> tuple[jax.Array, jax.Array, nn.Variable, nn.Variable]:
    """Declare and return the scale, bias, running mean and running variance (C,) of `layer`."""
    unused_key = jax.random.key(0) if layer.is_initializing() else None
    return (
        layer.param("scale", initializers.ONES, (channels,)),
        layer.param("bias", initializers.ZEROS, (channels,)),
        layer.variable("batch_stats", "mean", initializers.ZEROS, unused_key, (channels,)),
        layer.variable("batch_stats", "var", initializers.ONES, unused_key, (channels,)),
    )


def update_running_statistic(statistic: nn.Variable, batch_value: jax.Array) -> None:
    """Update the exponential moving average `statistic` (C,) with `batch_value` (C,)."""
    statistic.value = BN_MOMENTUM * statistic.value + (1 - BN_MOMENTUM) * batch_value


class BatchNorm(nn.Module):
    """Batch normalization of (N, H, W, C), applied as one multiply-add in float32.

    The gradient of this form requires two reductions over the activations. `nn.BatchNorm` subtracts
    the mean first, which increases the memory use of a training step.
    """

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x_float32 = x.astype(jnp.float32)
        scale, bias, running_mean, running_var = declare_norm_variables(self, x.shape[-1])
        mean, var = running_mean.value, running_var.value
        if train and not self.is_initializing():
            mean = x_float32.mean(axis=(0, 1, 2))
            var = jnp.maximum(jnp.square(x_float32).mean(axis=(0, 1, 2)) - jnp.square(mean), 0)
            update_running_statistic(running_mean, mean)
            update_running_statistic(running_var, var)
        multiplier = scale * jax.lax.rsqrt(var + BN_EPSILON)
        return (x_float32 * multiplier + (bias - mean * multiplier)).astype(x.dtype)


def apply_batch_norm(x: jax.Array, train: bool) -> jax.Array:
    """Apply a `BatchNorm` named `bn` to `x` (N, H, W, C), as a submodule of the calling module."""
    return BatchNorm(name="bn")(x, train)
