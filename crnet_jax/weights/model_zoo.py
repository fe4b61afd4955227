"""The pretrained models that can be loaded by name."""

from dataclasses import dataclass, replace

from crnet_jax.backbones.hrnet import HRNetConfig
from crnet_jax.backbones.resnet import ResNetConfig
from crnet_jax.config import CropPreprocessing, ModelConfig
from crnet_jax.methods.associative_embedding.config import create_higherhrnet_config
from crnet_jax.methods.heatmap_config import HeatmapHeadConfig
from crnet_jax.methods.instance_heatmap.config import InstanceHeatmapHeadConfig, create_cid_config
from crnet_jax.methods.topdown_heatmap.config import (
    TopDownHeatmapHeadConfig,
    create_simple_baseline_config,
)

DOWNLOAD_URL = "https://download.openmmlab.com/mmpose"


@dataclass(frozen=True)
class PretrainedModel:
    """A published checkpoint, and the config to convert it with."""

    config: ModelConfig
    file: str
    """The path below `DOWNLOAD_URL`."""
    sha256: str
    """The prefix of the file's digest, which is all that MMPose publishes."""
    recipe: str
    """The recipe with which `crnet import` converts the file."""


_HRNET_W32 = HRNetConfig().without_added_parts()
_HRNET_W48 = HRNetConfig(width=48).without_added_parts()
_HIGHER_HEAD = HeatmapHeadConfig(refined=False, higher=True)

PRETRAINED_MODELS = {
    "higherhrnet-w32-coco": PretrainedModel(
        create_higherhrnet_config(_HRNET_W32, _HIGHER_HEAD),
        "bottom_up/higher_hrnet32_coco_512x512-8ae85183_20200713.pth",
        "8ae85183",
        "coco_higherhrnet_w32",
    ),
    "higherhrnet-w48-coco": PretrainedModel(
        create_higherhrnet_config(_HRNET_W48, _HIGHER_HEAD),
        "bottom_up/higher_hrnet48_coco_512x512-60fedcbc_20200712.pth",
        "60fedcbc",
        "coco_higherhrnet_w48",
    ),
    "hrnet-w32-coco": PretrainedModel(
        create_higherhrnet_config(_HRNET_W32, HeatmapHeadConfig(refined=False)),
        "bottom_up/hrnet_w32_coco_512x512-bcb8c247_20200816.pth",
        "bcb8c247",
        "coco_hrnet_w32",
    ),
    "cid-w32-coco": PretrainedModel(
        create_cid_config(
            replace(_HRNET_W32, all_branches=True), InstanceHeatmapHeadConfig(keypoint_prior=False)
        ),
        "v1/body_2d_keypoint/cid/coco/cid_hrnet-w32_8xb20-140e_coco-512x512_42b7e6e6-20230207.pth",
        "42b7e6e6",
        "coco_hrnet_w32_cid",
    ),
    "topdown-hrnet-w32-coco": PretrainedModel(
        create_simple_baseline_config(_HRNET_W32, TopDownHeatmapHeadConfig(), CropPreprocessing()),
        "top_down/hrnet/hrnet_w32_coco_256x192-c78dce93_20200708.pth",
        "c78dce93",
        "coco_topdown_hrnet_w32",
    ),
    "simple-baseline-r50-coco": PretrainedModel(
        create_simple_baseline_config(
            ResNetConfig(), TopDownHeatmapHeadConfig(), CropPreprocessing()
        ),
        "top_down/resnet/res50_coco_256x192-ec54d7f3_20200709.pth",
        "ec54d7f3",
        "coco_simple_baseline_r50",
    ),
}
"""MMPose's checkpoints."""

VITPOSE_OWNER = "usyd-community"
VITPOSE_REVISIONS = {
    "vitpose-plus-small": "0c30b6534bb621af0162b481176742577264e36e",
    "vitpose-plus-base": "92be54d7a29e42fad47b6e2ca01dd9e685a61e0d",
    "vitpose-plus-large": "e211df377e49c89dba508ab3e83ddef13c0832b4",
    "vitpose-plus-huge": "9f36d7aec1800d23e97f10c2e74393aee92aa53f",
}
"""The commit of each of these Hugging Face repositories of `VITPOSE_OWNER`."""

MODEL_NAMES = (*VITPOSE_REVISIONS, *PRETRAINED_MODELS)
