"""CRNet's context feature extraction module, CFEM (equations 1 to 7 of the paper)."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from crnet_jax.layers.convolution import create_conv, create_dense
from crnet_jax.layers.normalization import (
    BN_EPSILON,
    declare_norm_variables,
    update_running_statistic,
)
from crnet_jax.layers.operations import compute_channel_max
from crnet_jax.layers.residual import apply_basic_branch, apply_bottleneck_branch, apply_output_relu

_REDUCTION_RATIO = 4
_MIN_STATISTICS_BATCH_SIZE = 16


class PooledBatchNorm(nn.Module):
    """Batch normalization of globally pooled features (N, C).

    Each channel has only N values, so the statistics of a small batch remove the signal: a batch
    of 2 would normalize to +1 and -1, and a batch of 1 to 0. A batch of fewer than 16 is therefore
    normalized with the running statistics, after it has updated them.
    """

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        batch_size, channels = x.shape
        scale, bias, running_mean, running_var = declare_norm_variables(self, channels)
        mean, var = running_mean.value, running_var.value
        if train and not self.is_initializing():
            is_small_batch = batch_size < _MIN_STATISTICS_BATCH_SIZE
            batch_mean = x.mean(axis=0)
            # The variance of a small batch about its own mean is biased low, and is 0 for N = 1.
            center = mean if is_small_batch else batch_mean
            batch_var = jnp.square(x - center).mean(axis=0)
            update_running_statistic(running_mean, batch_mean)
            update_running_statistic(running_var, batch_var)
            if is_small_batch:
                mean, var = running_mean.value, running_var.value
            else:
                mean, var = batch_mean, batch_var
        return (x - mean) * jax.lax.rsqrt(var + BN_EPSILON) * scale + bias


class ChannelContext(nn.Module):
    """Global average pooling and two point-wise layers: (N, H, W, C) -> (N, 1, 1, C)."""

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        channels = x.shape[-1]
        # Computed in float32: pooled features differ little between images, and the cost is small.
        y = x.mean(axis=(1, 2), dtype=jnp.float32)
        y = create_dense(max(channels // _REDUCTION_RATIO, 1), use_bias=False, name="reduce")(y)
        y = nn.relu(PooledBatchNorm(name="reduce_bn")(y, train))
        y = create_dense(channels, use_bias=False, name="expand")(y)
        return PooledBatchNorm(name="expand_bn")(y, train)[:, None, None].astype(x.dtype)


class CFEM(nn.Module):
    """A residual block that mixes global and local features by a gate. It preserves the shape.

    The gate (N, H, W, C) is stored as `gate` in the `intermediates` collection.

    Attributes:
        bottleneck: whether the local branch is a 4:1 bottleneck instead of two 3x3 convolutions.
    """

    bottleneck: bool = False

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        channels = x.shape[-1]
        if self.bottleneck:
            hidden_features = max(channels // _REDUCTION_RATIO, 1)
            local_features = apply_bottleneck_branch(x, hidden_features, channels, train)
        else:
            local_features = apply_basic_branch(x, train)
        global_features = ChannelContext(name="context")(x, train)

        fused = global_features + local_features
        pooled = jnp.stack([fused.mean(axis=-1), compute_channel_max(fused)], axis=-1)
        spatial_logits = create_conv(1, 3, x.dtype, name="spatial_attention")(pooled)
        channel_logits = ChannelContext(name="channel_attention")(fused, train)
        # Equation 5 also multiplies by its input, but equation 4 requires a gate in (0, 1).
        gate = nn.sigmoid(channel_logits + spatial_logits)
        if not self.is_initializing():
            self.sow("intermediates", "gate", gate)
        return apply_output_relu(x + gate * global_features + (1 - gate) * local_features)
