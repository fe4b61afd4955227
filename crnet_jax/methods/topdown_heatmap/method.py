"""Top-down heatmaps as a `PoseMethod`."""

import functools
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from crnet_jax import geometry
from crnet_jax.backbones.base import Backbone
from crnet_jax.config import HEATMAP_STRIDE, CropPreprocessing, ModelConfig
from crnet_jax.errors import check_input
from crnet_jax.geometry import Shape
from crnet_jax.methods import subpixel
from crnet_jax.methods.gaussians import (
    GaussianPatches,
    create_gaussian_patches,
    get_patch_radius,
    render_heatmaps,
)
from crnet_jax.methods.heatmap_method import OUTPUT_PART, HeatmapMethod
from crnet_jax.methods.topdown_heatmap.config import (
    TopDownHeatmapConfig,
    TopDownHeatmapLossConfig,
    TopDownHeatmapTargetConfig,
    create_simple_baseline_config,
)
from crnet_jax.models.interface import Metrics, NetworkOutputs, PoseArrays

if TYPE_CHECKING:
    import flax.linen as nn

_MIN_PROBABILITY = 1e-20  # keeps logarithms and their gradients finite


class TopDownHeatmapTargets(NamedTuple):
    """The targets of one crop."""

    patches: GaussianPatches  # with one instance slot
    is_present: np.ndarray  # (K,) bool: the keypoints that the loss covers


