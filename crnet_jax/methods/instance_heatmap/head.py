"""The Flax module of the instance heatmap head."""

import math
from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp

from crnet_jax.backbones.base import Backbone
from crnet_jax.layers import initializers
from crnet_jax.layers.convolution import create_conv
from crnet_jax.methods.heatmap_head import upsample_features
from crnet_jax.methods.instance_heatmap.config import InstanceHeatmapHeadConfig
from crnet_jax.methods.instance_heatmap.outputs import (
    MASK_KERNEL_SIZE,
    InstanceHead,
    InstanceHeatmapOutputs,
    KeypointPrior,
    Linear,
)

_INITIAL_SCORE = 0.01
_NEAR_ZERO_KERNEL = initializers.create_head_initializer(tag_count=0)
_OUTPUT_BIAS = initializers.create_constant(math.log(_INITIAL_SCORE / (1 - _INITIAL_SCORE)))


class LinearWeights(nn.Module):
    """Declares the `kernel` and `bias` of a layer, and returns them broadcast to a batch."""

    kernel_init: initializers.HostInitializer = initializers.KERNEL
    bias_init: initializers.HostInitializer = initializers.ZEROS

    @nn.compact
    def __call__(self, batch_size: int, *shape: int) -> Linear:
        kernel = self.param("kernel", self.kernel_init, shape)
        bias = self.param("bias", self.bias_init, shape[-1:])
        return Linear(*(jnp.broadcast_to(x, (batch_size, *x.shape)) for x in (kernel, bias)))


class InstanceLayers(nn.Module):
    """Features (N, H, W, C) and whole-image logits (N, H, W, K) -> `InstanceHead`."""

    width: int
    keypoint_prior: bool

    @nn.compact
    def __call__(self, x: jax.Array, keypoint_logits: jax.Array) -> InstanceHead:
        batch_size, channels, keypoint_count = len(x), x.shape[-1], keypoint_logits.shape[-1]
        reduced = create_conv(self.width, 1, x.dtype, name="reduce")(x)
        # With the prior, this layer only corrects the whole-image logits, so it starts near 0.
        if self.keypoint_prior:
            output_layer = LinearWeights(_NEAR_ZERO_KERNEL, name="head")
        else:
            output_layer = LinearWeights(bias_init=_OUTPUT_BIAS, name="head")
        head = InstanceHead(
            features=reduced.astype(jnp.float32).transpose(0, 3, 1, 2),
            channel_query=LinearWeights(name="channel_query")(batch_size, channels, self.width),
            spatial_query=LinearWeights(name="spatial_query")(batch_size, channels, self.width),
            mask=LinearWeights(name="mask")(batch_size, MASK_KERNEL_SIZE, MASK_KERNEL_SIZE, 3, 1),
            fuse=LinearWeights(name="fuse")(batch_size, 1, 1, 2 * self.width, self.width),
            output=output_layer(batch_size, 1, 1, self.width, keypoint_count),
        )
        if not self.keypoint_prior:
            return head
        position_layer = LinearWeights(_NEAR_ZERO_KERNEL, name="position")
        gain = self.param("prior_gain", initializers.ONES, (keypoint_count,))
        prior = KeypointPrior(
            whole_image_logits=keypoint_logits.transpose(0, 3, 1, 2),
            position=position_layer(batch_size, channels, 3 * keypoint_count),
            gain=jnp.broadcast_to(gain, (batch_size, keypoint_count)),
        )
        return head._replace(prior=prior)


class InstanceHeatmapHead(nn.Module):
    """The feature maps of `backbone` -> `InstanceHeatmapOutputs`."""

    config: InstanceHeatmapHeadConfig
    backbone: Backbone
    keypoint_count: int

    @nn.compact
    def __call__(self, features: Sequence[jax.Array], train: bool) -> InstanceHeatmapOutputs:
        config = self.config
        x = upsample_features(features, self.backbone, config, train)
        # From CID's near-zero kernel, a short run learns the same heatmap for all keypoints.
        logits = create_conv(
            self.keypoint_count + 1, 1, jnp.float32, bias_init=_OUTPUT_BIAS, name="head"
        )(x)
        layers = InstanceLayers(config.instance_width, config.keypoint_prior, name="instance")
        return InstanceHeatmapOutputs(logits, x, layers(x, logits[..., :-1]))
