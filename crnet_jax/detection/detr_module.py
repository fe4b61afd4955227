"""The Flax modules of DETR's transformer and prediction heads."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from crnet_jax import runtime
from crnet_jax.detection.detr_config import DetrConfig, StackConfig
from crnet_jax.layers.attention import apply_attention, create_layer_norm
from crnet_jax.layers.convolution import create_dense
from crnet_jax.layers.initializers import ZEROS

_NORM_EPSILON = 1e-5
_POSITION_TEMPERATURE = 10_000
_POSITION_EPSILON = 1e-6


def compute_position_embedding(mask: jax.Array, width: int) -> jax.Array:
    """Return the sine embedding (N, H, W, `width`) of the cells of `mask` (N, H, W).

    The row's channels precede the column's. Both coordinates reach 2 pi at the last cell for which
    `mask` is True, so the embedding does not depend on the padding.
    """
    frequency_count = width // 4
    frequencies = _POSITION_TEMPERATURE ** -(np.arange(frequency_count) / frequency_count)

    def embed_axis(is_content: jax.Array) -> jax.Array:
        """(N, L) bool -> (N, L, width / 2), with sines and cosines interleaved."""
        lengths = is_content.sum(axis=1, keepdims=True) + _POSITION_EPSILON
        coordinates = 2 * np.pi * jnp.arange(1, is_content.shape[1] + 1) / lengths
        angles = coordinates[..., None] * frequencies
        return jnp.stack([jnp.sin(angles), jnp.cos(angles)], -1).reshape(*is_content.shape, -1)

    rows, columns = embed_axis(mask[:, :, 0]), embed_axis(mask[:, 0])
    return jnp.concatenate(jnp.broadcast_arrays(rows[:, :, None], columns[:, None]), axis=-1)


def _apply_attention_by_head(
    query: jax.Array, key: jax.Array, value: jax.Array, head_count: int, key_mask: jax.Array | None
) -> jax.Array:
    """Compute `apply_attention` for one head at a time, so that its logits fit in a CPU's cache."""
    heads = [
        jnp.moveaxis(x.reshape(*x.shape[:2], head_count, -1), 2, 0) for x in (query, key, value)
    ]
    outputs = jax.lax.map(
        lambda head: apply_attention(head[0], head[1], head[2], 1, key_mask), heads
    )
    return jnp.moveaxis(outputs, 0, 2).reshape(query.shape)


class Attention(nn.Module):
    """Multi-head attention with its projections: (N, T, C), (N, S, C), (N, S, C) -> (N, T, C)."""

    head_count: int
    dtype: DTypeLike

    @nn.compact
    def __call__(
        self, query: jax.Array, key: jax.Array, value: jax.Array, key_mask: jax.Array | None = None
    ) -> jax.Array:
        width = query.shape[-1]
        query = create_dense(width, self.dtype, name="q_proj")(query)
        key = create_dense(width, self.dtype, name="k_proj")(key)
        value = create_dense(width, self.dtype, name="v_proj")(value)
        attend = apply_attention if runtime.has_accelerator() else _apply_attention_by_head
        y = attend(query, key, value, self.head_count, key_mask)
        return create_dense(width, self.dtype, name="o_proj")(y)


@nn.jit  # the layers of a stack share one trace
class TransformerLayer(nn.Module):
    """A post-norm layer of the encoder or, with `memory`, of the decoder: (N, T, C) -> (N, T, C).

    Position embeddings are added to the queries and keys, and not to the values.
    """

    config: StackConfig
    dtype: DTypeLike

    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        positions: jax.Array,  # (N or 1, T, C)
        mask: jax.Array | None,  # (N, T)
        memory: tuple[jax.Array, jax.Array, jax.Array] | None = None,  # keys, values and their mask
    ) -> jax.Array:
        head_count = self.config.head_count
        y = Attention(head_count, self.dtype, name="self_attn")(
            x + positions, x + positions, x, mask
        )
        x = create_layer_norm(_NORM_EPSILON, "self_attn_layer_norm")(x + y)
        if memory is not None:
            y = Attention(head_count, self.dtype, name="encoder_attn")(x + positions, *memory)
            x = create_layer_norm(_NORM_EPSILON, "encoder_attn_layer_norm")(x + y)
        y = nn.relu(create_dense(self.config.mlp_width, self.dtype, name="fc1")(x))
        y = create_dense(x.shape[-1], self.dtype, name="fc2")(y)
        return create_layer_norm(_NORM_EPSILON, "final_layer_norm")(x + y)


class DetrTransformer(nn.Module):
    """All of DETR that follows its backbone. The residual stream and the heads are float32."""

    config: DetrConfig
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, features: jax.Array, mask: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Predict one object for each of the Q queries.

        Args:
            features: (N, H, W, C), from the backbone.
            mask: (N, H, W) bool, False in the padding at the bottom and right.

        Returns:
            The class logits (N, Q, class count + 1), and the boxes (N, Q, 4): the x and y of the
            center, the width and the height, as fractions of the image without padding.
        """
        config = self.config
        batch_size, width = len(features), config.width
        positions = compute_position_embedding(mask, width).reshape(batch_size, -1, width)
        mask = mask.reshape(batch_size, -1)
        features = features.reshape(*mask.shape, -1)
        x = create_dense(width, self.dtype, name="input_projection")(features).astype(jnp.float32)
        for index in range(config.encoder.depth):
            layer = TransformerLayer(config.encoder, self.dtype, name=f"encoder_layer{index}")
            x = layer(x, positions, mask)

        memory = x + positions, x, mask
        query_positions = self.param("query_positions", ZEROS, (config.query_count, width))
        decoder_norm = create_layer_norm(_NORM_EPSILON, "decoder_norm")
        x = jnp.zeros((batch_size, config.query_count, width))
        for index in range(config.decoder.depth):
            layer = TransformerLayer(config.decoder, self.dtype, name=f"decoder_layer{index}")
            x = layer(x, query_positions[None], None, memory)
            if config.normalizes_each_decoder_layer:
                x = decoder_norm(x)
        x = decoder_norm(x)

        logits = create_dense(len(config.class_names) + 1, name="classifier")(x)
        for index in range(2):
            x = nn.relu(create_dense(width, name=f"box_layer{index}")(x))
        return logits, nn.sigmoid(create_dense(4, name="box_layer2")(x))
