"""Multi-head attention and layer normalization, which the transformers share."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from crnet_jax.layers import initializers


def apply_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    head_count: int,
    key_mask: jax.Array | None = None,
) -> jax.Array:
    """Apply scaled dot-product attention to inputs that are already projected.

    Args:
        query: (N, T, C).
        key: (N, S, C).
        value: (N, S, C).
        head_count: the number of heads, each with C / `head_count` consecutive channels.
        key_mask: (N, S) bool, False for the keys to ignore.

    Returns:
        (N, T, C), with the heads concatenated.
    """
    output_shape = query.shape
    query, key, value = (x.reshape(*x.shape[:2], head_count, -1) for x in (query, key, value))
    mask = None if key_mask is None else key_mask[:, None, None]

    def attend(precision: str | None) -> jax.Array:
        with jax.default_matmul_precision(precision):
            return jax.nn.dot_product_attention(query, key, value, mask=mask).reshape(output_shape)

    if query.dtype != jnp.float32:
        return attend(None)
    # By default, an accelerator rounds float32 operands. The highest precision slows a CPU.
    return jax.lax.platform_dependent(cpu=lambda: attend(None), default=lambda: attend("highest"))


def create_layer_norm(epsilon: float, name: str) -> nn.LayerNorm:
    """Return an `nn.LayerNorm` over the last axis, whose output is float32."""
    return nn.LayerNorm(
        epsilon,
        scale_init=initializers.ONES,
        bias_init=initializers.ZEROS,
        use_fast_variance=False,  # E[x^2] - E[x]^2 loses precision on outlier channels
        name=name,
    )
