"""The recipe classes of the built-in methods."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Self

import tyro

from crnet_jax.backbones.base import Backbone
from crnet_jax.backbones.hrnet import HRNetConfig
from crnet_jax.backbones.resnet import ResNetConfig
from crnet_jax.config import CropPreprocessing, HeatmapConfig, ModelConfig, Preprocessing
from crnet_jax.config.model import get_size_multiple
from crnet_jax.errors import check_input
from crnet_jax.methods.associative_embedding.config import (
    AssociativeEmbeddingConfig,
    AssociativeEmbeddingDecoderConfig,
    AssociativeEmbeddingLossConfig,
    AssociativeEmbeddingTargetConfig,
    create_higherhrnet_config,
)
from crnet_jax.methods.heatmap_config import HeatmapHeadConfig
from crnet_jax.methods.instance_heatmap.config import (
    CLIP_NORM,
    InstanceHeatmapConfig,
    InstanceHeatmapDecoderConfig,
    InstanceHeatmapHeadConfig,
    InstanceHeatmapLossConfig,
    InstanceHeatmapTargetConfig,
    create_cid_config,
)
from crnet_jax.methods.topdown_heatmap.config import (
    TopDownHeatmapConfig,
    TopDownHeatmapDecoderConfig,
    TopDownHeatmapHeadConfig,
    TopDownHeatmapLossConfig,
    TopDownHeatmapTargetConfig,
    create_simple_baseline_config,
)
from crnet_jax.structures.skeleton import Skeleton
from crnet_jax.training.config import OptimizerConfig
from experiments.api.recipe import NETWORK_FLAGS, Recipe
from input_pipeline.transforms.config import BottomUpAugmentationConfig, TopDownAugmentationConfig


@dataclass(frozen=True, kw_only=True)
class _HeatmapRecipe(Recipe):
    """A recipe whose `head` is an `UpsamplingConfig`, and `targets` a `GaussianTargetConfig`."""

    def without_added_parts(self) -> Self:
        return replace(super().without_added_parts(), head=self.head.without_added_parts())

    def resolve_defaults(self, init_sigma: float | None) -> Self:
        sigma = self.targets.sigma or init_sigma or self.targets.resolved_sigma
        return replace(self, targets=replace(self.targets, sigma=sigma))

    def find_unused_settings(self) -> dict[str, str]:
        unused_fields = self.head.find_unused_fields(self.backbone)
        unused = {f"network.{name}": reason for name, reason in unused_fields.items()}
        return unused | super().find_unused_settings()

    def _get_shared_config_fields(
        self, skeleton: Skeleton, category_ids: tuple[int, ...]
    ) -> dict[str, Any]:
        return {
            "method": self.method,
            "backbone": self.backbone,
            "head": self.head,
            "skeleton": skeleton,
            "heatmaps": HeatmapConfig(self.targets.resolved_sigma),
            "category_id": next(iter(category_ids), 1),
            "category_ids": category_ids,
        }


@dataclass(frozen=True, kw_only=True)
class _WholeImageRecipe(_HeatmapRecipe):
    """A recipe whose `decoder` is a `BottomUpDecoderConfig`."""

    augmentation: BottomUpAugmentationConfig = field(default_factory=BottomUpAugmentationConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        crop_size, multiple = self.augmentation.crop_size, get_size_multiple(self.backbone)
        check_input(
            crop_size is None or crop_size % multiple == 0,
            f"augmentation.crop_size must be a multiple of {multiple}, got {crop_size}",
        )

    def with_instance_caps(self, instance_count: int) -> Self:
        recipe = super().with_instance_caps(instance_count)
        if "decoder.max_people" in self.overridden_names:  # it applies to the whole image
            return recipe.with_defaults({"decoder.max_people_per_tile": False})
        return recipe


@dataclass(frozen=True, kw_only=True)
class BottomUpRecipe(_WholeImageRecipe):
    """A recipe for associative embedding. The defaults are the CRNet paper's, for COCO."""

    method: str = "associative_embedding"
    """The name of a registered method."""
    backbone: Annotated[Backbone, NETWORK_FLAGS] = field(default_factory=HRNetConfig)
    head: Annotated[HeatmapHeadConfig, NETWORK_FLAGS] = field(default_factory=HeatmapHeadConfig)
    targets: AssociativeEmbeddingTargetConfig = field(
        default_factory=AssociativeEmbeddingTargetConfig
    )
    loss: AssociativeEmbeddingLossConfig = field(default_factory=AssociativeEmbeddingLossConfig)
    decoder: AssociativeEmbeddingDecoderConfig = field(
        default_factory=AssociativeEmbeddingDecoderConfig
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        check_input(
            not self.head.higher or 0 < self.loss.alpha < 1,
            "loss.alpha must be in (0, 1) when network.higher is True, since both heatmaps are "
            f"decoded, got {self.loss.alpha}",
        )

    def create_model_config(
        self, skeleton: Skeleton, category_ids: tuple[int, ...] = ()
    ) -> AssociativeEmbeddingConfig:
        """As in the base class. The decoder reads only the maps that the loss supervises."""
        decoder = self.decoder
        if not self.head.refined or self.loss.alpha == 1:
            subpixel = "dark" if decoder.subpixel == "refined" else decoder.subpixel
            decoder = replace(decoder, peaks_from="coarse", subpixel=subpixel)
        elif self.loss.alpha == 0:
            decoder = replace(decoder, peaks_from="refined", subpixel="refined")
        if not self.head.tags:
            decoder = replace(decoder, max_people=1)
        return AssociativeEmbeddingConfig(
            preprocessing=Preprocessing(self.input_size),
            decoder=decoder,
            **self._get_shared_config_fields(skeleton, category_ids),
        )

    def create_reference_config(self) -> AssociativeEmbeddingConfig:
        return create_higherhrnet_config(self.backbone, self.head, self.input_size)

    def with_stored_defaults(self, stored_settings: dict[str, Any]) -> Self:
        """As in the base class. A run keeps its push weight, whose default rose in release 0.9."""
        recipe = super().with_stored_defaults(stored_settings)
        stored_push_weight = stored_settings["loss"].get("push_weight")
        if recipe.loss.push_weight is None and stored_push_weight is not None:
            return recipe.with_defaults({"loss.push_weight": stored_push_weight})
        return recipe

    def resolve_defaults(self, init_sigma: float | None) -> Self:
        recipe = super().resolve_defaults(init_sigma)
        pull, push = self.loss.get_tag_weights(recipe.targets.resolved_sigma)
        return replace(recipe, loss=replace(self.loss, pull_weight=pull, push_weight=push))

    def find_unused_settings(self) -> dict[str, str]:
        unused = super().find_unused_settings()
        if len(self.head.heatmap_strides) == 1:
            unused["loss.alpha"] = "the network has only one heatmap"
        if not self.head.tags:
            names = "loss.pull_weight", "loss.push_weight", "decoder.tag_threshold"
            unused |= dict.fromkeys(names, "network.tags is off")
        return unused


@dataclass(frozen=True, kw_only=True)
class InstanceHeatmapRecipe(_WholeImageRecipe):
    """A recipe for instance-conditioned heatmaps, on CRNet's backbone with CID's COCO schedule."""

    epochs: int = 140
    """The run's length, unless steps is set. The flag replaces a recipe's own steps."""
    method: str = "instance_heatmap"
    """The name of a registered method."""
    backbone: Annotated[Backbone, NETWORK_FLAGS] = field(
        default_factory=lambda: HRNetConfig(all_branches=True)
    )
    head: Annotated[InstanceHeatmapHeadConfig, NETWORK_FLAGS] = field(
        default_factory=InstanceHeatmapHeadConfig
    )
    targets: InstanceHeatmapTargetConfig = field(default_factory=InstanceHeatmapTargetConfig)
    loss: InstanceHeatmapLossConfig = field(default_factory=InstanceHeatmapLossConfig)
    decoder: InstanceHeatmapDecoderConfig = field(default_factory=InstanceHeatmapDecoderConfig)
    optimizer: OptimizerConfig = field(
        default_factory=lambda: OptimizerConfig(drops=(90 / 140, 120 / 140), clip_norm=CLIP_NORM)
    )
    previous_defaults: tyro.conf.Suppress[Mapping[str, Any]] = field(
        default_factory=lambda: {"loss.position_weight": 0, "optimizer.clip_norm": None},
        compare=False,
        repr=False,
    )

    def create_model_config(
        self, skeleton: Skeleton, category_ids: tuple[int, ...] = ()
    ) -> InstanceHeatmapConfig:
        return InstanceHeatmapConfig(
            preprocessing=Preprocessing(self.input_size),
            decoder=self.decoder,
            **self._get_shared_config_fields(skeleton, category_ids),
        )

    def create_reference_config(self) -> InstanceHeatmapConfig:
        return create_cid_config(self.backbone, self.head, self.input_size)


@dataclass(frozen=True, kw_only=True)
class TopDownRecipe(_HeatmapRecipe):
    """A recipe for top-down heatmaps. The defaults are Simple Baseline's, for COCO."""

    input_size: int = 256
    """The crop's height."""
    input_width: int | None = None
    """The crop's width. None: 3/4 of its height, rounded to a size that the backbone accepts."""
    udp: bool = False
    """Use the crop and heatmap coordinates of unbiased data processing (UDP), as ViTPose does."""
    epochs: int = 140
    """The run's length, unless steps is set. An epoch has each instance once."""
    method: str = "topdown_heatmap"
    """The name of a registered method."""
    backbone: Annotated[Backbone, NETWORK_FLAGS] = field(default_factory=ResNetConfig)
    head: Annotated[TopDownHeatmapHeadConfig, NETWORK_FLAGS] = field(
        default_factory=TopDownHeatmapHeadConfig
    )
    augmentation: TopDownAugmentationConfig = field(default_factory=TopDownAugmentationConfig)
    targets: TopDownHeatmapTargetConfig = field(default_factory=TopDownHeatmapTargetConfig)
    loss: TopDownHeatmapLossConfig = field(default_factory=TopDownHeatmapLossConfig)
    decoder: TopDownHeatmapDecoderConfig = field(default_factory=TopDownHeatmapDecoderConfig)
    optimizer: OptimizerConfig = field(
        default_factory=lambda: OptimizerConfig(reference_batch=32, drops=(90 / 140, 120 / 140))
    )

    def create_model_config(
        self, skeleton: Skeleton, category_ids: tuple[int, ...] = ()
    ) -> TopDownHeatmapConfig:
        return TopDownHeatmapConfig(
            preprocessing=self._create_preprocessing(),
            decoder=self.decoder,
            **self._get_shared_config_fields(skeleton, category_ids),
        )

    def create_reference_config(self) -> TopDownHeatmapConfig:
        preprocessing = self._create_preprocessing()
        return create_simple_baseline_config(self.backbone, self.head, preprocessing)

    def get_model_fields(self, model: ModelConfig) -> dict[str, Any]:
        height, width = model.preprocessing.input_shape
        default_width = CropPreprocessing().with_input_size(height, model.size_multiple).input_width
        return {
            "input_size": height,
            "input_width": None if width == default_width else width,
            "udp": model.uses_udp,
        }

    def find_unused_settings(self) -> dict[str, str]:
        unused = super().find_unused_settings()
        if self.decoder.subpixel != "dark":
            unused["decoder.blur_sigma"] = f"decoder.subpixel is {self.decoder.subpixel}"
        if self.augmentation.rotation in (0, 180):
            unused["augmentation.rotation_share"] = f"rotation is {self.augmentation.rotation:g}"
        return unused

    def _create_preprocessing(self) -> CropPreprocessing:
        size_multiple = get_size_multiple(self.backbone)
        preprocessing = CropPreprocessing(udp=self.udp)
        return preprocessing.with_input_size(self.input_size, size_multiple, self.input_width)
