"""The Flax modules of the heatmap head: Simple Baseline's, HRNet's, HigherHRNet's and CRNet's."""

from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp

from crnet_jax.backbones.base import Backbone
from crnet_jax.config import HEATMAP_STRIDE
from crnet_jax.layers.convolution import ConvBN, ConvTransposeBN, apply_output_layer
from crnet_jax.layers.operations import resize_bilinear
from crnet_jax.layers.residual import BasicBlock, Bottleneck, jit_block
from crnet_jax.methods.heatmap_config import HeatmapHeadConfig, UpsamplingConfig
from crnet_jax.models.interface import NetworkOutputs

# A peak needs logits that span about 10. Without a gain, Adam takes many steps to reach that range.
_LOGIT_GAIN = 10


class RefinedNetwork(nn.Module):
    """CRNet's upsampling of heatmaps: (N, H/4, W/4, K) -> (N, H, W, K)."""

    width: int
    block_count: int
    remat: bool = False

    @nn.compact
    def __call__(self, heatmaps: jax.Array, train: bool) -> jax.Array:
        upsample = jit_block(ConvTransposeBN, self.remat)
        block = jit_block(Bottleneck, self.remat)
        x = nn.relu(upsample(self.width, name="up1")(heatmaps, train))
        x = skip = nn.relu(upsample(self.width, name="up2")(x, train))
        for index in range(self.block_count):
            x = block(self.width, self.width, name=f"block{index}")(x, train)
        return apply_output_layer(x + skip, heatmaps.shape[-1])


class HigherHead(nn.Module):
    """HigherHRNet's head: stride-4 features and output maps -> heatmaps (N, H/2, W/2, K)."""

    block_count: int
    keypoint_count: int
    remat: bool = False

    @nn.compact
    def __call__(self, features: jax.Array, maps: jax.Array, train: bool) -> jax.Array:
        x = jnp.concatenate([features, maps.astype(features.dtype)], axis=-1)
        x = nn.relu(ConvTransposeBN(features.shape[-1], name="up")(x, train))
        for index in range(self.block_count):
            x = jit_block(BasicBlock, self.remat)(name=f"block{index}")(x, train)
        return apply_output_layer(x, self.keypoint_count)


class HeatmapHead(nn.Module):
    """The feature maps of `backbone` -> `NetworkOutputs`.

    With a `softmax_mass`, each stride-4 heatmap is a softmax over its cells, with that sum.
    """

    config: HeatmapHeadConfig
    backbone: Backbone
    keypoint_count: int
    remat: bool = False
    softmax_mass: float | None = None

    @nn.compact
    def __call__(self, features: Sequence[jax.Array], train: bool) -> NetworkOutputs:
        config, keypoint_count = self.config, self.keypoint_count
        if config.simple_decoder:
            features = [nn.relu(features[-1])]
        x = upsample_features(features, self.backbone, config, train)
        tag_count = keypoint_count if config.tags else 0
        maps = apply_output_layer(x, keypoint_count, tag_count, 3 if config.simple_decoder else 1)
        heatmaps = [maps[..., :keypoint_count]]
        if self.softmax_mass is not None:
            heatmaps = [self.softmax_mass * nn.softmax(_LOGIT_GAIN * heatmaps[0], axis=(1, 2))]
        if config.higher:
            block_count = self.backbone.blocks_per_branch
            higher = HigherHead(block_count, keypoint_count, self.remat, name="higher")
            heatmaps.append(higher(x, maps, train))
        if config.refined:
            width = x.shape[-1] if config.refined_width is None else config.refined_width
            refined = RefinedNetwork(width, config.refined_blocks, self.remat, name="refined")
            heatmaps.append(refined(heatmaps[0].astype(x.dtype), train))
        return NetworkOutputs(tuple(heatmaps), maps[..., keypoint_count:] if config.tags else None)


def upsample_features(
    features: Sequence[jax.Array], backbone: Backbone, config: UpsamplingConfig, train: bool
) -> jax.Array:
    """Return the last of `backbone`'s `features` at stride 4. The layers belong to the caller."""
    x, stride = features[-1], backbone.feature_info[-1].stride
    shape = x.shape[1] * stride // HEATMAP_STRIDE, x.shape[2] * stride // HEATMAP_STRIDE
    features_by_shape = {feature.shape[1:3]: feature for feature in features}
    for index, width in enumerate(config.get_upsampling_widths(backbone)):
        x = ConvTransposeBN(width, name=f"up{index}")(x, train)
        if config.skips and x.shape[1:3] in features_by_shape:
            skip = features_by_shape[x.shape[1:3]]
            x += ConvBN(width, kernel_size=1, name=f"skip{index}")(skip, train)
        x = nn.relu(x)
    # Doubling does not reach stride 4 from every stride, such as a ViT's 14.
    return x if x.shape[1:3] == shape else resize_bilinear(x, shape)
