"""ResNet's Flax modules."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp

from crnet_jax.layers.convolution import ConvBN, Kernel, create_dense
from crnet_jax.layers.initializers import ONES, ZEROS
from crnet_jax.layers.operations import apply_max_pool, get_matmul_precision
from crnet_jax.layers.pyconv import apply_pyconv_branch
from crnet_jax.layers.residual import (
    apply_basic_branch,
    apply_bottleneck_branch,
    apply_output_relu,
    jit_block,
)

_CONTEXT_REDUCTION_RATIO = 16
_MIN_CONTEXT_CHANNELS = 4  # LayerNorm reduces one channel to a constant, and two to their sign


def _pool_by_attention(
    features: jax.Array, kernel: jax.Array, precision: jax.lax.Precision | None
) -> jax.Array:
    """Return the float32 mean (N, C) of `features` (N, P, C), weighted by a softmax over P."""
    logits = jnp.dot(features, kernel, precision=precision)
    attention = nn.softmax(logits[..., 0].astype(jnp.float32)).astype(features.dtype)
    return jnp.einsum(
        "np,npc->nc", attention, features, precision=precision, preferred_element_type=jnp.float32
    )


class GlobalContext(nn.Module):
    """GCNet's global context (GC) block: (N, H, W, C) -> (N, H, W, C).

    Attention pooling and a bottleneck transform compute one context vector per image, which is
    applied at every position. The last layer starts at zero, so the block starts as the identity.

    Attributes:
        multiply: whether to scale the input by 2 * sigmoid(context), instead of adding the context.
    """

    multiply: bool

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        batch_size, _, _, channels = x.shape
        flat_features = x.reshape(batch_size, -1, channels)
        kernel = Kernel(name="attention")((channels, 1)).astype(x.dtype)
        # A CPU computes in float32 anyway, and the highest precision slows these products there.
        y = jax.lax.platform_dependent(
            flat_features,
            kernel,
            cpu=functools.partial(_pool_by_attention, precision=None),
            default=functools.partial(_pool_by_attention, precision=get_matmul_precision(x.dtype)),
        )
        hidden_features = max(channels // _CONTEXT_REDUCTION_RATIO, _MIN_CONTEXT_CHANNELS)
        y = create_dense(hidden_features, name="reduce")(y)
        y = nn.relu(nn.LayerNorm(epsilon=1e-5, scale_init=ONES, bias_init=ZEROS, name="norm")(y))
        context = create_dense(channels, kernel_init=ZEROS, name="expand")(y)[:, None, None]
        if self.multiply:
            return x * (2 * nn.sigmoid(context)).astype(x.dtype)
        return x + context.astype(x.dtype)


class ResidualBlock(nn.Module):
    """One block of `stage`, counted from 0. See `ResNetConfig` for the other fields."""

    block: str
    stem_width: int
    global_context: str
    stage: int
    stride: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        width = self.stem_width * 2**self.stage
        if self.block == "basic":
            y = apply_basic_branch(x, train, width, self.stride)
        elif self.block == "bottleneck":
            y = apply_bottleneck_branch(x, width, 4 * width, train, self.stride)
        else:
            y = apply_pyconv_branch(x, self.stage, self.stem_width, train, self.stride)
        if self.global_context != "none":
            y = GlobalContext(self.global_context == "multiply", name="global_context")(y)

        if self.stride > 1 and self.block == "pyconv":
            x = ConvBN(y.shape[-1], kernel_size=1, name="pooled_shortcut")(apply_max_pool(x), train)
        elif x.shape != y.shape:
            x = ConvBN(y.shape[-1], kernel_size=1, stride=self.stride, name="shortcut")(x, train)
        return apply_output_relu(x + y)


class ResNet(nn.Module):
    """Images (N, H, W, 3) -> the features of each stage, at strides 4, 8, 16 and 32."""

    block: str
    depths: tuple[int, ...]
    width: int
    global_context: str
    remat: bool = False

    @nn.compact
    def __call__(self, images: jax.Array, train: bool) -> list[jax.Array]:
        x = nn.relu(ConvBN(self.width, kernel_size=7, stride=2, name="conv1")(images, train))
        has_stem_pooling = self.block != "pyconv"  # PyConv's first stage has stride 2 instead
        if has_stem_pooling:
            x = apply_max_pool(x)
        features = []
        for stage, block_count in enumerate(self.depths):
            for index in range(block_count):
                x = jit_block(ResidualBlock, self.remat)(
                    self.block,
                    self.width,
                    self.global_context,
                    stage,
                    stride=1 if index > 0 or (stage == 0 and has_stem_pooling) else 2,
                    name=f"stage{stage + 1}_block{index}",
                )(x, train)
            features.append(x)
        return features