class TopDownHeatmap(HeatmapMethod[TopDownHeatmapConfig]):
    """Predicts one heatmap for each keypoint of the instance in a crop, and takes its maximum."""

    config_class: ClassVar[type[ModelConfig]] = TopDownHeatmapConfig

    def build_head(self, dtype: DTypeLike, remat: bool) -> nn.Module:
        head = super().build_head(dtype, remat)
        if self.config.head.spatial_softmax:
            return head.clone(softmax_mass=self._gaussian_mass)
        return head

    def encode_targets(
        self,
        keypoints: np.ndarray,
        shape: Shape,
        loss_mask: np.ndarray | None,
        target_config: TopDownHeatmapTargetConfig,
    ) -> TopDownHeatmapTargets:
        """As in the base class. A keypoint is present if its Gaussian overlaps the crop."""
        sigma = self.config.heatmaps.sigma
        radius = get_patch_radius(sigma)
        cells = self._to_cells(keypoints[..., :2])
        height, width = (side // HEATMAP_STRIDE + 2 * radius for side in shape)
        is_present = (keypoints[..., 2] > 0) & geometry.is_inside(cells + radius, (height, width))
        centers = np.where(is_present[..., None], cells, 0)
        patches = create_gaussian_patches(centers, is_present, sigma)
        return TopDownHeatmapTargets(patches, is_present[0])

    def render_targets(self, targets: TopDownHeatmapTargets, shape: Shape) -> NetworkOutputs:
        heatmap_shape = shape[0] // HEATMAP_STRIDE, shape[1] // HEATMAP_STRIDE
        return NetworkOutputs((render_heatmaps(targets.patches, heatmap_shape),))

    def compute_loss(
        self,
        outputs: NetworkOutputs,
        targets: TopDownHeatmapTargets,
        loss_config: TopDownHeatmapLossConfig,
    ) -> Metrics:
        """Return equation 4 of the CLGS paper, over the keypoints that are present."""
        weight_count, keypoint_count = len(loss_config.joint_weights), len(self.config.skeleton)
        check_input(
            weight_count in (0, keypoint_count),
            f"loss.joint_weights needs {keypoint_count} values, one for each keypoint, "
            f"got {weight_count}",
        )
        target_heatmaps = self._render_target_heatmaps(targets, outputs)
        errors = self.compute_keypoint_losses(outputs.heatmaps[0], target_heatmaps, loss_config)
        keypoint_weights = jnp.array(loss_config.joint_weights if weight_count else 1.0)
        weights = targets.is_present * keypoint_weights
        return {"loss": (weights * errors).mean()}

    def compute_keypoint_losses(
        self, heatmaps: jax.Array, target_heatmaps: jax.Array, loss_config: Any
    ) -> jax.Array:
        """Return the losses (N, K) between two sets of heatmaps (N, H/4, W/4, K).

        They are mean squared errors, or KL divergences if the head has a spatial softmax.
        """
        if not self.config.head.spatial_softmax:
            return jnp.square(heatmaps - target_heatmaps).mean(axis=(1, 2))
        target_mass = target_heatmaps.sum(axis=(1, 2), keepdims=True)
        targets = target_heatmaps / (target_mass + _MIN_PROBABILITY)
        log_probabilities = jnp.log(heatmaps / self._gaussian_mass + _MIN_PROBABILITY)
        return (targets * (jnp.log(targets + _MIN_PROBABILITY) - log_probabilities)).sum((1, 2))

    def merge_flipped(
        self, outputs: NetworkOutputs, flipped_outputs: NetworkOutputs
    ) -> NetworkOutputs:
        unflipped = self.unflip_maps(flipped_outputs.heatmaps[0])
        return NetworkOutputs(((outputs.heatmaps[0] + unflipped) / 2,))

    def decode(self, outputs: NetworkOutputs, content_sizes: jax.Array) -> PoseArrays:
        keypoints, keypoint_scores = jax.vmap(self._decode_heatmaps)(outputs.heatmaps[0])
        is_counted = keypoint_scores > self.config.decoder.joint_threshold
        scores = (keypoint_scores * is_counted).sum(axis=1) / is_counted.sum(axis=1).clip(min=1)
        return PoseArrays(keypoints[:, None], keypoint_scores[:, None], scores[:, None])

    def find_incompatible_parts(self, source: ModelConfig, mismatched: set[str]) -> set[str]:
        if getattr(source.head, "spatial_softmax", False) != self.config.head.spatial_softmax:
            mismatched = mismatched | {OUTPUT_PART}  # one predicts logits, and the other heatmaps
        return super().find_incompatible_parts(source, mismatched)

    @property
    def _gaussian_mass(self) -> float:
        """The sum of a target Gaussian over all cells."""
        return 2 * math.pi * self.config.heatmaps.sigma**2

    def _decode_heatmaps(self, heatmaps: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the position (K, 2) and the score (K,) of the maxima of `heatmaps` (H, W, K)."""
        _, width, keypoint_count = heatmaps.shape
        flat = heatmaps.reshape(-1, keypoint_count)
        rows, columns = jnp.divmod(flat.argmax(axis=0), width)
        decoder = self.config.decoder
        refine = subpixel.REFINEMENTS[decoder.subpixel]
        if decoder.subpixel == "dark" and decoder.blur_sigma is not None:
            refine = functools.partial(subpixel.refine_blurred_dark, sigma=decoder.blur_sigma)
        cells = jax.vmap(refine, (2, 0))(heatmaps, jnp.stack([columns, rows], axis=-1))
        keypoints = self._to_pixels(cells) + jnp.array(self.config.peak_offset)
        return keypoints, flat.max(axis=0).clip(0, 1)

    def _to_cells(self, pixels: np.ndarray) -> np.ndarray:
        if self.config.uses_udp:
            return pixels / self._get_udp_stride()
        return geometry.to_cells(pixels, HEATMAP_STRIDE)

    def _to_pixels(self, cells: jax.Array) -> jax.Array:
        if self.config.uses_udp:
            return cells * self._get_udp_stride()
        return geometry.to_pixels(cells, HEATMAP_STRIDE)

    def _get_udp_stride(self) -> np.ndarray:
        """Return the pixels per cell along x and y, if the outer pixels and cells are aligned."""
        size = np.array(self.config.preprocessing.input_shape[::-1])
        return (size - 1) / (size // HEATMAP_STRIDE - 1)

    def _render_target_heatmaps(
        self, targets: TopDownHeatmapTargets, outputs: NetworkOutputs
    ) -> jax.Array:
        _, height, width, _ = outputs.heatmaps[0].shape
        return jax.vmap(lambda patches: render_heatmaps(patches, (height, width)))(targets.patches)

    def _create_checkpoint_config(
        self, backbone: Backbone, head: Any, tensors: Mapping[str, np.ndarray]
    ) -> ModelConfig:
        height, width = self.config.preprocessing.input_shape
        preprocessing = CropPreprocessing(height, input_width=width)
        return create_simple_baseline_config(backbone, head, preprocessing)
