"""Associative embedding as a `PoseMethod`."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from crnet_jax.backbones.base import Backbone
from crnet_jax.config import HEATMAP_STRIDE, ModelConfig, round_input_size
from crnet_jax.geometry import Shape
from crnet_jax.layers.operations import resize_bilinear
from crnet_jax.methods.associative_embedding.config import (
    AssociativeEmbeddingConfig,
    AssociativeEmbeddingLossConfig,
    AssociativeEmbeddingTargetConfig,
    create_higherhrnet_config,
)
from crnet_jax.methods.associative_embedding.decoder import DecoderInputs, decode_poses
from crnet_jax.methods.associative_embedding.loss import compute_heatmap_loss, compute_tag_metrics
from crnet_jax.methods.associative_embedding.targets import (
    AssociativeEmbeddingTargets,
    encode_instances,
    render_tags,
)
from crnet_jax.methods.base import ForwardFunction
from crnet_jax.methods.gaussians import render_heatmaps
from crnet_jax.methods.heatmap_config import HeatmapHeadConfig
from crnet_jax.methods.heatmap_method import HeatmapMethod
from crnet_jax.models.interface import Metrics, NetworkOutputs, PoseArrays

_PERFECT_TAG_SPACING = 3  # in units of `tag_threshold`
_MIN_DIAGNOSED_PAIR_COUNT = 50
_MIN_SEPARATED_FRACTION = 0.25


class AssociativeEmbedding(HeatmapMethod[AssociativeEmbeddingConfig]):
    """Detects all keypoints on heatmaps, and groups those with similar tags into instances."""

    config_class: ClassVar[type[ModelConfig]] = AssociativeEmbeddingConfig

    def encode_targets(
        self,
        keypoints: np.ndarray,
        shape: Shape,
        loss_mask: np.ndarray | None,
        target_config: AssociativeEmbeddingTargetConfig,
    ) -> AssociativeEmbeddingTargets:
        strides, sigma = self.config.head.heatmap_strides, self.config.heatmaps.sigma
        return encode_instances(
            keypoints, shape, loss_mask, strides, sigma, target_config.max_people
        )

    def render_targets(self, targets: AssociativeEmbeddingTargets, shape: Shape) -> NetworkOutputs:
        heatmaps = tuple(
            render_heatmaps(patches, (shape[0] // stride, shape[1] // stride))
            for patches, stride in zip(
                targets.patches, self.config.head.heatmap_strides, strict=True
            )
        )
        spacing = _PERFECT_TAG_SPACING * self.config.decoder.tag_threshold
        return NetworkOutputs(heatmaps, render_tags(targets.patches[0], heatmaps[0], spacing))

    def get_loss_mask(self, targets: AssociativeEmbeddingTargets) -> np.ndarray:
        return targets.loss_mask

    def compute_loss(
        self,
        outputs: NetworkOutputs,
        targets: AssociativeEmbeddingTargets,
        loss_config: AssociativeEmbeddingLossConfig,
    ) -> Metrics:
        """Return equation 9 of the CRNet paper plus the tag loss, with each term."""
        coarse_loss, *fine_losses = (
            jax.vmap(compute_heatmap_loss)(heatmaps, patches, targets.loss_mask).mean()
            for heatmaps, patches in zip(outputs.heatmaps, targets.patches, strict=True)
        )
        metrics = {"loss": coarse_loss, "heatmap": coarse_loss}
        if fine_losses:
            (fine_loss,) = fine_losses
            metrics["loss"] = loss_config.alpha * coarse_loss + (1 - loss_config.alpha) * fine_loss
            metrics["higher" if self.config.head.higher else "refined"] = fine_loss
        if outputs.tags is not None:
            compute_metrics = functools.partial(
                compute_tag_metrics, tag_threshold=self.config.decoder.tag_threshold
            )
            tag_metrics = jax.vmap(compute_metrics)(outputs.tags, targets.keypoint_cells)
            metrics |= jax.tree.map(jnp.mean, tag_metrics)._asdict()
            pull_weight, push_weight = loss_config.get_tag_weights(self.config.heatmaps.sigma)
            metrics["loss"] += pull_weight * metrics["pull"] + push_weight * metrics["push"]
        return metrics

    def diagnose_training(self, metric_sums: Mapping[str, float]) -> str | None:
        """Report tags that have collapsed, so that they no longer separate the instances."""
        pair_count = metric_sums.get("instance_pairs", 0)
        if pair_count < _MIN_DIAGNOSED_PAIR_COUNT:
            return None
        separated_fraction = metric_sums["separated_pairs"] / pair_count
        if separated_fraction >= _MIN_SEPARATED_FRACTION:
            return None
        return (
            f"the tags have collapsed: only {separated_fraction:.0%} of the pairs of instances "
            f"differ by more than decoder.tag_threshold={self.config.decoder.tag_threshold:g}, so "
            "poses will mix the keypoints of several instances. Train again with a higher "
            "--loss.push-weight, or with a recipe that needs no tags, such as finetune_cid"
        )

    def merge_flipped(
        self, outputs: NetworkOutputs, flipped_outputs: NetworkOutputs
    ) -> NetworkOutputs:
        """Average the heatmaps, and stack the two views' tags as (N, H/4, W/4, K, 2)."""
        unflipped = jax.tree.map(self.unflip_maps, flipped_outputs)
        heatmaps = jax.tree.map(lambda a, b: (a + b) / 2, outputs.heatmaps, unflipped.heatmaps)
        if outputs.tags is None:
            return NetworkOutputs(heatmaps)
        return NetworkOutputs(heatmaps, jnp.stack([outputs.tags, unflipped.tags], axis=-1))

    def decode(self, outputs: NetworkOutputs, content_sizes: jax.Array) -> PoseArrays:
        return self._decode_maps(self._create_decoder_inputs(outputs), content_sizes)

    def predict(
        self, forward: ForwardFunction, images: jax.Array, content_sizes: jax.Array
    ) -> PoseArrays:
        return self._decode_maps(self.run_multi_scale_test(forward, images), content_sizes)

    def run_multi_scale_test(self, forward: ForwardFunction, images: jax.Array) -> DecoderInputs:
        """Return the batched maps of normalized `images` (N, H, W, 3) at the largest test scale.

        Heatmaps are averaged on that scale's grid: on a coarser one, its narrow peaks would fall
        between cells. Tags are not comparable between forward passes, so they come from scale 1.
        """
        config = self.config
        _, height, width, _ = images.shape
        maps_by_scale = {}
        for scale in config.decoder.scales:
            ratio = scale / config.decoder.max_scale
            scaled_shape = (
                round_input_size(height * ratio, config.size_multiple),
                round_input_size(width * ratio, config.size_multiple),
            )
            outputs = self.run_flip_test(forward, resize_bilinear(images, scaled_shape))
            maps_by_scale[scale] = self._create_decoder_inputs(outputs)

        def average_maps(maps: Sequence[jax.Array], stride: int) -> jax.Array:
            resized = (resize_bilinear(x, (height // stride, width // stride)) for x in maps)
            return functools.reduce(jnp.add, resized) / len(maps)

        coarse, refined, _ = zip(*maps_by_scale.values(), strict=True)
        tag_shape = height // HEATMAP_STRIDE, width // HEATMAP_STRIDE
        return DecoderInputs(
            coarse=average_maps(coarse, config.head.peak_stride),
            refined=average_maps(refined, 1) if config.reads_refined_map else None,
            tags=resize_bilinear(maps_by_scale[1].tags, tag_shape),
        )

    def _create_decoder_inputs(self, outputs: NetworkOutputs) -> DecoderInputs:
        coarse, fine = outputs.heatmaps[0], outputs.heatmaps[-1]
        tags = jnp.zeros_like(coarse) if outputs.tags is None else outputs.tags
        tags = tags.reshape(*coarse.shape, -1)
        if self.config.head.higher:  # its two heatmaps are averaged at stride 2
            upsampled = resize_bilinear(coarse, (fine.shape[1], fine.shape[2]))
            return DecoderInputs((upsampled + fine) / 2, None, tags)
        return DecoderInputs(coarse, fine if self.config.head.refined else None, tags)

    def _decode_maps(self, maps: DecoderInputs, content_sizes: jax.Array) -> PoseArrays:
        return jax.vmap(functools.partial(decode_poses, config=self.config))(maps, content_sizes)

    def _create_checkpoint_config(
        self, backbone: Backbone, head: HeatmapHeadConfig, tensors: Mapping[str, np.ndarray]
    ) -> ModelConfig:
        head = replace(head, higher=self.to_torch_key("higher/head/kernel") in tensors, tags=True)
        return create_higherhrnet_config(backbone, head, self.config.preprocessing.input_size)
