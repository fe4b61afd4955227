"""A method that shares nothing with the built-in ones: it regresses coordinates."""

from dataclasses import dataclass, field
from typing import Annotated, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np

import crnet_jax
from crnet_jax.backbones.base import Backbone
from crnet_jax.backbones.resnet import ResNetConfig
from crnet_jax.config import CropPreprocessing, TopDownConfig, TopDownDecoderConfig
from crnet_jax.methods.base import METHODS, PoseMethod
from crnet_jax.models.interface import PoseArrays
from experiments.api import Recipe, evaluate, load_recipe, train
from experiments.api.recipe import NETWORK_FLAGS
from input_pipeline.evaluators.registry import create_evaluator
from input_pipeline.formats.registry import open_dataset
from input_pipeline.oracle import decode_oracle_poses
from input_pipeline.transforms.config import TopDownAugmentationConfig
from tests.helpers.runs import read_logged_scalars
from tests.helpers.support import write_dataset

CROP_SIZE = 32


class RegressionOutputs(NamedTuple):
    points: np.ndarray
    heatmaps: tuple = ()


@dataclass(frozen=True)
class RegressionHeadConfig:
    hidden_width: int = 8


@dataclass(frozen=True)
class EmptyConfig:
    pass


class RegressionHead(nn.Module):
    hidden_width: int
    keypoint_count: int

    @nn.compact
    def __call__(self, features, train):
        x = nn.relu(nn.Dense(self.hidden_width, name="hidden")(features[-1].mean(axis=(1, 2))))
        points = CROP_SIZE * nn.Dense(2 * self.keypoint_count, name="head")(x)
        return RegressionOutputs(points.reshape(len(x), -1, 2))


@dataclass(frozen=True, kw_only=True)
class RegressionConfig(TopDownConfig):
    head: RegressionHeadConfig


@METHODS.register("test_regression")
class Regression(PoseMethod):
    config_class = RegressionConfig

    def build_head(self, dtype, remat):
        return RegressionHead(self.config.head.hidden_width, len(self.config.skeleton))

    def encode_targets(self, keypoints, shape, loss_mask, target_config):
        return keypoints[0, :, :2].astype(np.float32)

    def render_targets(self, targets, shape):
        return RegressionOutputs(targets)

    def compute_loss(self, outputs, targets, loss_config):
        return {"loss": jnp.abs(outputs.points - targets).mean()}

    def merge_flipped(self, outputs, flipped_outputs):
        points = flipped_outputs.points[:, jnp.array(self.config.skeleton.mirror)]
        points = points.at[..., 0].set(CROP_SIZE - 1 - points[..., 0])
        return RegressionOutputs((outputs.points + points) / 2)

    def decode(self, outputs, content_sizes):
        points = outputs.points[:, None]
        return PoseArrays(points, jnp.ones(points.shape[:3]), jnp.ones(points.shape[:2]))


@dataclass(frozen=True, kw_only=True)
class RegressionRecipe(Recipe):
    method: str = "test_regression"
    backbone: Annotated[Backbone, NETWORK_FLAGS] = field(
        default_factory=lambda: ResNetConfig("basic", (1, 1, 1, 1), 4)
    )
    head: Annotated[RegressionHeadConfig, NETWORK_FLAGS] = field(
        default_factory=RegressionHeadConfig
    )
    augmentation: TopDownAugmentationConfig = field(default_factory=TopDownAugmentationConfig)
    targets: EmptyConfig = field(default_factory=EmptyConfig)
    loss: EmptyConfig = field(default_factory=EmptyConfig)
    decoder: TopDownDecoderConfig = field(default_factory=TopDownDecoderConfig)

    def create_model_config(self, skeleton, category_ids=()):
        return RegressionConfig(
            method=self.method,
            backbone=self.backbone,
            head=self.head,
            skeleton=skeleton,
            preprocessing=CropPreprocessing(CROP_SIZE, input_width=CROP_SIZE),
            decoder=self.decoder,
        )


def test_regression_method_trains_loads_and_reaches_its_ceiling(tmp_path):
    data = write_dataset(tmp_path / "data", image_count=10)
    overrides = {"network.hidden_width": 6, "every.log": 20, "optimizer.learning_rate": 0.05}
    recipe = load_recipe(RegressionRecipe(), overrides, init="none", batch_size=4, steps=60)
    estimator = train(recipe, data, tmp_path / "run", val_data=None)

    losses = read_logged_scalars(tmp_path / "run")["train/loss"]
    assert losses[60] < losses[20]
    assert crnet_jax.load(tmp_path / "run").config.head == RegressionHeadConfig(6)
    assert evaluate(estimator, data, split="held-out")["predictions"] >= 1

    evaluator = create_evaluator(open_dataset(data, "train"))
    poses = decode_oracle_poses(evaluator.samples, Regression(estimator.config), recipe.targets)
    assert evaluator.compute_scores(evaluator.create_results(poses, 1))["AP"] == 1
