"""The base class of the methods with a `HeatmapHead`. It builds and loads that head."""

import re
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from crnet_jax.backbones.base import Backbone
from crnet_jax.backbones.torch_keys import RewriteRules, convert_path
from crnet_jax.config import ModelConfig
from crnet_jax.methods.base import PoseMethod
from crnet_jax.methods.heatmap_config import HeatmapHeadConfig
from crnet_jax.structures.known_skeletons import COCO
from crnet_jax.structures.skeleton import Skeleton

if TYPE_CHECKING:
    import flax.linen as nn

REFINED_PART = "refined network"
UPSAMPLING_PART = "transposed convolutions"
UPSAMPLING_PATTERN = r"^(up|skip)\d/"
OUTPUT_PART = "stride-4 head"
_HIGHER_PART = "stride-2 head"


def _convert_upsampling_layer(match: re.Match[str]) -> str:
    """Return the key in Simple Baseline's Sequential of (deconvolution, BN, ReLU) triples."""
    offset = 1 if match[2] == "bn" else 0
    return f"deconv_layers.{3 * int(match[1]) + offset}"


_TORCH_KEY_RULES: RewriteRules = {
    r"^up(\d)/(conv|bn)": _convert_upsampling_layer,
    r"^head": "final_layers.0",
    r"^higher/head": "final_layers.1",
    r"^higher/up": "deconv_layers.0.0",
    r"^higher/block(\d+)": lambda match: f"deconv_layers.0.{int(match[1]) + 1}.0",
}


def find_checkpoint_skeleton(keypoint_count: float, target: Skeleton) -> Skeleton | None:
    """Return the skeleton of a PyTorch checkpoint, which has no keypoint names, if it is known.

    17 keypoints are assumed to be COCO's, and any other count `target`'s if it has as many.
    """
    return next((skeleton for skeleton in (COCO, target) if len(skeleton) == keypoint_count), None)


class HeatmapMethod[Config: ModelConfig](PoseMethod[Config]):
    """The base class of the methods whose `config.head` is a `HeatmapHeadConfig`."""

    head_parts: ClassVar[Mapping[str, str]] = {
        UPSAMPLING_PART: UPSAMPLING_PATTERN,
        OUTPUT_PART: r"^head/",
        _HIGHER_PART: r"^higher/",
        REFINED_PART: r"^refined/",
    }
    transposed_kernel_pattern: ClassVar[str] = r"(^|/)up\d?/"

    def build_head(self, dtype: DTypeLike, remat: bool) -> nn.Module:
        from crnet_jax.methods.heatmap_head import HeatmapHead

        return HeatmapHead(self.config.head, self.config.backbone, len(self.config.skeleton), remat)

    def unflip_maps(self, maps: jax.Array) -> jax.Array:
        """Align the maps (N, H, W, K) of flipped images with those of the original images."""
        return maps[:, :, ::-1][..., jnp.array(self.config.skeleton.mirror)]

    def find_incompatible_parts(self, source: ModelConfig, mismatched: set[str]) -> set[str]:
        if source.trunk_only:
            return set(self.head_parts)
        # The finer heads read the stride-4 head, which reads the transposed convolutions.
        has_same_keypoints = source.skeleton.has_same_keypoints(self.config.skeleton.names)
        if mismatched & {UPSAMPLING_PART, OUTPUT_PART} or not has_same_keypoints:
            return mismatched | {OUTPUT_PART, _HIGHER_PART, REFINED_PART}
        return mismatched

    def infer_checkpoint_config(self, tensors: Mapping[str, np.ndarray]) -> ModelConfig:
        """Return the model in a checkpoint, or only its backbone if it has another head."""
        backbone = self.config.backbone.infer_checkpoint_config(tensors)
        head = self.config.head.without_added_parts()
        widths = list(head.head_widths)
        layer_count = len(head.get_upsampling_widths(backbone))
        for index in range(layer_count):
            if (bias := tensors.get(self.to_torch_key(f"up{index}/bn/bias"))) is not None:
                widths[index - layer_count] = bias.size
        config = self._create_checkpoint_config(
            backbone, replace(head, head_widths=tuple(widths)), tensors
        )

        output_count = len(tensors.get(self.to_torch_key("head/kernel"), ()))
        keypoint_count = output_count / 2 if config.head.tags else output_count
        if skeleton := find_checkpoint_skeleton(keypoint_count, self.config.skeleton):
            return replace(config, skeleton=skeleton)
        return replace(config, trunk_only=True)

    def to_torch_key(self, path: str) -> str:
        return convert_path(path, _TORCH_KEY_RULES)

    @abstractmethod
    def _create_checkpoint_config(
        self, backbone: Backbone, head: HeatmapHeadConfig, tensors: Mapping[str, np.ndarray]
    ) -> ModelConfig:
        """Return the reference implementation's config, with the head options of `tensors`."""
