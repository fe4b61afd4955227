"""The vision transformer's Flax modules."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from crnet_jax.backbones.position_embedding import create_bicubic_matrix
from crnet_jax.layers.attention import apply_attention, create_layer_norm
from crnet_jax.layers.convolution import create_dense
from crnet_jax.layers.initializers import ONES, TRANSFORMER_NORMAL, ZEROS
from crnet_jax.layers.operations import get_matmul_precision
from crnet_jax.layers.residual import apply_residual_barrier, jit_block


class PatchEmbedding(nn.Module):
    """A convolution whose stride is its size: (N, H, W, 3) -> (N, H/patch, W/patch, width)."""

    width: int
    size: int
    padding: int

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        size, padding, width = self.size, self.padding, self.width
        kernel = self.param("kernel", TRANSFORMER_NORMAL, (size, size, 3, width))
        bias = self.param("bias", ZEROS, (width,))
        batch_size, rows, columns = len(images), images.shape[1] // size, images.shape[2] // size
        if padding:  # no patch reaches the padding at the bottom and right
            images = jnp.pad(images, [(0, 0), (padding, 0), (padding, 0), (0, 0)])
            images = images[:, :-padding, :-padding]
        patches = images.reshape(batch_size, rows, size, columns, size * 3).swapaxes(2, 3)
        tokens = jnp.matmul(
            patches.reshape(batch_size * rows * columns, -1),
            kernel.reshape(-1, width).astype(images.dtype),
            precision=get_matmul_precision(images.dtype),
        )
        return tokens.reshape(batch_size, rows, columns, width) + bias


class TransformerBlock(nn.Module):
    """A pre-norm block: float32 tokens (N, T, C) -> (N, T, C). Its products are in `dtype`."""

    attention_heads: int
    mlp_ratio: int
    layer_scale: bool
    norm_epsilon: float
    dtype: DTypeLike
    drop_probability: float

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        width = x.shape[-1]
        dense = functools.partial(create_dense, dtype=self.dtype, kernel_init=TRANSFORMER_NORMAL)

        y = create_layer_norm(self.norm_epsilon, "norm1")(x)
        query, key, value = jnp.split(dense(3 * width, name="qkv")(y), 3, axis=-1)
        y = apply_attention(query, key, value, self.attention_heads)
        x = self._add_branch(x, dense(width, name="proj")(y), "layer_scale1", train)

        y = create_layer_norm(self.norm_epsilon, "norm2")(x)
        y = nn.gelu(dense(self.mlp_ratio * width, name="fc1")(y), approximate=False)
        return self._add_branch(x, dense(width, name="fc2")(y), "layer_scale2", train)

    @nn.nowrap
    def _add_branch(
        self, x: jax.Array, branch: jax.Array, scale_name: str, train: bool
    ) -> jax.Array:
        """Return `x` plus `branch`, with LayerScale and, in training, stochastic depth."""
        if self.layer_scale:
            branch *= self.param(scale_name, ONES, branch.shape[-1:])
        drop_path = nn.Dropout(self.drop_probability, broadcast_dims=(1, 2))
        return apply_residual_barrier(x + drop_path(branch, deterministic=not train))


class ViT(nn.Module):
    """Images (N, H, W, 3) -> one map of the patch tokens, (N, H/patch, W/patch, width).

    `antialias` applies to the position embedding. See `ViTConfig` for the other fields.
    """

    width: int
    depth: int
    attention_heads: int
    mlp_ratio: int
    patch_size: int
    patch_padding: int
    position_grid: tuple[int, int]
    class_token: bool
    register_tokens: int
    layer_scale: bool
    drop_path: float
    frozen_blocks: int
    norm_epsilon: float
    antialias: bool
    remat: bool = False

    @nn.compact
    def __call__(self, images: jax.Array, train: bool) -> list[jax.Array]:
        embed = PatchEmbedding(
            self.width, self.patch_size, self.patch_padding, name="patch_embedding"
        )
        patches = embed(images)
        batch_size, rows, columns, width = patches.shape
        patches += self._get_position_embedding(rows, columns)

        tokens = []
        token_counts = {
            "class_token": int(self.class_token),
            "register_tokens": self.register_tokens,
        }
        for name, count in token_counts.items():
            if count:
                learned_tokens = self.param(name, TRANSFORMER_NORMAL, (count, width))
                tokens.append(jnp.broadcast_to(learned_tokens, (batch_size, count, width)))
        x = jnp.concatenate([*tokens, patches.reshape(batch_size, -1, width)], axis=1)

        block = jit_block(TransformerBlock, self.remat)
        for index, probability in enumerate(np.linspace(0, self.drop_path, self.depth)):
            x = block(
                self.attention_heads,
                self.mlp_ratio,
                self.layer_scale,
                self.norm_epsilon,
                images.dtype,
                float(probability),
                name=f"block{index}",
            )(x, train)
            if index + 1 == self.frozen_blocks:
                x = jax.lax.stop_gradient(x)
        x = create_layer_norm(self.norm_epsilon, "norm")(x[:, -rows * columns :])
        return [x.reshape(patches.shape).astype(images.dtype)]

    @nn.nowrap
    def _get_position_embedding(self, rows: int, columns: int) -> jax.Array:
        """Return the embedding (rows, columns, width), interpolated from the learned grid."""
        grid = self.position_grid
        embedding = self.param("position_embedding", TRANSFORMER_NORMAL, (*grid, self.width))
        if grid == (rows, columns):
            return embedding
        return jnp.einsum(
            "yh,xw,hwc->yxc",
            create_bicubic_matrix(grid[0], rows, self.antialias),
            create_bicubic_matrix(grid[1], columns, self.antialias),
            embedding,
            precision=jax.lax.Precision.HIGHEST,
        )
