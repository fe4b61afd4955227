"""Instance-conditioned heatmaps as a `PoseMethod`."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

import jax
import numpy as np
from jax.typing import DTypeLike

from crnet_jax.backbones.torch_keys import RewriteRules, convert_path
from crnet_jax.config import HEATMAP_STRIDE, ModelConfig
from crnet_jax.geometry import Shape
from crnet_jax.methods.base import PoseMethod
from crnet_jax.methods.heatmap_method import (
    UPSAMPLING_PART,
    UPSAMPLING_PATTERN,
    find_checkpoint_skeleton,
)
from crnet_jax.methods.instance_heatmap.config import (
    InstanceHeatmapConfig,
    InstanceHeatmapLossConfig,
    InstanceHeatmapTargetConfig,
    create_cid_config,
)
from crnet_jax.methods.instance_heatmap.decoder import decode_poses
from crnet_jax.methods.instance_heatmap.outputs import (
    FlipTestOutputs,
    InstanceHeatmapOutputs,
    InstanceHeatmaps,
)
from crnet_jax.methods.instance_heatmap.targets import (
    InstanceHeatmapTargets,
    PerfectOutputs,
    encode_instances,
)
from crnet_jax.models.interface import Metrics, PoseArrays

if TYPE_CHECKING:
    import flax.linen as nn

_CONDITIONING_PART = "instance features"
_OUTPUT_PART = "center and keypoint heads"
_PRIOR_PART = "keypoint prior"

# To MMPose's keys.
_TORCH_KEY_RULES: RewriteRules = {
    r"^head/": "iia_module.keypoint_root_conv.",
    r"^instance/reduce/": "gfd_module.conv_down.",
    r"^instance/(channel|spatial)_query/": r"gfd_module.\1_attention.atn.",
    r"^instance/mask/": "gfd_module.spatial_attention.conv.",
    r"^instance/fuse/": "gfd_module.fuse_attention.",
    r"^instance/head/": "gfd_module.heatmap_conv.",
}


class InstanceHeatmap(PoseMethod[InstanceHeatmapConfig]):
    """Detects instance centers, and predicts the keypoint heatmaps of each from its descriptor."""

    config_class: ClassVar[type[ModelConfig]] = InstanceHeatmapConfig
    head_parts: ClassVar[Mapping[str, str]] = {
        UPSAMPLING_PART: UPSAMPLING_PATTERN,
        _CONDITIONING_PART: r"^instance/(reduce|channel_query|spatial_query|mask|fuse)/",
        _OUTPUT_PART: r"^(instance/)?head/",
        _PRIOR_PART: r"^instance/(position/|prior_gain)",
    }

    def build_head(self, dtype: DTypeLike, remat: bool) -> nn.Module:
        from crnet_jax.methods.instance_heatmap.head import InstanceHeatmapHead

        config = self.config
        return InstanceHeatmapHead(config.head, config.backbone, len(config.skeleton))

    def encode_targets(
        self,
        keypoints: np.ndarray,
        shape: Shape,
        loss_mask: np.ndarray | None,
        target_config: InstanceHeatmapTargetConfig,
    ) -> InstanceHeatmapTargets:
        sigma = self.config.heatmaps.sigma
        return encode_instances(keypoints, shape, loss_mask, sigma, target_config)

    def render_targets(self, targets: InstanceHeatmapTargets, shape: Shape) -> PerfectOutputs:
        return PerfectOutputs((targets.render_whole_image(),), targets)

    def get_loss_mask(self, targets: InstanceHeatmapTargets) -> np.ndarray:
        return targets.loss_mask

    def compute_loss(
        self,
        outputs: InstanceHeatmapOutputs,
        targets: InstanceHeatmapTargets,
        loss_config: InstanceHeatmapLossConfig,
    ) -> Metrics:
        from crnet_jax.methods.instance_heatmap.loss import compute_losses  # it imports optax

        return compute_losses(outputs, targets, loss_config)

    def merge_flipped(
        self, outputs: InstanceHeatmapOutputs, flipped_outputs: InstanceHeatmapOutputs
    ) -> FlipTestOutputs:
        mirror = self.config.skeleton.mirror
        assert mirror is not None
        return FlipTestOutputs(outputs, flipped_outputs, mirror, self.config.decoder.flip_features)

    def decode(self, outputs: InstanceHeatmaps, content_sizes: jax.Array) -> PoseArrays:
        return decode_poses(outputs, content_sizes, self.config)

    def find_incompatible_parts(self, source: ModelConfig, mismatched: set[str]) -> set[str]:
        if source.trunk_only or UPSAMPLING_PART in mismatched:
            return set(self.head_parts)
        has_same_keypoints = source.skeleton.has_same_keypoints(self.config.skeleton.names)
        # Output layers that were trained with the prior only correct it.
        drops_prior = (
            getattr(source.head, "keypoint_prior", False) and not self.config.head.keypoint_prior
        )
        if _CONDITIONING_PART in mismatched or drops_prior or not has_same_keypoints:
            return mismatched | {_OUTPUT_PART, _PRIOR_PART}
        return mismatched

    def initialize_added_parts(self, loaded: Collection[str]) -> dict[str, np.ndarray]:
        if self.config.head.keypoint_prior and _OUTPUT_PART in loaded and _PRIOR_PART not in loaded:
            return {"instance/prior_gain": np.zeros(len(self.config.skeleton), np.float32)}
        return {}

    def infer_checkpoint_config(self, tensors: Mapping[str, np.ndarray]) -> ModelConfig:
        """Return the model in a checkpoint of CID, or only the backbone of any other."""
        backbone = self.config.backbone.infer_checkpoint_config(tensors)
        head = self.config.head.without_added_parts()
        config = create_cid_config(backbone, head, self.config.preprocessing.input_size)
        keypoint_count = len(tensors.get(self.to_torch_key("instance/head/bias"), ()))
        skeleton = find_checkpoint_skeleton(keypoint_count, self.config.skeleton)
        # CID's head reads stride-4 features without upsampling layers.
        input_channels = tensors.get(self.to_torch_key("head/kernel"), np.empty((0, 0))).shape[1:2]
        if skeleton is None or backbone.feature_info[-1] != (*input_channels, HEATMAP_STRIDE):
            return replace(config, trunk_only=True)
        width = (
            len(tensors.get(self.to_torch_key("instance/reduce/bias"), ())) or head.instance_width
        )
        return replace(config, head=replace(head, instance_width=width), skeleton=skeleton)

    def to_torch_key(self, path: str) -> str:
        return convert_path(path, _TORCH_KEY_RULES)
